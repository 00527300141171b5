"""The task that `fedbn-coordinator init` writes must load the sample and disclose none of its rows."""

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from coordinator.cli.init import init_command
from tests.support.data_loading import write_file
from tests.support.task_init import get_init_error, run_init


def write_patient_csv(path, delimiter=","):
    rows = [["Patients"], ["PatientID", "Surname", "cost", "ward", "outcome"]]
    rows += [
        [
            7000 + index,
            f"Secret{index}",
            4321 + 17 * (7 * index % 30),
            "south" if index % 3 else "north",
            "ab"[index % 2],
        ]
        for index in range(30)
    ]
    return write_file(path, "\n".join(delimiter.join(map(str, row)) for row in rows))


def write_targets_file(suffix, directory, targets):
    if suffix == "csv":
        return write_file(
            directory / "a.csv", "v,label\n" + "".join(f"{index % 3},{y}\n" for index, y in enumerate(targets))
        )
    np.savez(directory / "a.npz", x_train=np.zeros((len(targets), 2)), y_train=targets)
    return directory / "a.npz"


@pytest.mark.parametrize("delimiter", ",;\t")
def test_init_lists_columns_without_identifiers_rows_or_paths(tmp_path, delimiter):
    task, text = run_init(write_patient_csv(tmp_path / "clinic.csv", delimiter))
    assert (task.model.name, task.data.label, task.data.classes) == ("mlp", "outcome", ["a", "b"])
    assert task.data.features == ["cost", "ward"] and task.data.categories == {"ward": ["north", "south"]}
    assert "Excluded 'PatientID'" in text and "Excluded 'Surname'" in text
    assert not any(secret in text for secret in ("Secret", "700", "4321", "clinic"))


def test_init_rounds_target_range_outward(tmp_path):
    task, _ = run_init(write_patient_csv(tmp_path / "a.csv"), "--target", "COST")
    assert task.data.targets == ["cost"] and task.data.ranges == {"cost": (4300, 4900)}


def test_init_escapes_names_in_toml_strings(tmp_path):
    labels = ['x"]\nname = "taken', "back\\slash {rounds} \x7f 😀" * 3]
    rows = "".join('1,"{}"\n'.format(label.replace('"', '""')) for label in labels)
    task, _ = run_init(write_file(tmp_path / "a.csv", "v,label\n" + rows + "2,a\n" * 5))
    assert task.name == "default" and set(task.data.classes) == {"a", *labels}


def test_init_reads_class_names_from_classes_txt_when_labels_are_indices(tmp_path):
    write_file(tmp_path / "classes.txt", "negative\npositive\nneutral\n")
    task, _ = run_init(write_file(tmp_path / "a.csv", "text,label\nfine,1\nawful,0\n"))
    assert (task.model.name, task.data.classes) == ("bag-of-words", ["negative", "positive", "neutral"])


def test_init_omits_rare_words_and_numbers_from_vocabulary(tmp_path):
    task, _ = run_init(write_file(tmp_path / "a.txt", "see you at 1234\n" * 3 + "swordfish swordfish swordfish you\n"))
    assert (task.model.name, task.data.vocabulary) == ("lstm", ["at", "see", "you"])


def test_init_infers_image_task_when_directory_has_splits(tmp_path):
    for path in ("train/dog/1.jpg", "train/Cat/2.png", "test/cat/3.png"):
        Image.new("RGB", (640, 480)).save(write_file(tmp_path / "photos" / path, ""))
    task, _ = run_init(tmp_path / "photos")
    assert (task.data.kind, task.data.classes) == ("image", ["Cat", "dog"])


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        (np.zeros((3, 8, 9), np.uint8), [10, 2, 2], ("image", (1, 8, 9), ["2", "10"])),
        (np.zeros((3, 8, 9, 3), np.uint8), ["b", "a", "a"], ("image", (3, 8, 9), ["a", "b"])),
        (np.zeros((3, 2, 50)), [0.0, 1.0, 1.0], ("series", (2, 50), ["0", "1"])),
        (np.zeros((3, 5)), [0.5, 1.0, 7.0], ("table", (5,), [])),
    ],
)
def test_init_infers_modality_shape_and_classes_from_npz(tmp_path, x, y, expected):
    np.savez(tmp_path / "a.npz", x_train=x, y_train=y)
    data = run_init(tmp_path / "a.npz")[0].data
    assert (data.kind, data.input_shape, data.classes) == expected


@pytest.mark.parametrize("suffix", ["csv", "npz"])
@pytest.mark.parametrize(
    "targets",
    [
        [41_237 + 113 * index for index in range(300)],
        [41_237.0 + 113 * (index % 40) for index in range(300)],
        [41_237 + 113 * index for index in range(12)],
        [41_237 + 113 * (index % 11) for index in range(12)],
        [3 * index for index in range(300)],
        [0, *(41_237 + 113 * index for index in range(30))],
        [41.237, 41.125, 0.5] * 9,
    ],
)
def test_init_infers_regression_and_omits_values_when_targets_are_continuous(tmp_path, suffix, targets):
    task, text = run_init(write_targets_file(suffix, tmp_path, targets))
    assert task.data.get_task_type().name == "regression" and "237" not in text and "--label" in text


@pytest.mark.parametrize("suffix", ["csv", "npz"])
@pytest.mark.parametrize("classes", [range(26), range(1, 101), (200, 404, 500), "+-", ("none", "mild")])
def test_init_infers_classes_when_labels_are_numbers_or_symbols(tmp_path, suffix, classes):
    task, text = run_init(write_targets_file(suffix, tmp_path, list(classes) * 3))
    assert set(task.data.classes) == set(map(str, classes))
    assert ("interpreted as a class" in text) == (len(classes) > 20)


