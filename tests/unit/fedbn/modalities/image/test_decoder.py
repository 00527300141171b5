import numpy as np
import pytest
from PIL import Image

from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from tests.support.data_loading import get_load_error, load_training_arrays, make_decoder, read_all_arrays, write_file

IMAGE_TABLE = {"kind": "image", "shape": [3, 4, 6], "classes": ["cat", "dog", "train"]}
GRAY_PIXELS = np.repeat([[40] * 3 + [200] * 3, [120] * 6], 2, axis=0).astype(np.uint8)
EXPECTED_INPUT = np.stack([GRAY_PIXELS] * 3)


def save_image(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(GRAY_PIXELS)).save(path, **options)
    return path


def make_rotated_image():
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: rotate 90 degrees clockwise for display
    return Image.fromarray(np.rot90(GRAY_PIXELS)), {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("gray.png", Image.fromarray(GRAY_PIXELS), {}),
        ("color.BMP", Image.fromarray(GRAY_PIXELS).convert("RGB"), {}),
        ("alpha.png", Image.fromarray(GRAY_PIXELS).convert("RGBA"), {}),
        ("gray-alpha.png", Image.fromarray(GRAY_PIXELS).convert("LA"), {}),
        ("palette.gif", Image.fromarray(GRAY_PIXELS).convert("P"), {}),
        ("print.tif", Image.fromarray(GRAY_PIXELS).convert("CMYK"), {}),
        ("16-bit.png", Image.fromarray(GRAY_PIXELS.astype(np.uint16) * 257), {}),
        ("16-bit.tiff", Image.fromarray((GRAY_PIXELS.astype(np.uint16) * 257).astype(">u2")), {}),
        ("16-bit.pgm", Image.fromarray(GRAY_PIXELS.astype(np.uint16) * 257), {}),
        ("lossless.webp", Image.fromarray(GRAY_PIXELS), {"lossless": True}),
        ("misnamed.jpg", Image.fromarray(GRAY_PIXELS), {"format": "PNG"}),
        ("rotated.png", *make_rotated_image()),
        ("rotated.tif", *make_rotated_image()),
        ("rotated.JPEG", make_rotated_image()[0], make_rotated_image()[1] | {"quality": 100}),
    ],
)
def test_image_formats_decode_equally_in_training_and_prediction(tmp_path, name, image, options):
    file = save_image(tmp_path / "dog" / name, image, **options)
    (training_input,), labels = load_training_arrays(IMAGE_TABLE, tmp_path)
    assert labels.tolist() == [1]
    np.testing.assert_allclose(training_input.astype(int), EXPECTED_INPUT, atol=2 if name.endswith("JPEG") else 0)
    decoder = make_decoder(IMAGE_TABLE)
    with Image.open(file) as opened_image:
        prediction_inputs = [
            next(decoder.read_path(file))[1],
            next(decoder.read_lines([f"{file}\n"]))[1],
            decoder.convert_sample(opened_image),
        ]
    for prediction_input in prediction_inputs:
        assert prediction_input.dtype == np.float32
        np.testing.assert_array_equal(prediction_input, training_input)


def test_transparent_pixels_become_white():
    assert (make_decoder(IMAGE_TABLE).convert_sample(Image.new("RGBA", (9, 9), (7, 80, 9, 0))) == 255).all()


