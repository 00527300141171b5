"""A small image task, and synthetic data for it with a feature shift between clients."""

import zlib
from pathlib import Path

import numpy as np
import tomli_w

from fedbn.task import parse_task


def make_image_task(**overrides):
    tables = {
        "data": {"kind": "image", "shape": [1, 8, 8], "classes": ["top", "middle", "bottom"]},
        "model": {"name": "cnn-small"},
        "rounds": {"count": 3, "min_clients": 2},
    }
    return parse_task(tables).with_overrides(**overrides)


def write_task(directory, task):
    path = Path(directory) / "task.toml"
    path.write_text(tomli_w.dumps(task.model_dump(mode="json", exclude_unset=True, exclude_none=True)))
    return path


def make_stripe_images(client_id, train_count=40, test_count=30):
    """Return noisy images with a bright stripe whose row encodes the class. `client_id` seeds the brightness."""
    rng = np.random.default_rng(zlib.crc32(client_id.encode()))
    labels = np.arange(train_count + test_count) % 3
    images = rng.integers(0, 60, (len(labels), 8, 8)) + rng.integers(0, 80)
    images[np.arange(len(labels)), 1 + 2 * labels + labels // 2] += 100
    images = images.astype(np.uint8)
    return {
        "x_train": images[:train_count],
        "y_train": labels[:train_count],
        "x_test": images[train_count:],
        "y_test": labels[train_count:],
    }


def write_stripe_images(directory, client_id, train_count=40):
    path = Path(directory) / f"{client_id}.npz"
    np.savez(path, **make_stripe_images(client_id, train_count))
    return path
