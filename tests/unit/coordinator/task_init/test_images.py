import numpy as np
import pytest
from PIL import Image

from tests.support.data_loading import write_file
from tests.support.task_init import get_init_error, run_init, write_images


@pytest.mark.parametrize(
    ("image_directories", "annotation_file", "expected_evidence"),
    [
        (["train2017", "val2017"], "annotations/instances_train2017.json", "annotations"),
        (["images", "masks"], None, "masks"),
        (["train/images", "val/images"], "train/labels/0.txt", "train/labels"),
        (["JPEGImages", "SegmentationClass"], "Annotations/0.xml", "Annotations"),
        (["images/north", "images/south"], "labels/north/0.txt", "labels"),
        (["north", "south"], "north/_annotations.coco.json", "north/_annotations.coco.json"),
        (["benign", "malignant"], "benign/0_mask.png", "benign/0_mask.png"),
    ],
)
def test_init_fails_when_labels_are_boxes_or_masks(tmp_path, image_directories, annotation_file, expected_evidence):
    root = write_images(tmp_path / "a", image_directories)
    if annotation_file:
        write_file(root / annotation_file, "{}")
    assert f"{root / expected_evidence} contains annotations" in get_init_error(root)


def test_init_recognizes_masks_by_pixels_unless_class_level_is_given(tmp_path):
    root = write_images(tmp_path / "a", ["scans", "outlines"])
    for file in (root / "outlines").iterdir():
        Image.fromarray(np.eye(8, dtype=np.uint8)).save(file)
    assert "outlines contains annotations" in get_init_error(root)
    assert run_init(root, "--class-level", "1")[0].data.classes == ["outlines", "scans"]


@pytest.mark.parametrize("suffix", ["avif", "AVIF", "webp"])
def test_init_includes_class_with_its_own_format(tmp_path, suffix):
    root = write_images(write_images(tmp_path / "a", ["cat", "dog"]), ["bird"], suffix=suffix)
    assert run_init(root)[0].data.classes == ["bird", "cat", "dog"]


@pytest.mark.parametrize(
    ("dtype", "offset", "suffix"),
    [(np.uint16, 0, "png"), (np.uint16, 29_000, "tif"), (np.int32, 100_000, "tif"), (np.float32, -3, "tif")],
)
def test_init_drafts_one_channel_when_images_are_deep(tmp_path, dtype, offset, suffix):
    for name in ("cold", "hot"):
        pixels = (np.arange(256).reshape(8, 32) + offset).astype(dtype)
        Image.fromarray(pixels).save(write_file(tmp_path / "a" / name / f"0.{suffix}", ""))
    config = run_init(tmp_path / "a")[0].data
    assert (config.shape, config.pixel_range) == ([1, 8, 32], None)  # each device measures its own range


@pytest.mark.parametrize("size", [(640, 480), (150, 600)])
def test_init_drafts_pretrained_backbone_with_aspect_ratio_of_photos(tmp_path, size):
    task, output = run_init(write_images(tmp_path / "a", ["cat", "dog"], size, "jpg"))
    assert (task.model.name, task.data.shape[0]) == ("mobilenet-v2", 3) and task.model.pretrained
    assert task.data.shape[2] / task.data.shape[1] == pytest.approx(size[0] / size[1], rel=0.2)
    assert "downloads the pretrained weights" in output


def test_init_applies_exif_orientation_to_aspect_ratio(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("cat", "dog"):
        Image.new("RGB", (320, 160)).save(write_file(tmp_path / "a" / name / "0.jpg", ""), exif=exif)
    _, height, width = run_init(tmp_path / "a")[0].data.shape
    assert height > width


def test_init_keeps_cnn_small_when_images_are_tiny(tmp_path):
    task, _ = run_init(write_images(tmp_path / "a", ["cat", "dog"], (32, 24)))
    assert (task.model.name, task.model.pretrained, task.data.shape) == ("cnn-small", None, [3, 24, 32])
