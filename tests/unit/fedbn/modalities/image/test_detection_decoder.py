import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from tests.support.data_loading import write_file
from tests.support.detection import DATA_TABLE, format_voc, format_yolo, write_scene

CONFIG = DataConfig(**DATA_TABLE)
OBJECTS = [("red", (10, 5, 40, 25))]


def find_red_box(pixels):
    """Return the bounding box of the red values in `pixels`, which is [channels, height, width]."""
    rows, columns = np.nonzero(pixels[0] > 170)
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_target_covers_object_for_every_exif_orientation(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for name in "abc":
        write_scene(tmp_path / f"{name}.{suffix}", OBJECTS, exif=exif)
    with Image.open(write_scene(tmp_path / ".reference.png", OBJECTS, exif=exif)) as stored_image:
        displayed = ImageOps.exif_transpose(stored_image)
    displayed_objects = [("red", find_red_box(np.asarray(displayed).transpose(2, 0, 1)))]
    write_file(tmp_path / "a.txt", format_yolo(displayed_objects, displayed.size))
    write_file(tmp_path / "b.xml", format_voc(displayed_objects, displayed.size))
    # A tool that ignores the orientation is recognizable only if that exchanges the axes.
    write_file(tmp_path / "c.xml", format_voc(OBJECTS if orientation > 4 else displayed_objects))

    for pixels, boxes in zip(*load_data(CONFIG, tmp_path).train.get_batch(np.arange(3)), strict=True):
        assert 64 * boxes[0, :4] == pytest.approx(find_red_box(pixels), abs=1)
        padding = pixels[:, :, 32:] if orientation > 4 else pixels[:, 32:]
        assert (padding == 114).all()


def test_file_pillow_image_and_bgr_array_decode_alike(tmp_path):
    decoder, path = CONFIG.create_decoder(), write_scene(tmp_path / "a.png", OBJECTS)
    [(_, expected)] = decoder.read_path(path)
    with Image.open(path) as image:
        inputs = decoder.convert_sample(image), decoder.convert_sample(np.array(image)[..., ::-1], channel_order="bgr")
    for actual in inputs:
        np.testing.assert_array_equal(actual, expected)
        assert actual.source.size == expected.source.size == (100, 50)


def test_loading_fails_when_targets_are_arrays():
    with pytest.raises(FedbnError, match="reads its boxes from YOLO, COCO or VOC files"):
        load_data(CONFIG, [(np.zeros((8, 8, 3), np.uint8), np.ones((1, 5)))])
