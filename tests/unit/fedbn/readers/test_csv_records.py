"""Records that span lines, unnamed columns, and invalid rows during prediction."""

import numpy as np
import pytest
from PIL import Image

from fedbn.errors import FedbnError
from tests.support.data_loading import get_load_error, load_training_arrays, make_decoder, write_file

TEXT = {"kind": "text", "classes": ["ham", "spam"]}
TABLE = {"kind": "table", "features": ["temp", "load"], "classes": ["ok", "fault"]}
SERIES = {"kind": "series", "shape": [2, 2], "features": ["temp", "load"], "classes": ["ok", "fault"]}
BAD_LINES = {
    "text": b"oops,1\n",
    "short": b"7\n",
    "long": b"7,1,5\n",
    "unclosed quote": b'"7,1\n',
    "invalid byte": b"7\xff,1\n",
    "overflow": b"1e99,1\n",
    "unit": b"7 kg,1\n",
    "huge line": b"7" * (3 << 20) + b",1\n",
}


def make_lines(bad_line):
    return [b"temp,load\n", *(bad_line if index == 2 else b"%d,1\n" % index for index in range(6))]


@pytest.mark.parametrize(
    "content",
    [
        "label,text,,,\nspam,win a prize,,,\nham,see you,,,\n",
        ",label,,text\n0,spam,x,win a prize\n1,ham,,see you\n",
        "label,text,,\nspam,win a prize,checked,\nham,see you,,\n",
        'id,text,label\n0,"win\na\n\nprize",spam\n1,"see\r\nyou",ham\n',
        'text;label\r\n"win ""a""\r\nprize;";spam\r\nsee you;ham\r\n',
        '"Row\nnumber",text,"label\n"\n0,win a prize,spam\n1,see you,ham\n',
        'Survey of 5" screens\nlabel,text\nspam,"win a\nprize"\nham,see you\n',
    ],
)
def test_multiline_cells_and_unnamed_columns_decode_like_plain_texts(tmp_path, content):
    inputs, labels = load_training_arrays(TEXT, write_file(tmp_path / "a.csv", content))
    np.testing.assert_array_equal(inputs, list(map(make_decoder(TEXT).convert_sample, ["win a prize", "see you"])))
    assert labels.tolist() == [1, 0]


def test_unquoted_delimiter_is_rejected_when_other_rows_omit_unnamed_column(tmp_path):
    assert "row 3 has 3 cells" in get_load_error(TABLE, write_file(tmp_path / "a.csv", "temp,load,\n1,2\n1,5,2\n"))


def test_two_stray_quotes_do_not_merge_rows(tmp_path):
    content = 'temp,load,note\n1,1,"a\n2,1,b\n3,1,c"\n'
    assert "row 2: malformed quoting" in get_load_error(TABLE, write_file(tmp_path / "a.csv", content))


@pytest.mark.parametrize("name", BAD_LINES)
@pytest.mark.parametrize(("table", "expected"), [(TABLE, [0, 1, 3, 4, 5]), (SERIES, [0, 4])])
def test_invalid_row_affects_only_its_own_sample(tmp_path, name, table, expected):
    file, errors = write_file(tmp_path / "a.csv", b"".join(make_lines(BAD_LINES[name]))), []
    assert [sample.flat[0] for _, sample in make_decoder(table).read_path(file, errors.append)] == expected
    (error,) = errors
    assert str(error).replace("line 4", "row 4").startswith(f"{file}, row 4")


@pytest.mark.parametrize("name", BAD_LINES)
def test_stream_reports_invalid_row_before_next_sample(name):
    lines, events = (line.decode(errors="surrogateescape") for line in make_lines(BAD_LINES[name])), []
    for _, sample in make_decoder(TABLE).read_lines(lines, lambda error: events.append("error")):
        events.append(sample[0])
        if sample[0] == 3:
            break
    assert events == [0, 1, "error", 3] and next(lines) == "4,1\n"


def test_error_is_raised_after_last_sample_without_handler(tmp_path):
    samples = make_decoder(TABLE).read_path(write_file(tmp_path / "a.csv", b"".join(make_lines(b"oops,1\n"))))
    assert [next(samples)[1][0] for _ in range(5)] == [0, 1, 3, 4, 5]
    with pytest.raises(FedbnError, match="row 4, column 'temp': 'oops' is not a number"):
        next(samples)


def test_invalid_file_or_array_row_does_not_stop_directory(tmp_path):
    write_file(tmp_path / "a.csv", "other\n1\n")
    np.savez(tmp_path / "b.npz", x=[[np.inf, 1], [2, 1]])
    write_file(tmp_path / "c.csv", "temp,load\n3,1\n")
    errors = []
    assert [sample[0] for _, sample in make_decoder(TABLE).read_path(tmp_path, errors.append)] == [2, 3]
    assert "a.csv has no header" in str(errors[0]) and "x[0] contains infinite" in str(errors[1])


def test_invalid_text_line_does_not_stop_file(tmp_path):
    file, errors = write_file(tmp_path / "a.txt", b"one\ncaf\xe9\nthree\n"), []
    assert [name[-6:] for name, _ in make_decoder(TEXT).read_path(file, errors.append)] == ["line 1", "line 3"]
    assert "line 2 is not UTF-8" in str(errors[0])


def test_stream_reports_missing_frame_immediately(tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    decoder, errors = make_decoder({"kind": "image", "shape": [1, 2, 2], "classes": ["a", "b"]}), []
    name, _ = next(decoder.read_lines([f"{tmp_path}/missing.png\n", f"{tmp_path}/a.png\n"], errors.append))
    assert name.endswith("a.png") and str(errors[0]).endswith("missing.png: No such file or directory")
