"""Object detection: two cameras find nuts and washers, labeled in the YOLO and the Pascal VOC format."""

import random
from pathlib import Path

from commands import enter_work_directory, train_export_predict
from PIL import Image, ImageDraw

CLASSES = ("nut", "washer")
WIDTH, HEIGHT = 96, 48
BACKGROUNDS = {"belt": "dimgray", "bench": "saddlebrown"}
Part = tuple[str, int, int, int]  # the class, the center and the radius


def write_image(camera: str, names: list[str], path: Path) -> list[Part]:
    image = Image.new("RGB", (WIDTH, HEIGHT), BACKGROUNDS[camera])
    parts = []
    for name, left in zip(names, random.sample([0, WIDTH // 2], 2), strict=False):
        x, y, radius = left + random.randint(16, 32), random.randint(16, 32), random.randint(9, 15)
        if name == "nut":
            ImageDraw.Draw(image).regular_polygon((x, y, radius), 6, fill="gold")
        else:
            ImageDraw.Draw(image).circle((x, y), radius, outline="white", width=4)
        parts.append((name, x, y, radius))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return parts


def format_yolo(parts: list[Part]) -> str:
    return "".join(
        f"{CLASSES.index(name)} {x / WIDTH} {y / HEIGHT} {2 * radius / WIDTH} {2 * radius / HEIGHT}\n"
        for name, x, y, radius in parts
    )


def format_voc(parts: list[Part]) -> str:
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x - radius}</xmin><ymin>{y - radius}</ymin>"
        f"<xmax>{x + radius}</xmax><ymax>{y + radius}</ymax></bndbox></object>"
        for name, x, y, radius in parts
    )
    return f"<annotation>{objects}</annotation>"


def make_data(directory: Path) -> tuple[list[str], str]:
    random.seed(0)
    for name in CLASSES:
        write_image("belt", [name], directory / "new" / f"{name}.png")
    for camera, suffix, format_labels in (("belt", "txt", format_yolo), ("bench", "xml", format_voc)):
        for index in range(24):
            names = random.choices(CLASSES, k=random.choice([0, 1, 2, 2]))
            parts = write_image(camera, names, directory / camera / f"{index}.png")
            (directory / camera / f"{index}.{suffix}").write_text(format_labels(parts))
    (directory / "belt" / "classes.txt").write_text("\n".join(CLASSES))
    return list(BACKGROUNDS), "new"


if __name__ == "__main__":
    train_export_predict(*make_data(enter_work_directory()))
