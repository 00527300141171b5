"""Random datasets of any size, for benchmarks that measure time and memory."""

from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ["a", "b", "c", "d"]
FEATURES = [f"x{index}" for index in range(20)]


def write_images(directory: Path, sample_count: int, size: tuple[int, int], suffix: str) -> Path:
    """Write smooth color fields with Gaussian noise, which compress about as well as photographs."""
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 4, (size[1], size[0], 3)).astype(np.float32)
    for index in range(sample_count):
        smooth_image = Image.fromarray(rng.integers(20, 236, (9, 12, 3), dtype=np.uint8)).resize(size)
        path = directory / CLASSES[index % len(CLASSES)] / f"{index}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((np.asarray(smooth_image) + noise).clip(0, 255).astype(np.uint8)).save(path)
    return directory


def write_windows(path: Path, sample_count: int) -> Path:
    rng = np.random.default_rng(0)
    np.savez(path, x_train=rng.random((sample_count, 1, 1024), np.float32), y_train=rng.integers(0, 4, sample_count))
    return path


def write_table(path: Path, sample_count: int) -> Path:
    rng = np.random.default_rng(0)
    rows = np.c_[rng.normal(size=(sample_count, len(FEATURES))), rng.integers(0, 4, sample_count)]
    np.savetxt(path, rows, "%.5g", ",", header=",".join([*FEATURES, "label"]), comments="")
    return path
