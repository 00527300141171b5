import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from fedbn.readers import image_file
from tests.support.data_loading import get_load_error, load_training_arrays, make_decoder, write_file

TABLE = {"kind": "image", "shape": [3, 5, 7], "classes": ["cat", "dog"]}
HEIC_HEADER = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"
MEMORY_SCRIPT = """
import sys
from fedbn.config.data import DataConfig
get_peak_mib = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
decoder, before = DataConfig(kind="image", shape=[3, 8, 8], classes=["a", "b"]).create_decoder(), get_peak_mib()
print(int(next(decoder.read_path(sys.argv[1]))[1].min()), get_peak_mib() - before)
"""


@pytest.mark.parametrize(("name", "mode"), [("a.avif", "RGB"), ("a.AVIF", "RGBA"), ("a.jpg", "RGB")])
def test_avif_is_decoded(tmp_path, name, mode):
    (tmp_path / "dog").mkdir()
    Image.new(mode, (16, 16), (200, 90, 30)).save(tmp_path / "dog" / name, "AVIF", quality=100)
    inputs, labels = load_training_arrays(TABLE, tmp_path)
    assert labels.tolist() == [1] and inputs[0, :, 0, 0].tolist() == pytest.approx([200, 90, 30], abs=3)


@pytest.mark.parametrize("name", ["a.heic", "a.HEIF", "a.jpg"])
def test_heic_is_rejected_by_name(tmp_path, name):
    file = write_file(tmp_path / "dog" / name, HEIC_HEADER)
    write_file(tmp_path / "cat" / "a.pgm", b"P5 1 1 255\n\0")
    assert f"{file}: HEIC images are not supported" in get_load_error(TABLE, tmp_path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_decoding_in_strips_equals_decoding_whole_image(tmp_path, monkeypatch, orientation):
    monkeypatch.setattr(image_file, "STRIP_PIXELS", 100)
    exif, file = Image.Exif(), tmp_path / "a.png"
    exif[0x0112] = orientation
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (23, 31, 4), np.uint8)).save(file, exif=exif)
    with Image.open(file) as image:
        upright = ImageOps.exif_transpose(image)
    composite = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    expected = np.asarray(composite.resize((7, 5), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    np.testing.assert_array_equal(next(make_decoder(TABLE).read_path(file))[1], expected)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA"])
def test_streamed_png_equals_pillow_decoding_and_rejects_truncation(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(image_file, "STRIP_PIXELS", 2000)
    noise = np.random.default_rng(0).integers(0, 20, (300, 200, len(mode)))
    pixels, file = (noise.cumsum(0) + noise.cumsum(1)).astype(np.uint8), tmp_path / "a.png"
    Image.fromarray(pixels).save(file)
    with image_file.open_image(file) as image:
        np.testing.assert_array_equal(np.concatenate(list(image_file.iter_strips(image))), pixels)
        assert image.tile, "the image was loaded"
    assert "truncated" in get_load_error(TABLE, write_file(file, file.read_bytes()[:-5000]))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_transparent_png_is_never_decoded_whole(tmp_path):
    Image.new("RGBA", (5000, 5000)).save(tmp_path / "a.png", compress_level=1)
    minimum, growth_mib = subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT, tmp_path / "a.png"]).split()
    assert int(minimum) == 255 and int(growth_mib) < (5000 * 5000 * 4 >> 20) / 3


def test_image_with_oversized_side_is_rejected_before_decoding(tmp_path):
    assert "65,535 on one side" in get_load_error(TABLE, write_file(tmp_path / "a.pbm", b"P4 1 60000000\n\0"))


def test_large_progressive_jpeg_is_rejected_before_decoding(tmp_path):
    file = tmp_path / "a.jpg"
    Image.new("L", (16, 16)).save(file, progressive=True)
    write_file(file, file.read_bytes().replace(b"\x08\x00\x10\x00\x10", b"\x08\x1f\x00\x1f\x00"))
    assert "7936 x 7936 exceeds the limit of 32,000,000 pixels" in get_load_error(TABLE, file)


@pytest.mark.parametrize("strip_pixels", [100, 1 << 19])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_padded_video_frame_is_decoded_like_rgb_image(monkeypatch, strip_pixels, channel_count):
    monkeypatch.setattr(image_file, "STRIP_PIXELS", strip_pixels)
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 4), np.uint8)
    image = Image.fromarray(pixels[:, :, :3]).convert("L" if channel_count == 1 else "RGB")
    expected = np.atleast_3d(image.resize((7, 5), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    frame = Image.frombytes("RGBX", (40, 30), pixels.tobytes())
    assert np.array_equal(make_decoder(TABLE | {"shape": [channel_count, 5, 7]}).convert_sample(frame), expected)


def read_avif(tmp_path, image, **options):
    image.save(tmp_path / "a.avif", quality=100, subsampling="4:4:4", **options)
    return next(make_decoder(TABLE | {"shape": [3, 2, 2]}).read_path(tmp_path))[1]


@pytest.mark.parametrize("orientation", [3, 5, 6, 8])
def test_avif_is_rotated_once(tmp_path, orientation):
    image = Image.fromarray(np.array([[0, 80], [160, 240]], np.uint8)).convert("RGB")
    image.getexif()[0x0112] = orientation  # AVIF stores it as a transformation, outside the EXIF data
    expected = np.asarray(ImageOps.exif_transpose(image)).transpose(2, 0, 1)
    np.testing.assert_allclose(read_avif(tmp_path, image, exif=image.getexif().tobytes()), expected, atol=3)


@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (Image.new("L", (9, 9), 70), {}, [70, 70, 70]),
        (Image.new("RGBA", (9, 9), (0, 100, 200, 128)), {}, [127, 177, 227]),
        (Image.new("RGB", (9, 9), (30, 200, 90)), {"range": "limited"}, [30, 200, 90]),
        (Image.new("RGB", (9, 9), "red"), {"save_all": True, "append_images": [Image.new("RGB", (9, 9))]}, [255, 0, 0]),
    ],
    ids=["gray", "translucent", "limited_range", "animated"],
)
def test_avif_variant_is_decoded(tmp_path, image, options, expected):
    assert read_avif(tmp_path, image, **options)[:, 0, 0].tolist() == pytest.approx(expected, abs=3)


@pytest.mark.parametrize(
    "brands",
    [b"heix\0\0\0\0mif1heix", b"mif1\0\0\0\0mif1heic", b"msf1\0\0\0\0msf1hevc", b"hevc\0\0\0\0msf1iso8"],
    ids=["10_bit", "generic_brand", "generic_sequence", "sequence"],
)
def test_heic_variant_is_rejected_by_name_and_other_files_are_predicted(tmp_path, brands):
    file, errors = write_file(tmp_path / "a.avif", b"\0\0\0\x18ftyp" + brands), []
    Image.new("RGB", (9, 9)).save(tmp_path / "b.avif")
    assert [name for name, _ in make_decoder(TABLE).read_path(tmp_path, errors.append)] == [str(tmp_path / "b.avif")]
    assert list(map(str, errors)) == [f"{file}: HEIC images are not supported: convert it to JPEG or PNG"]


def test_avif_with_generic_brand_is_not_taken_for_heic(tmp_path):
    Image.new("RGB", (9, 9), "white").save(file := tmp_path / "a.heif", "AVIF")
    file.write_bytes(file.read_bytes().replace(b"ftypavif", b"ftypmif1", 1))
    assert next(make_decoder(TABLE).read_path(file))[1].min() > 250
