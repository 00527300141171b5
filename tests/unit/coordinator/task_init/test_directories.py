import pytest

from edge_client.data.load import load_data
from tests.support.data_loading import read_all_arrays, write_file
from tests.support.task_init import get_init_error, run_init, write_images


def write_tree(tmp_path, *path_formats):
    directories = [path.format(name) for path in path_formats for name in ("cat", "dog")]
    return write_images(tmp_path / "photos", directories)


@pytest.mark.parametrize(
    "path_formats",
    [
        ("0/{}", "1/{}"),
        ("2025/{}", "2026/{}"),
        ("{}/2025-12-31", "{}/2026-01-01"),
        ("{}/session_1", "{}/session_2"),
        ("line1/day1/{}", "line2/day2/{}"),
        ("kitchen/train/{}", "garden/train/{}"),
        ("export/images/{}",),
        ("{}", "@eaDir/{}.png", "{}/@eaDir/0.png"),
    ],
    ids=lambda path_formats: path_formats[-1],
)
def test_init_finds_class_directories_at_any_level(tmp_path, path_formats):
    root = write_tree(tmp_path, *path_formats)
    config = run_init(root)[0].data
    _, targets = read_all_arrays(load_data(config, root).train)
    assert config.classes == ["cat", "dog"] and targets.mean() == 0.5


@pytest.mark.parametrize(
    ("path_formats", "level"),
    [(("kitchen/{}", "garden/{}"), 2), (("{}/indoor", "{}/outdoor"), 1), (("{}/0", "{}/1"), 1)],
)
def test_init_requires_class_level_when_two_levels_can_be_classes(tmp_path, path_formats, level):
    root = write_tree(tmp_path, *path_formats)
    assert f"--class-level {level} for 'cat', 'dog'" in get_init_error(root)
    assert run_init(root, "--class-level", str(level))[0].data.classes == ["cat", "dog"]


@pytest.mark.parametrize("directories", [("2025", "2026"), ("cam1", "cam2"), ("train_images", "test_images")])
def test_init_fails_when_directories_are_only_groups(tmp_path, directories):
    assert "does not show which directories are classes" in get_init_error(write_images(tmp_path / "a", directories))


@pytest.mark.parametrize("classes", [["0", "1"], ["car", "train"], ["mask", "no_mask"], ["day", "night"]])
def test_init_accepts_classes_that_resemble_other_directories(tmp_path, classes):
    assert run_init(write_images(tmp_path / "a", classes))[0].data.classes == classes


def test_init_fails_when_path_names_two_classes(tmp_path):
    root = write_images(tmp_path / "a", ["cat", "dog", "bird", "old/cat"])
    assert "two classes in its path, 'old' and 'cat'" in get_init_error(root)


def test_init_error_names_unexpected_directory_next_to_splits(tmp_path):
    root = write_images(tmp_path / "a", ["train/dog", "train/cat", "test/cat", "unsorted"])
    assert "'unsorted' next to test and train" in get_init_error(root)


@pytest.mark.parametrize("file_name", ["0.heic", "0.HEIF", "0.dng", "0.png"])
def test_init_fails_when_class_has_no_readable_image(tmp_path, file_name):
    root = write_tree(tmp_path, "{}")
    write_file(root / "bird" / file_name, b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    assert f"bird/{file_name}" in get_init_error(root)
