"""The layouts that labeling tools export, read as a device and `init` read them."""

import pytest

from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from tests.support.data_loading import write_file
from tests.support.detection import DATA_TABLE, format_coco, format_voc, format_yolo, load_boxes, write_scene
from tests.support.task_init import get_init_error, run_init

A = [("red", (10, 5, 30, 45)), ("blue", (50, 20, 90, 40))]
B = [("blue", (0, 0, 100, 50))]
# These files count the classes in another order than the task does.
YOLO_A, YOLO_B = (format_yolo(objects, classes=["blue", "red"]) for objects in (A, B))
NAMES = "blue\nred\n"
UNSPLIT, SPLIT = {"train": [A, B, []]}, {"train": [A, []], "test": [B]}

# The images a, b and c, the other files, and the expected boxes. Image c contains no object.
LAYOUTS = {
    "ultralytics": (
        "images/train/1.jpg images/val/1.jpg images/train/2.jpg",
        {"labels/train/1.txt": YOLO_A, "labels/val/1.txt": YOLO_B, "data.yaml": "names:\n  0: blue\n  1: red\n"},
        SPLIT,
    ),
    "ultralytics-named-splits": (
        "images/day/a.jpg images/night/b.jpg images/day/c.jpg",
        {
            "labels/day/a.txt": YOLO_A,
            "labels/night/b.txt": YOLO_B,
            "set.yml": "path: /elsewhere\ntrain: images/day\nval: [images/night]\ntest:\nnames: [blue, red]\n",
        },
        SPLIT,
    ),
    "roboflow-yolo": (
        "train/images/a.rf.1.jpg valid/images/b.rf.2.jpg train/images/c.rf.3.jpg",
        {
            "train/labels/a.rf.1.txt": YOLO_A,
            "valid/labels/b.rf.2.txt": "0 0 0 1 0 1 1 0.5 0.8",
            "train/labels/c.rf.3.txt": "",
            "data.yaml": "train: ../train/images\nval: ../valid/images\nnc: 2\nnames: ['blue', 'red']\n",
            "README.roboflow.txt": "Exported",
        },
        SPLIT,
    ),
    "darknet": (
        "obj/a.jpg obj/b.jpg obj/c.jpg",
        {
            "obj/a.txt": YOLO_A,
            "obj/b.txt": YOLO_B,
            "obj.names": NAMES,
            "obj.data": "classes = 2",
            "train.txt": "data/obj/a.jpg\ndata/obj/c.jpg\n",
            "valid.txt": "C:\\darknet\\data\\obj\\b.jpg\r\n",
        },
        SPLIT,
    ),
    "cvat-yolo": (
        "obj_train_data/a.PNG obj_train_data/b.PNG obj_train_data/c.PNG",
        {
            "obj_train_data/a.txt": YOLO_A,
            "obj_train_data/b.txt": YOLO_B,
            "obj_train_data/c.txt": "",
            "obj.names": NAMES,
            "train.txt": "data/obj_train_data/a.PNG\n",
        },
        UNSPLIT,
    ),
    "label-studio-yolo": (
        "images/a.jpg images/b.jpg images/c.jpg",
        {"labels/a.txt": YOLO_A, "labels/b.txt": YOLO_B, "classes.txt": NAMES, "notes.json": '{"categories": []}'},
        UNSPLIT,
    ),
    "labelimg-yolo": (
        "photos/a.jpg photos/b.jpg photos/c.jpg",
        {"out/a.txt": "\ufeff" + YOLO_A.replace(".", ","), "out/b.txt": YOLO_B + "\r\n", "out/classes.txt": NAMES},
        UNSPLIT,
    ),
    "labelimg-voc": ("a.jpg b.jpg c.jpg", {"a.xml": format_voc(A), "b.xml": format_voc(B, (0, 0))}, UNSPLIT),
    "pascal-voc": (
        "JPEGImages/a.jpg JPEGImages/b.jpg JPEGImages/c.jpg SegmentationClass/a.png",
        {
            "Annotations/a.xml": format_voc(A, extra_elements="<part><bndbox><xmin>1</xmin></bndbox></part>"),
            "Annotations/b.xml": format_voc(B),
            "ImageSets/Main/train.txt": "a\nc\n",
            "ImageSets/Main/val.txt": "b\n",
            "ImageSets/Main/red_val.txt": "b -1\n",
        },
        SPLIT,
    ),
    "coco": (
        "train2017/1.jpg val2017/1.jpg train2017/2.jpg",
        {
            "annotations/instances_train2017.json": format_coco({"1.jpg": A, "2.jpg": []}),
            "annotations/instances_val2017.json": format_coco({"1.jpg": B}),
            "annotations/captions_val2017.json": '{"images": [], "annotations": []}',
        },
        SPLIT,
    ),
    "roboflow-coco": (
        "train/a.jpg test/b.jpg train/c.jpg",
        {
            "train/_annotations.coco.json": format_coco({"a.jpg": A, "c.jpg": []}),
            "test/_annotations.coco.json": format_coco({"b.jpg": B}),
        },
        SPLIT,
    ),
    "cvat-coco": (
        "images/default/x/1.jpg images/default/y/1.jpg images/default/z.jpg",
        {"annotations/instances_default.json": format_coco({"x/1.jpg": A, "y/1.jpg": B, "z.jpg": []})},
        UNSPLIT,
    ),
    "label-studio-coco": (
        "images/a.jpg images/b.jpg images/c.jpg images/unlisted.jpg",
        {"result.json": format_coco({"images\\a.jpg": A, "/data/upload/3/b.jpg": B, "images/c.jpg": []})},
        UNSPLIT,
    ),
}


