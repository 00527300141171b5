"""Image classification: two cameras classify parts by shape, with different lighting and file formats."""

import random
from pathlib import Path

from commands import enter_work_directory, train_export_predict
from PIL import Image, ImageDraw

SHAPES = ("bar", "disc", "ring")
# Background color, foreground color, image size, file suffix
CAMERAS = {"workshop": ("lightgrey", "navy", (40, 30), "JPG"), "cellar": ("black", "darkorange", (64, 64), "png")}


def write_image(camera: str, shape: str, path: Path) -> None:
    background, foreground, (width, height), suffix = CAMERAS[camera]
    image = Image.new("RGB", (width, height), background)
    x, y, radius = (random.uniform(*bounds) * height for bounds in ((0.4, 0.6), (0.4, 0.6), (0.25, 0.35)))
    if shape == "bar":
        ImageDraw.Draw(image).rectangle((x - radius, y - radius / 3, x + radius, y + radius / 3), foreground)
    else:
        box = (x - radius, y - radius, x + radius, y + radius)
        ImageDraw.Draw(image).ellipse(box, foreground if shape == "disc" else None, foreground, height // 12)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path.with_suffix(f".{suffix}"))


def make_data(directory: Path) -> tuple[list[str], str]:
    random.seed(0)
    for shape in SHAPES:
        write_image("workshop", shape, directory / "new" / shape)
        for camera in CAMERAS:
            for index in range(25):
                write_image(camera, shape, directory / camera / shape / str(index))
    return list(CAMERAS), "new"


if __name__ == "__main__":
    train_export_predict(*make_data(enter_work_directory()))
