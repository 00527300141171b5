from pathlib import Path

import pytest

from tests.support.data_loading import get_load_error, load_training_arrays, write_file

DATA_TABLE = {"kind": "image", "shape": [1, 1, 1], "classes": ["cat", "dog"]}


def write_images(root: Path, directories):
    """Write one image to each of `directories`. Its only pixel is the index of the class that the path names."""
    for directory in directories:
        write_file(root / directory / "a.pgm", b"P5 1 1 255\n" + bytes(["dog" in directory]))
    return root


@pytest.mark.parametrize(
    ("directories", "expected_count"),
    [
        (["0/cat", "0/dog", "1/cat", "1/dog"], 4),
        (["2024/cat", "2025/06/dog"], 2),
        (["cat/1", "dog/0"], 2),
        (["cat", "dog", "cat/@eaDir/a.jpg", "@eaDir/dog", "#recycle/cat"], 2),
        (["north/train/cat", "north/test/cat", "south/train/dog"], 2),
        (["train/0/dog", "train/1/cat", "val/0/dog"], 2),
    ],
)
def test_label_is_class_directory_at_any_depth(tmp_path, directories, expected_count):
    inputs, labels = load_training_arrays(DATA_TABLE, write_images(tmp_path, directories))
    assert labels.tolist() == inputs.ravel().tolist() and len(labels) == expected_count


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["0/kitten", "1/puppy"], "'0/kitten' is not one of the task's classes"),
        (["cat/dog"], "directories of two classes, 'cat' and 'dog'"),
        (["images", "masks"], "'images' is not one of the task's classes"),
        (["images/cat", "masks/cat"], "in the directory 'masks'"),
        (["train2017", "val2017"], "'train2017' is not one of the task's classes"),
    ],
)
def test_ambiguous_layout_is_rejected(tmp_path, directories, expected):
    assert expected in get_load_error(DATA_TABLE, write_images(tmp_path, directories))
