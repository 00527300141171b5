"""An image that cannot be decoded within the profile's memory budget is refused before it is decoded."""

import pytest
from PIL import Image

from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from fedbn.errors import InsufficientMemoryError

CONFIG = DataConfig(kind="image", shape=[3, 8, 8], classes=["cat", "dog"])


def save_large_image(root, name, **options):
    (root / "cat").mkdir()
    Image.new("RGB", (1500, 1500), "red").save(root / "cat" / name, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.tif", {}), ("a.webp", {"method": 0}), ("a.avif", {"speed": 10}), ("a.jpg", {"progressive": True})],
)
def test_image_over_memory_budget_raises_memory_error(tmp_path, name, options):
    save_large_image(tmp_path, name, **options)
    with pytest.raises(InsufficientMemoryError, match=rf"{name}: decoding 1500 x 1500 pixels .* takes \d+ MiB"):
        load_data(CONFIG, tmp_path, memory_budget_mib=1)
    assert len(load_data(CONFIG, tmp_path).train) == 1


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_streamed_or_downscaled_image_loads_within_any_budget(tmp_path, name):
    save_large_image(tmp_path, name)
    assert len(load_data(CONFIG, tmp_path, memory_budget_mib=1).train) == 1