def test_jpeg_draft_decoding_is_close_to_full_decoding(tmp_path):
    file = save_image(tmp_path / "big.jpg", Image.fromarray(GRAY_PIXELS).resize((1200, 800)))
    with Image.open(file) as image:
        expected = np.asarray(image.resize((6, 4), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(next(make_decoder(IMAGE_TABLE).read_path(file))[1][0], expected, atol=2)


@pytest.mark.parametrize("orientation", [1, 6])
def test_jpeg_draft_decoding_keeps_detail_along_longer_axis_of_input(tmp_path, orientation):
    stripes = np.broadcast_to(np.arange(640) // 4 % 2 * 255, (640, 640)).astype(np.uint8)  # lost at 1/8 scale
    image = Image.fromarray(stripes)
    expected = np.asarray(image.resize((160, 8), Image.Resampling.BILINEAR), float)
    image.getexif()[0x0112] = orientation
    file = save_image(tmp_path / "a.jpg", image.rotate(90 * (orientation == 6)), exif=image.getexif(), quality=100)
    actual = next(make_decoder(IMAGE_TABLE | {"shape": [1, 8, 160]}).read_path(file))[1][0]
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.99


def test_decoder_reports_unsupported_and_corrupt_files(tmp_path, caplog):
    valid = save_image(tmp_path / "Cat" / "2024" / "valid.png")
    write_file(tmp_path / "Cat" / "truncated.png", valid.read_bytes()[:45])
    write_file(tmp_path / "dog" / "empty.jpg", "")
    for name in ("Cat/notes.txt", "Cat/._good.png", ".thumbnails/a.png", "__MACOSX/Cat/valid.png"):
        write_file(tmp_path / name, "x")
    (tmp_path / "Cat" / "loop").symlink_to(tmp_path)

    assert load_training_arrays(IMAGE_TABLE, tmp_path)[1].tolist() == [0]
    assert "corrupt files were skipped (2)" in caplog.text
    assert "truncated.png" in caplog.text and "empty.jpg" in caplog.text
    assert f"files of another type were skipped (1): {tmp_path}/Cat/notes.txt" in caplog.text

    samples = make_decoder(IMAGE_TABLE).read_path(tmp_path)
    assert next(samples)[0] == str(valid)
    with pytest.raises(FedbnError, match=r"2 inputs could not be read.*truncated.png.*empty.jpg"):
        next(samples)


def test_decoder_rejects_image_above_pixel_limit_before_decoding(tmp_path):
    assert "exceeds the limit of 64,000,000 pixels" in get_load_error(
        IMAGE_TABLE, write_file(tmp_path / "a.pbm", b"P4 9000 9000\n\0")
    )


def test_train_and_test_directories_define_splits(tmp_path):
    for path in ("Train/dog/1.png", "Train/train/2.png", "test/cat/3.png"):
        save_image(tmp_path / path)
    splits = load_data(DataConfig(**IMAGE_TABLE), tmp_path)
    assert read_all_arrays(splits.train)[1].tolist() == [1, 2] and read_all_arrays(splits.test)[1].tolist() == [0]


def test_directory_named_train_is_class_when_task_has_that_class(tmp_path):
    save_image(tmp_path / "train" / "1.png")
    assert load_training_arrays(IMAGE_TABLE, tmp_path)[1].tolist() == [2]


def test_flat_directory_is_unlabeled_and_read_in_name_order(tmp_path):
    for name in ("b.png", "a.png"):
        save_image(tmp_path / name)
    assert load_training_arrays(IMAGE_TABLE, tmp_path)[1] is None
    assert [name for name, _ in make_decoder(IMAGE_TABLE).read_path(tmp_path)] == [
        f"{tmp_path}/a.png",
        f"{tmp_path}/b.png",
    ]


def test_load_data_rejects_invalid_directory(tmp_path):
    assert "does not exist" in get_load_error(IMAGE_TABLE, tmp_path / "missing")
    assert "contains no file that this task can read" in get_load_error(IMAGE_TABLE, tmp_path)
    save_image(tmp_path / "dogs" / "1.png")
    assert "'dogs' is not one of the task's classes, did you mean 'dog'?" in get_load_error(IMAGE_TABLE, tmp_path)


@pytest.mark.parametrize(
    "x",
    [
        GRAY_PIXELS[None],
        GRAY_PIXELS[None, :, :, None],
        EXPECTED_INPUT.transpose(1, 2, 0)[None],
        EXPECTED_INPUT[None],
        np.asfortranarray(EXPECTED_INPUT.transpose(1, 2, 0)[None]),
        GRAY_PIXELS[None].astype(np.uint16) * 257,
    ],
)
def test_npz_image_layouts_decode_equally(tmp_path, x):
    np.savez_compressed(tmp_path / "a.npz", x_train=x, y_train=["Dog"], x_test=x[[0, 0]], y_test=[b"cat", b"train"])
    splits = load_data(DataConfig(**IMAGE_TABLE), tmp_path / "a.npz")
    inputs, labels = read_all_arrays(splits.train)
    np.testing.assert_array_equal(inputs, [EXPECTED_INPUT])
    assert labels.tolist() == [1] and read_all_arrays(splits.test)[1].tolist() == [0, 2]
    assert len(list(make_decoder(IMAGE_TABLE).read_path(tmp_path / "a.npz"))) == 2


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"images": GRAY_PIXELS[None]}, "contains ['images'], not x_train"),
        ({"x_train": GRAY_PIXELS[None] / 50 - 2}, "from -1.2 to 2 are neither 0-255 nor 0-1"),
        ({"x_train": GRAY_PIXELS[None], "y_train": [0, 1]}, "x_train has 1 rows but y_train has 2"),
        ({"x_train": GRAY_PIXELS[None], "y_train": [3]}, "x_train[0]: the label '3' is not one of"),
        ({"x_train": GRAY_PIXELS[None], "y_train": [0.5]}, "the label '0.5' is not one of"),
        ({"x_train": GRAY_PIXELS[None], "y_train": [[0, 1, 0]]}, "not one-hot rows"),
        ({"x_train": GRAY_PIXELS[None], "y_train": np.array([{}])}, "Python objects are never loaded"),
        ({"x_train": GRAY_PIXELS}, "has shape [6]"),
        ({"x_train": GRAY_PIXELS[None][:0]}, "contains no training samples"),
    ],
)
def test_load_data_rejects_invalid_npz(tmp_path, arrays, expected):
    np.savez(tmp_path / "a.npz", **arrays)
    assert expected in get_load_error(IMAGE_TABLE, tmp_path / "a.npz")


def test_npz_is_rejected_or_unchanged_when_any_byte_is_corrupt(tmp_path):
    file = tmp_path / "a.npz"
    np.savez(file, x_train=GRAY_PIXELS[None], y_train=[1])
    content, rejected_count = file.read_bytes(), 0
    for offset in range(len(content)):
        write_file(file, content[:offset] + bytes([content[offset] ^ 0x55]) + content[offset + 1 :])
        try:
            inputs, labels = load_training_arrays(IMAGE_TABLE, file)
        except FedbnError:
            rejected_count += 1
        else:
            assert (inputs == EXPECTED_INPUT).all() and (labels is None or labels.tolist() == [1])
    assert rejected_count > len(content) / 2
