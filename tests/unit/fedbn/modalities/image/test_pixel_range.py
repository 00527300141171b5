"""Images that are not 8-bit keep their levels, with one scale in training and prediction."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from tests.support.data_loading import get_load_error, make_decoder, read_all_arrays, write_file

GRAY = {"kind": "image", "shape": [1, 16, 16], "classes": ["cold", "hot"]}
COLOR = GRAY | {"shape": [3, 16, 16]}
RAMP = np.arange(256).reshape(16, 16)
PHOTO = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
PHOTO_INPUT = PHOTO.transpose(2, 0, 1)
DEEP_RAMPS = {
    "10-bit.png": (RAMP * 4).astype(np.uint16),
    "thermal.png": (29315 + RAMP * 20 // 3).astype(np.uint16),
    "int32.tif": RAMP.astype(np.int32),
    "12-bit.pgm": (RAMP * 16).astype(np.uint16),
    "signed.tif": (RAMP * 10 - 1000).astype(np.int32),
    "celsius.tif": (RAMP / 10 + 18).astype(np.float32),
    "depth.tif": (RAMP * 1000).astype(np.int32),
}


def save_pixels(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def load_inputs(table, source):
    """Return the training inputs, and the decoder that an export of this data would have."""
    splits = load_data(DataConfig(**table), source)
    return read_all_arrays(splits.train)[0], make_decoder(table | splits.measured_keys)


@pytest.mark.parametrize("name", DEEP_RAMPS)
def test_levels_survive_in_training_and_prediction(tmp_path, name):
    file = save_pixels(tmp_path / "hot" / name, DEEP_RAMPS[name])
    (training_input,), decoder = load_inputs(GRAY, tmp_path)
    assert len(np.unique(training_input)) == 256
    np.testing.assert_allclose(training_input[0], RAMP, atol=1)
    with Image.open(file) as image:
        np.testing.assert_array_equal(decoder.convert_sample(image), training_input)
    np.testing.assert_array_equal(decoder.convert_sample(DEEP_RAMPS[name]), training_input)
    np.testing.assert_array_equal(next(decoder.read_path(file))[1], training_input)


@pytest.mark.parametrize("source", ["images", "a.npz", "dataset"])
def test_all_images_share_one_scale(tmp_path, source):
    frames = np.stack([29000 + RAMP, 29000 + 2295 + RAMP]).astype(np.uint16)
    for label, frame in zip(GRAY["classes"], frames, strict=True):
        save_pixels(tmp_path / "images" / label / "a.png", frame)
    np.savez(tmp_path / "a.npz", x=frames, y=[0, 1])
    inputs, decoder = load_inputs(GRAY, [(frames[0], 0), (frames[1], 1)] if source == "dataset" else tmp_path / source)
    np.testing.assert_allclose(inputs[:, 0], (frames - 29000) / 10, atol=1e-3)
    np.testing.assert_array_equal(decoder.convert_sample(frames[0]), inputs[0])


@pytest.mark.parametrize(("pixel", "expected_high"), [(65535, 29255), (0, 29255), (33000, 33000)])
def test_range_excludes_sentinels_and_includes_hot_spots(tmp_path, pixel, expected_high):
    frame = (29000 + RAMP).astype(np.uint16)
    frame[8, 8] = pixel
    save_pixels(tmp_path / "hot" / "a.png", frame)
    assert load_data(DataConfig(**GRAY), tmp_path).measured_keys == {"pixel_range": [29000, expected_high]}


@pytest.mark.parametrize(
    ("color_type", "color_channels"), [(2, [0, 1, 2]), (6, [0, 1, 2]), (4, [0])], ids=["RGB", "RGBA", "gray with alpha"]
)
def test_16_bit_color_keeps_low_byte(tmp_path, color_type, color_channels):
    def encode_chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    pixels = PHOTO[:, :, color_channels].astype(int) * 4095 // 255
    expected = np.broadcast_to(PHOTO_INPUT[color_channels], PHOTO_INPUT.shape)
    if color_type != 2:
        is_opaque = RAMP % 5 > 0
        pixels, expected = np.dstack([pixels, 65535 * is_opaque]), np.where(is_opaque, expected, 255)
    chunks = [
        encode_chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, color_type, 0, 0, 0)),
        encode_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))),
        encode_chunk(b"IEND", b""),
    ]
    file = write_file(tmp_path / "hot" / "a.png", b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    (training_input,), decoder = load_inputs(COLOR, tmp_path)
    np.testing.assert_allclose(training_input, expected, atol=0.1)
    with Image.open(file) as image:
        np.testing.assert_array_equal(decoder.convert_sample(image), training_input)


def test_float_rgba_tensor_agrees_with_transparent_photo():
    pixels = np.dstack([PHOTO, RAMP.astype(np.uint8)])
    (training_input,), decoder = load_inputs(COLOR, [(torch.tensor(pixels).permute(2, 0, 1) / 255, "hot")])
    np.testing.assert_allclose(training_input, decoder.convert_sample(Image.fromarray(pixels)), atol=1)


@pytest.mark.parametrize(
    ("keys", "sample", "expected"),
    [
        ({"pixel_range": [29000, 31000]}, RAMP.astype(np.uint8), "is 8-bit, but the model takes raw values"),
        ({"pixel_range": [29000, 31000]}, DEEP_RAMPS["10-bit.png"], "far outside those of the training images"),
        ({}, DEEP_RAMPS["thermal.png"], "29315 to 31015 are neither 0-255 nor 0-1"),
        ({}, RAMP / 64 - 2, "neither 0-255 nor 0-1"),
    ],
)
def test_prediction_rejects_image_on_another_scale(keys, sample, expected):
    with pytest.raises(FedbnError, match=expected):
        make_decoder(GRAY | keys).convert_sample(sample)


def test_version_1_keeps_high_byte(tmp_path):
    save_pixels(tmp_path / "hot" / "a.png", DEEP_RAMPS["thermal.png"])
    inputs, decoder = load_inputs(GRAY | {"decoder_version": 1}, tmp_path)
    np.testing.assert_array_equal(inputs[0, 0], DEEP_RAMPS["thermal.png"] >> 8)
    np.testing.assert_array_equal(decoder.convert_sample(RAMP[None] / 256), RAMP[None] / 256)


@pytest.mark.parametrize(
    "sample",
    [
        torch.tensor(PHOTO_INPUT) / 255,
        (torch.tensor(PHOTO_INPUT) / 255).requires_grad_(),
        torch.tensor(PHOTO_INPUT).to(torch.bfloat16),
        PHOTO / 255,
        PHOTO.astype(np.float32),
        PHOTO.astype(np.int64),
        PHOTO.astype(np.uint16) * 257,
    ],
)
def test_dataset_of_any_range_agrees_with_photos(sample):
    (training_input,), decoder = load_inputs(COLOR, [(sample, 0)])
    for actual in (training_input, *map(decoder.convert_sample, [Image.fromarray(PHOTO), sample, PHOTO / 255])):
        np.testing.assert_allclose(actual, PHOTO_INPUT, atol=1e-3)


def test_dark_image_in_8_bit_float_dataset_is_not_rescaled():
    inputs, _ = load_inputs(COLOR, [(np.ones((3, 16, 16)), 0), (PHOTO_INPUT.astype(float), 1)])
    assert inputs[0].max() == 1 and inputs[1].max() == 255


def test_standardized_dataset_is_rejected():
    assert "neither 0-255 nor 0-1" in get_load_error(COLOR, [((PHOTO_INPUT / 255 - 0.45) / 0.22, 0)])


@pytest.mark.parametrize(
    "frame",
    [
        PHOTO[:, :, ::-1],
        PHOTO_INPUT[::-1],
        PHOTO[:, :, ::-1] / 255,
        np.dstack([PHOTO[:, :, ::-1], np.full((16, 16), 255, np.uint8)]),
        Image.fromarray(PHOTO),
    ],
)
@pytest.mark.parametrize("table", [COLOR, GRAY])
def test_bgr_frame_decodes_like_rgb_image(frame, table):
    decoder = make_decoder(table)
    actual = decoder.convert_sample(frame, channel_order="bgr")
    np.testing.assert_allclose(actual, decoder.convert_sample(Image.fromarray(PHOTO)), atol=0.51)


def test_unknown_channel_order_is_rejected():
    with pytest.raises(FedbnError, match="must be 'rgb' or 'bgr', not 'yuv'"):
        make_decoder(COLOR).convert_sample(PHOTO, channel_order="yuv")