@pytest.mark.parametrize("suffix", ["csv", "npz"])
def test_init_fails_when_every_label_is_unique(tmp_path, suffix):
    data_path = write_targets_file(suffix, tmp_path, [f"person {index}" for index in range(50)])
    assert "too many values to be classes" in get_init_error(data_path)


@pytest.mark.parametrize("header", ["mood,text", "text,mood", "id,mood,text", "mood,review,id"])
def test_init_finds_text_label_in_any_column_order(tmp_path, header):
    rows = [{"id": index, "mood": "ab"[index % 2], "text": f"it was fine on day {index}"} for index in range(20)]
    lines = [",".join(str(row.get(name, row["text"])) for name in header.split(",")) for row in rows]
    data = run_init(write_file(tmp_path / "a.csv", "\n".join([header, *lines])))[0].data
    assert (data.kind, data.label, data.classes) == ("text", "mood", ["a", "b"])


def test_init_writes_no_file_when_it_fails(tmp_path):
    data_path = write_patient_csv(tmp_path / "a.csv")
    assert "no column 'outcom', did you mean 'outcome'?" in get_init_error(data_path, "--label", "outcom")
    assert "too many values to be classes" in get_init_error(data_path, "--label", "surname")
    assert "has no header line" in get_init_error(write_file(tmp_path / "b.csv", "1,2\n3,4\n"))
    assert "does not exist" in get_init_error(tmp_path / "missing")


def test_init_keeps_existing_output_file(tmp_path):
    output = write_file(tmp_path / "task.toml", "existing")
    result = CliRunner().invoke(init_command, ["--data", str(write_patient_csv(tmp_path / "a.csv")), "-o", str(output)])
    assert result.exit_code == 1 and "exists" in result.output and output.read_text() == "existing"


def test_init_prints_decisions_to_standard_error_when_task_goes_to_standard_output(tmp_path):
    result = CliRunner().invoke(init_command, ["--data", str(write_patient_csv(tmp_path / "a.csv")), "-o", "-"])
    assert result.stdout.startswith("# Every device") and "Inputs: 'cost', 'ward'" in result.stderr
    assert "Excluded 'Surname'" in result.stderr and "Read 30 samples with this task" in result.stderr


@pytest.mark.parametrize(
    ("label", "expected_error"),
    [("NA", "'NA' can mark a missing label"), ("?", "'?' can mark a missing"), ("ok.", "has both 'ok' and 'ok.'")],
)
def test_init_requires_categorical_option_when_label_may_not_be_class(tmp_path, label, expected_error):
    data_path = write_targets_file("csv", tmp_path, ["ok", "bad", "ok", label] * 3)
    assert expected_error in get_init_error(data_path, "--label", "label")
    assert label in run_init(data_path, "--categorical", "label")[0].data.classes


def test_init_uses_most_frequent_spelling_of_class(tmp_path):
    assert run_init(write_targets_file("csv", tmp_path, ["OK", "ok", "ok", "bad"]))[0].data.classes == ["bad", "ok"]


def test_init_infers_first_class_index_for_classes_txt(tmp_path):
    write_file(tmp_path / "classes.txt", "low\nmedium\nhigh\n")
    assert run_init(write_targets_file("csv", tmp_path, [1, 2, 3]))[0].data.first_class_index == 1
    assert "from 0 or from 1" in get_init_error(write_targets_file("csv", tmp_path, [1, 2]))


@pytest.mark.parametrize(
    ("x", "y", "expected_error"),
    [
        (np.zeros((4, 128, 3)), [0, 1, 0, 1], "[N, channels, steps]"),
        (np.zeros((4, 28, 28)), [0, 1, 0, 1], "--kind image"),
        (np.zeros((4, 5)), np.eye(4), "one-hot"),
        (np.full((4, 1, 5), np.nan), [0, 1, 0, 1], "x_train[0] contains NaN"),
    ],
)
def test_init_fails_when_npz_is_ambiguous_or_unreadable(tmp_path, x, y, expected_error):
    np.savez(tmp_path / "a.npz", x_train=x, y_train=y)
    assert expected_error in get_init_error(tmp_path / "a.npz")


@pytest.mark.parametrize("line", ["ham\tsee you, later", "0.5 1.5 2", "__label__ham see you"])
def test_init_fails_when_text_file_contains_records(tmp_path, line):
    data_path = write_file(tmp_path / "a.txt", f"{line}\n" * 9)
    assert "has columns or numbers in its lines" in get_init_error(data_path)


def test_init_fails_when_device_would_read_no_window(tmp_path):
    data_path = write_targets_file("csv", tmp_path, "aaabbb")
    assert "do not fill a window of 32 rows" in get_init_error(data_path, "--window", "32")


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--label", "y", "--target", "y"], "--label for classification or --target for regression, not both"),
        (["--task-type", "regresion"], "did you mean 'regression'?"),
        (["--task-type", "regression"], "suits --task-type next_word, not regression"),
        (["--kind", "image"], "suits --kind text, not image"),
        (["--exclude", "x"], "is not CSV data"),
    ],
)
def test_init_fails_when_options_conflict_with_each_other_or_sample(tmp_path, options, expected_error):
    assert expected_error in get_init_error(write_file(tmp_path / "a.txt", "see you\n" * 3), *options)
