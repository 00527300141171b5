"""Each CSV dialect must decode like the canonical file, or raise an error that names the location and the cause."""

import csv
import io
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbn.errors import FedbnError
from tests.support.data_loading import get_load_error, load_training_arrays, make_decoder, write_file

TABLE = {
    "kind": "table",
    "features": ["age", "blood_sugar", "ward"],
    "categories": {"ward": ["north", "Süd Ost"]},
    "classes": ["well", "very_sick"],
}
HEADER = "age,blood_sugar,ward,label\n"
CANONICAL_CSV = HEADER + "63,1145.5,north,very_sick\n41,,Süd Ost,well\n57,1.234,,well\n"
EXPECTED_INPUTS = np.array([[63, 1145.5, 1, 0], [41, math.nan, 0, 1], [57, 1.234, 0, 0]], np.float32)
VARIANTS = {
    "canonical": CANONICAL_CSV,
    "byte-order mark": "\ufeff" + CANONICAL_CSV,
    "crlf": CANONICAL_CSV.replace("\n", "\r\n"),
    "cr": CANONICAL_CSV.replace("\n", "\r"),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "semicolons, decimal commas": CANONICAL_CSV.replace(",", ";").replace(".", ","),
    "thousands points": CANONICAL_CSV.replace(",", ";").replace(".", ",").replace("1145", "1.145"),
    "thousands commas": CANONICAL_CSV.replace("1145.5", '"1,145.5"'),
    "thousands spaces": CANONICAL_CSV.replace("1145", "1\u202f145"),
    "case and spaces": CANONICAL_CSV.upper().replace("_", " ").replace(",", " , "),
    "decomposed accents": CANONICAL_CSV.replace("ü", "u\u0308"),
    "empty rows": CANONICAL_CSV.replace("\n", "\n\n,,,\n"),
    "title": 'Ward report, March\n"age and ward",,,\nsep=,\n\n' + CANONICAL_CSV,
    "trailing delimiter": CANONICAL_CSV.replace("\n", ",\n"),
    "repeated header": CANONICAL_CSV.replace("41,", HEADER + "41,"),
    "missing markers": CANONICAL_CSV.replace(",,", ",N/A,"),
    "labels as indices": CANONICAL_CSV.replace("very_sick", "1.0").replace("well", "0"),
    "order and extras": "label,id,ward,blood_sugar,age\n"
    "very_sick,x,north,1145.5,63\nwell,y,Süd Ost,,41\nwell,z,,1.234,57",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variants_decode_like_canonical_file(tmp_path, variant):
    file = write_file(tmp_path / "site.CSV", VARIANTS[variant])
    inputs, labels = load_training_arrays(TABLE, file)
    np.testing.assert_array_equal(inputs, EXPECTED_INPUTS)
    assert labels.tolist() == [1, 0, 0]
    np.testing.assert_array_equal([row for _, row in make_decoder(TABLE).read_path(file)], EXPECTED_INPUTS)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (CANONICAL_CSV.replace("41", "forty"), "row 3, column 'age': 'forty' is not a number"),
        (CANONICAL_CSV.replace("41", "4_1"), "row 3, column 'age': '4_1' is not a number"),
        (CANONICAL_CSV.replace("41", "inf"), "'inf' is not a number"),
        (CANONICAL_CSV.replace("41", "1e60"), "too large"),
        (
            CANONICAL_CSV.replace("north", "nort"),
            "row 2, column 'ward': 'nort' is not one of the task's categories, did you",
        ),
        (
            CANONICAL_CSV.replace("very_sick", "very_sik"),
            "row 2: the label 'very_sik' is not one of the task's classes, did",
        ),
        (CANONICAL_CSV.replace("very_sick", "2").replace("well", "1"), "nor a class index from 0 to 1"),
        (
            CANONICAL_CSV.replace("very_sick", "1"),
            "row 3: the label 'well' is a class name, unlike the preceding labels",
        ),
        (CANONICAL_CSV.replace("1145.5", "1145,5"), "row 2 has 5 cells but the header has 4"),
        (CANONICAL_CSV.replace("41,,", "41,"), "row 3 has 3 cells"),
        (CANONICAL_CSV.replace("41", '"41'), "row 3: malformed quoting"),
        (
            CANONICAL_CSV.replace("blood_sugar", "blod sugar"),
            "column 'blood_sugar' (for 'blood_sugar', did you mean 'blod sugar'?)",
        ),
        (CANONICAL_CSV.replace("label", "labels"), "there is no column 'label', but there is 'labels'"),
        (CANONICAL_CSV.replace("label", "Age"), "'age' more than once"),
        ("age;blood_sugar;ward;label\n63;1.234;north;well\n", "row 2, column 'blood_sugar': '1.234' is ambiguous"),
        (HEADER + '63,"1,234",north,well\n', "'1,234' is ambiguous"),
        (CANONICAL_CSV.encode("cp1252"), "line 3 is not UTF-8"),
        (CANONICAL_CSV.encode("utf-16"), "line 1 is not UTF-8"),
        (CANONICAL_CSV.replace(HEADER, HEADER + "-,mmol/l,,\n"), "row 2 has no numbers: remove it if it lists units"),
        (HEADER, "contains no training samples"),
        ("", "is empty"),
        pytest.param(HEADER + "1" * (2 << 20), "line 2 exceeds", id="long line"),
    ],
)
def test_decoder_error_names_file_row_and_cause(tmp_path, content, expected):
    message = get_load_error(TABLE, write_file(tmp_path / "site.csv", content))
    assert "site.csv" in message and expected in message


