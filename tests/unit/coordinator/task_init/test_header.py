import pytest

from tests.support.data_loading import write_file
from tests.support.task_init import get_init_error, make_measurements, run_init


def format_rows(row_format, row_count=60):
    values = make_measurements(row_count)
    return "".join(
        row_format.format(index=index, x=value, label=["ham", "spam"][index % 2], text=f"call me about order {value}")
        + "\n"
        for index, value in enumerate(values)
    )


@pytest.mark.parametrize(
    ("header", "row_format"),
    [
        ("label,message,,,", "{label},{text},,,"),
        ("v1;v2;;;;;;", "{label};{text};;;;;;"),
        (",message,kind", "{index},{text},{label}"),
        ("Inbox export,,,,\n,,,,\n,,message,,label", ",,{text},,{label}"),
        ("message\tkind\t\t", "{text}\t{label}"),
        ("id,review,label", '{index},"line one {index}\nline two is here\nthird line\nfourth",{label}'),
        ("kind;body", '{label};"Hi, Sam,\r\n\r\n{text}, thanks,\r\nKim"'),
        ("kind,log", '{label},"{text}\na|b|c\nd|e|f\n""g""|h|i"'),
        ('"the\nmessage",label', '"{text}\n{text}",{label}'),
        ("Source,survey\ntext,label", "{text},{label}"),
    ],
)
def test_init_drafts_text_classification_despite_blank_or_multiline_cells(tmp_path, header, row_format):
    config = run_init(write_file(tmp_path / "a.csv", f"{header}\n{format_rows(row_format)}"))[0].data
    assert (config.kind, config.classes) == ("text", ["ham", "spam"])


@pytest.mark.parametrize(
    ("header", "row_format", "expected_features"),
    [
        ("Rate,100\nx,kind", "{x},{label}", ["x"]),
        ("Site,Leeds,\nx,z,kind", "{x},{x},{label}", ["x", "z"]),
        ("0,1,label", "{x},{x},{label}", ["0", "1"]),
    ],
)
def test_init_finds_header_below_metadata_or_with_numbers(tmp_path, header, row_format, expected_features):
    path = write_file(tmp_path / "a.csv", f"{header}\n{format_rows(row_format)}")
    assert run_init(path)[0].data.features == expected_features


@pytest.mark.parametrize("row_format", ["{x},{x}", "{x},{x},{label}", "{text},{label}", "{label};{x}"])
def test_init_fails_when_header_is_absent(tmp_path, row_format):
    assert "has no header line" in get_init_error(write_file(tmp_path / "a.csv", format_rows(row_format)))


def test_init_fails_when_column_with_values_has_no_name(tmp_path):
    path = write_file(tmp_path / "a.csv", ",text\n" + format_rows("{label},{text}"))
    assert "line 1: column 1 has values but no name" in get_init_error(path)


@pytest.mark.parametrize(
    ("header", "row_format"),
    [
        ("x,z,label\nkg,-,", "{x},{x},{label}"),
        ("ax,label\nm/s2,", "{x},{label}"),
        ("ax,ay,state\n[m/s2],[m/s2],[-]", "{x},{x},{label}"),
        ("speed;temp;load;state\n1/min;°C;%;text", "{x};{x};{x};{label}"),
    ],
)
def test_init_fails_when_row_of_units_follows_header(tmp_path, header, row_format):
    path = write_file(tmp_path / "a.csv", f"{header}\n{format_rows(row_format)}")
    assert "row 2 has no numbers: remove it if it lists units" in get_init_error(path)


def test_init_requires_header_line_when_two_lines_can_be_header(tmp_path):
    path = write_file(tmp_path / "a.csv", "Source,survey\nreview,mood\n" + format_rows("{text},{label}"))
    assert "line 1 or line 2 can be the header" in get_init_error(path)
    assert run_init(path, "--header-line", "2")[0].data.label == "mood"
