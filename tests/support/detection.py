"""Synthetic scenes of colored rectangles, their label files, and a small detector."""

import json

import numpy as np
from PIL import Image
from torch import nn

from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from fedbn.models.architectures.detector import build_detector
from fedbn.models.layers import ImageNormalize
from tests.support.data_loading import write_file

CLASSES = ["red", "blue"]
DATA_TABLE = {"kind": "image", "task_type": "object_detection", "shape": [3, 64, 64], "classes": CLASSES}
_COLORS = {"red": (230, 30, 30), "blue": (30, 30, 230)}


def write_scene(path, objects, size=(100, 50), **save_options):
    """Write an image with `objects`, each a class name and x1, y1, x2, y2 in pixels."""
    image = Image.new("RGB", size, (90, 140, 90))
    for name, box in objects:
        image.paste(_COLORS[name], box)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **save_options)
    return path


def format_yolo(objects, size=(100, 50), classes=CLASSES):
    width, height = size
    return "".join(
        f"{classes.index(name)} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} "
        f"{(x2 - x1) / width} {(y2 - y1) / height}\n"
        for name, (x1, y1, x2, y2) in objects
    )


def format_voc(objects, size=(100, 50), extra_elements=""):
    elements = (
        f"<object><name>{name}</name>{extra_elements}<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for name, (x1, y1, x2, y2) in objects
    )
    return (
        f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{''.join(elements)}</annotation>"
    )


def format_coco(objects_by_file_name, size=(100, 50), **annotation_keys):
    """The category ids are neither consecutive nor in the order of `CLASSES`, and one category is unused."""
    category_ids = {"shapes": 0, "blue": 3, "red": 7}
    images = [
        {"id": index, "file_name": name, "width": size[0], "height": size[1]}
        for index, name in enumerate(objects_by_file_name)
    ]
    annotations = [
        {"id": 1, "image_id": index, "category_id": category_ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
        | annotation_keys
        for index, objects in enumerate(objects_by_file_name.values())
        for name, (x1, y1, x2, y2) in objects
    ]
    categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def write_yolo_site(root, image_count, seed=0, classes=CLASSES):
    """Write scenes of 128 x 96 pixels with one object in each half, labeled with the indices of `classes`."""
    rng = np.random.default_rng(seed)
    for index in range(image_count):
        objects = []
        for left in (0, 64):
            x, y, width, height = rng.integers([left, 0, 24, 24], [left + 20, 40, 44, 56]).tolist()
            objects.append((CLASSES[rng.integers(2)], (x, y, x + width, y + height)))
        write_scene(root / "images" / f"{index}.png", objects, (128, 96))
        write_file(root / "labels" / f"{index}.txt", format_yolo(objects, (128, 96), classes))
    return root


def load_boxes(source, **table):
    """Return each split's list of images, each a list of (class name, box in pixels of an image 100 pixels wide)."""
    splits = load_data(DataConfig(**DATA_TABLE | table), source)
    return {
        name: [
            [(CLASSES[int(row[5])], tuple(round(100 * value) for value in row[:4].tolist())) for row in rows if row[4]]
            for rows in dataset.get_batch(np.arange(len(dataset)))[1]
        ]
        for name, dataset in (("train", splits.train), ("test", splits.test))
        if dataset
    }


def build_small_detector(data=None):
    stages = [
        nn.Sequential(nn.Conv2d(in_channels, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        for in_channels in (3, 8, 8, 8, 8)
    ]
    return build_detector(nn.Sequential(ImageNormalize(), *stages), data or DataConfig(**DATA_TABLE))