def write_layout(root, image_names, files):
    for name in image_names.split():
        write_scene(root / name, A)
    for name, content in files.items():
        write_file(root / name, content)
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_yields_expected_boxes_splits_and_draft(tmp_path, layout, caplog):
    image_names, files, expected = LAYOUTS[layout]
    root = write_layout(tmp_path / "site", image_names, files)
    assert load_boxes(root) == expected
    assert "labels without an image" not in caplog.text
    task, _ = run_init(root)
    assert (task.data.task_type, task.data.classes) == ("object_detection", ["blue", "red"])


def test_source_can_be_data_yaml_or_split_directory(tmp_path):
    root = write_layout(tmp_path / "site", *LAYOUTS["roboflow-yolo"][:2])
    assert load_boxes(root / "data.yaml") == SPLIT
    assert run_init(root / "data.yaml")[0].data.classes == ["blue", "red"]
    assert load_boxes(root / "valid") == {"train": [B]}


def test_cache_is_refreshed_when_only_label_changes(tmp_path):
    root = write_layout(tmp_path / "site", "a.jpg", {"a.txt": format_yolo(A)})
    fingerprint = load_data(DataConfig(**DATA_TABLE), root, tmp_path / "cache").fingerprint
    write_file(root / "a.txt", format_yolo(B))
    assert load_data(DataConfig(**DATA_TABLE), root, tmp_path / "cache").fingerprint != fingerprint


def test_directory_without_any_label_is_not_background(tmp_path, caplog):
    files = {"done/a.txt": format_yolo(A), "done/b.txt": format_yolo(B)}
    assert load_boxes(write_layout(tmp_path, "done/a.jpg pending/b.jpg", files)) == {"train": [A]}
    assert "samples without a label were skipped (1)" in caplog.text
    assert f"labels without an image were skipped (1): {tmp_path}/done/b.txt" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("b.txt", "0 .5 .5 .2 .2\n0 .5 .5 .2\n", "b.txt, line 2 is '0 .5 .5 .2', not a class index"),
        ("b.txt", "red .5 .5 .2 .2", "b.txt, line 1 is 'red"),
        ("b.txt", "0 .5 .5 -.2 .2", "b.txt, line 1 is"),
        ("b.txt", "0 nan .5 .2 .2", "b.txt, line 1 has a coordinate that is not finite"),
        ("b.txt", "\n0 50 25 20 20", "b.txt, line 2 has a box outside the image (coordinates are fractions"),
        ("b.txt", "0 .5 .5 20 20", "b.txt, line 1 has a box outside the image"),
        ("b.xml", format_voc([("red", (110, 5, 130, 45))]), "b.xml, object 1 has a box outside the image"),
        ("b.xml", format_voc(A).replace(">90<", "><"), "b.xml, object 2 has '' in bndbox/xmax"),
        ("b.xml", format_voc(A)[:-9], "b.xml is not valid XML"),
        ("b.xml", format_voc(A, (50, 100)), "is for an image of 50 x 100 pixels, not 100 x 50"),
        ("x.json", format_coco({"b.jpg": A}, bbox=[1, 2, 3]), "x.json, annotation 1 has the bbox [1, 2, 3]"),
        ("x.json", format_coco({"b.jpg": A}, category_id=1), "annotation 1 has the unknown category_id 1"),
    ],
    ids=lambda value: value[:24],
)
def test_image_with_invalid_label_is_skipped_and_named(tmp_path, caplog, name, content, expected_message):
    root = write_layout(tmp_path, "a.jpg b.jpg", {"a.txt": format_yolo(A), name: content})
    assert load_boxes(root) == {"train": [A]}
    assert expected_message in caplog.text