@pytest.mark.parametrize(("later_cell", "value"), [("0,5", 1234), ("0.5", 1.234)])
def test_ambiguous_number_uses_decimal_mark_of_later_row(tmp_path, later_cell, value):
    file = write_file(tmp_path / "a.csv", f"age;blood_sugar;ward\n1;1.234;\n2;7;\n3;{later_cell};\n")
    np.testing.assert_allclose(load_training_arrays(TABLE, file)[0][:, :2], [[1, value], [2, 7], [3, 0.5]])


@settings(derandomize=True, deadline=None)
@given(st.text(st.sampled_from("a1,;|\t\"'\n\r ."), max_size=12), st.sampled_from(",;\t|"))
def test_unused_column_content_does_not_shift_cells(comment, delimiter):
    stream = io.StringIO(newline="")
    csv.writer(stream, delimiter=delimiter).writerows(
        [["age", "comment", "blood_sugar", "ward"], [1, comment, 2, "north"]]
    )
    stream.seek(0)
    assert [row.tolist() for _, row in make_decoder(TABLE).read_lines(stream)] == [[1, 2, 1, 0]]


def test_decoder_reports_skipped_rows(tmp_path, caplog):
    inputs, _ = load_training_arrays(TABLE, write_file(tmp_path / "a.csv", "Report\n" + CANONICAL_CSV + "161,,,\n"))
    assert len(inputs) == 3
    assert f"samples without a label were skipped (1): {tmp_path}/a.csv, row 6" in caplog.text
    assert "lines above the header were skipped (1)" in caplog.text
    assert "rows have missing numbers (2)" in caplog.text


def test_dataset_is_unlabeled_when_label_column_is_absent(tmp_path):
    inputs, labels = load_training_arrays(TABLE, write_file(tmp_path / "a.csv", "age,blood_sugar,ward\n1,2,north\n"))
    assert inputs.tolist() == [[1, 2, 1, 0]] and labels is None


def test_numeric_class_names_are_not_treated_as_indices(tmp_path):
    table = {"kind": "table", "features": ["x"], "classes": [3, 1, 2]}
    assert load_training_arrays(table, write_file(tmp_path / "a.csv", "x,label\n0,1\n0,2.0\n0,3\n"))[1].tolist() == [
        1,
        2,
        0,
    ]
    assert "'0' is not one of the task's classes" in get_load_error(
        table, write_file(tmp_path / "b.csv", "x,label\n0,0\n")
    )


def test_regression_targets_follow_task_order(tmp_path):
    table = {"kind": "table", "features": ["x"], "targets": ["low", "high"]}
    _, targets = load_training_arrays(table, write_file(tmp_path / "a.csv", "high;x;low\n9,5;1;-2\n"))
    assert targets.dtype == np.float32 and targets.tolist() == [[-2, 9.5]]


def test_mapping_decodes_like_csv_row():
    decoder = make_decoder(TABLE)
    np.testing.assert_array_equal(
        decoder.convert_sample({"Ward": "süd ost", "age": 41, "blood sugar": None}), EXPECTED_INPUTS[1]
    )
    np.testing.assert_array_equal(
        decoder.convert_sample({"ward": None, "age": "57", "blood_sugar": 1.234}), EXPECTED_INPUTS[2]
    )
    with pytest.raises(FedbnError, match="lacks 'blood_sugar'"):
        decoder.convert_sample({"ward": "north", "age": 1})
    with pytest.raises(FedbnError, match="'1,234' is not a number"):
        decoder.convert_sample({"ward": "north", "age": "1,234", "blood_sugar": 1})


def test_read_lines_yields_sample_before_reading_next_line():
    lines = iter(CANONICAL_CSV.splitlines(keepends=True))
    location, _ = next(make_decoder(TABLE).read_lines(lines))
    assert location == "standard input, row 2"
    assert next(lines).startswith("41")