def test_boxes_are_clipped_sorted_or_dropped_and_scaled_to_resized_image(tmp_path, caplog):
    objects = [("red", (160, 20, 240, 60)), ("blue", (60, 90, 20, 10)), ("red", (8, 8, 8, 20))]
    root = write_layout(tmp_path, "a.jpg", {"a.xml": format_voc(objects, (200, 100))})
    assert load_boxes(root) == {"train": [[("red", (80, 10, 100, 30)), ("blue", (10, 5, 30, 45))]]}
    assert f"were clipped (1): {root}/a.xml, object 1" in caplog.text
    assert f"were dropped (1): {root}/a.xml, object 3" in caplog.text


@pytest.mark.parametrize(
    "files",
    [
        {"a.xml": format_voc(B, extra_elements="<difficult>1</difficult>")},
        {"a.json": format_coco({"a.jpg": B}, iscrowd=1)},
    ],
)
def test_crowd_or_difficult_object_is_ignored_region(tmp_path, files):
    dataset = load_data(DataConfig(**DATA_TABLE), write_layout(tmp_path, "a.jpg", files)).train
    assert dataset.get_batch([0])[1][0, 0].tolist() == [0, 0, 1, 0.5, -1, 1]


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({"a.txt": "2 .5 .5 .2 .2"}, r"a\.txt, line 1: the class index 2 is not from 0 to 1"),
        ({"a.txt": "2 .5 .5 .2 .2", "classes.txt": NAMES}, r"line 1: .*classes\.txt has no class 2"),
        ({"a.xml": format_voc([("bleu", (1, 1, 9, 9))])}, "object 1: the label 'bleu' .* did you mean 'blue'"),
        ({"a.txt": "0 .5 .5 .2 .2\n" * 501}, "line 501 exceeds the limit of 500 boxes"),
        ({"1.json": format_coco({"a.jpg": A}), "2.json": format_coco({"a.jpg": B})}, "is labeled twice"),
        ({"1.json": format_coco({"a.jpg": A})[:-9]}, r"1\.json is not a valid COCO file"),
        ({"a.txt": "", "classes.txt": NAMES, "data.yaml": "names: [red, blue]"}, "list different classes"),
        ({"a.txt": "", "data.yaml": "names: [red"}, r"data\.yaml is not valid YAML"),
        ({"a.txt": "", "data.yaml": ""}, r"data\.yaml is empty"),
        ({"1.json": ""}, r"1\.json is not a valid COCO file"),
    ],
)
def test_loading_fails_when_labels_contradict_task_or_each_other(tmp_path, files, expected_message):
    with pytest.raises(FedbnError, match=expected_message):
        load_boxes(write_layout(tmp_path, "a.jpg", files))


def test_loading_fails_when_label_file_exceeds_size_limit(tmp_path):
    with (write_layout(tmp_path, "a.jpg", {}) / "large.json").open("wb") as file:
        file.truncate(129 << 20)
    with pytest.raises(FedbnError, match="above the limit of 128 MiB"):
        load_boxes(tmp_path)


def test_images_in_directory_named_mask_are_samples_and_ids_can_be_floats(tmp_path):
    files = {"1.json": format_coco({"mask/a.png": B}, category_id=3.0, image_id=0.0)}
    assert load_boxes(write_layout(tmp_path, "mask/a.png", files)) == {"train": [B]}


@pytest.mark.parametrize(
    ("image_size", "box", "expected_shape"),
    [
        ((640, 400), (0, 0, 40, 200), [3, 224, 320]),
        ((640, 400), (0, 0, 40, 40), [3, 320, 480]),
        ((50, 100), (0, 0, 40, 40), [3, 224, 128]),
    ],
)
def test_init_drafts_larger_input_for_small_objects(tmp_path, image_size, box, expected_shape):
    write_scene(tmp_path / "site" / "a.jpg", [], image_size)
    write_file(tmp_path / "site" / "a.xml", format_voc([("red", box)], image_size))
    assert run_init(tmp_path / "site")[0].data.shape == expected_shape


def test_init_drafts_classification_when_text_files_are_captions(tmp_path):
    root = write_layout(tmp_path / "site", "red/a.jpg blue/b.jpg", {"red/a.txt": "a caption", "classes.txt": NAMES})
    assert run_init(root)[0].data.get_task_type().name == "classification"


def test_init_numbers_unnamed_classes_and_fails_without_boxes(tmp_path):
    root = write_layout(tmp_path / "site", "a.jpg", {})
    assert "has no image with boxes" in get_init_error(root, "--task-type", "object-detection")
    write_file(root / "a.txt", "2 .5 .5 .2 .2")
    task, output = run_init(root)
    assert task.data.classes == ["0", "1", "2"] and "has no class names" in output
