import io
import struct
import wave

import numpy as np
import pytest

from fedbn.errors import FedbnError
from fedbn.readers.audio_file import open_recording, open_stream
from fedbn.readers.files import UnreadableFileError
from fedbn.readers.raw_audio import RawFormat
from tests.support.audio import make_noise, write_sound

NOISE = make_noise(20_000)
PCM_16 = (NOISE * 2**15).astype("<i2")


class TricklingStream(io.BytesIO):
    """Returns 1,001 bytes at a time, so that reads end within a frame."""

    def read1(self, size):
        return super().read1(min(size, 1001))


def read_file(path):
    with open_recording(path) as recording:
        return np.concatenate(list(recording.blocks))


def read_stream(content, raw_format=None):
    return np.concatenate(list(open_stream(TricklingStream(content), raw_format).blocks))


def get_read_error(path):
    with pytest.raises(UnreadableFileError) as error_info:
        read_file(path)
    assert str(error_info.value).startswith(f"{path}: ")
    return str(error_info.value)


def encode_integers(sample_size):
    """Return `NOISE` as the little-endian PCM of a WAV file, in which only 8-bit samples are unsigned."""
    values = (PCM_16.astype("<i4") << 16).view(np.uint8).reshape(-1, 4)[:, 4 - sample_size :]
    return (values ^ 0x80 if sample_size == 1 else values).tobytes()


@pytest.mark.parametrize("sample_size", [1, 2, 3, 4])
def test_open_recording_scales_each_pcm_depth_to_same_values(sample_size, tmp_path):
    with wave.open(str(path := tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, sample_size, 8000, 0, "NONE", ""))
        file.writeframes(encode_integers(sample_size))
    np.testing.assert_allclose(read_file(path), NOISE, atol=2**-7 if sample_size == 1 else 0)


@pytest.mark.parametrize(
    ("subtype", "options"),
    [
        ("FLOAT", {}),
        ("DOUBLE", {}),
        ("PCM_16", {"endian": "BIG"}),
        ("PCM_24", {"format": "WAVEX"}),
        ("PCM_16", {"format": "RF64"}),
        ("PCM_24", {"format": "FLAC"}),
    ],
)
def test_open_recording_mixes_channels_and_detects_truncation_in_each_container(subtype, options, tmp_path):
    channels = np.stack([3 * NOISE, 0 * NOISE, 0 * NOISE], 1)
    path = write_sound(tmp_path / "a.wav", channels, subtype=subtype, **options)
    np.testing.assert_allclose(read_file(path), NOISE, atol=1e-6)
    content = path.read_bytes()
    for size in (0, 3, 20, 43, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:size])
        with pytest.raises(UnreadableFileError, match=r"a\.wav: it is truncated"), open_recording(path):
            pass


@pytest.mark.parametrize("data_size", [0x7FFF_F000, 0x8000_0000, 0xFFFF_FFFF])
def test_readers_read_to_end_when_header_has_sentinel_size(data_size, tmp_path):
    content = bytearray((path := write_sound(tmp_path / "a.wav", NOISE)).read_bytes())
    content[4:8] = content[40:44] = struct.pack("<I", data_size)
    path.write_bytes(content)
    np.testing.assert_array_equal(read_file(path), NOISE)
    np.testing.assert_array_equal(read_stream(content), NOISE)


def test_readers_skip_metadata_chunks_around_samples(tmp_path):
    content = (path := write_sound(tmp_path / "a.wav", NOISE)).read_bytes()
    chunk = b"JUNK" + struct.pack("<I", 5001) + b"x" * 5001 + b"\0"
    body = content[8:36] + chunk + content[36:] + chunk
    path.write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    np.testing.assert_array_equal(read_file(path), NOISE)
    np.testing.assert_array_equal(read_stream(path.read_bytes()), NOISE)


@pytest.mark.parametrize(
    ("samples", "sample_rate", "expected_message"),
    [
        ([], 8000, "contains no samples"),
        ([0, np.nan], 8000, "contains NaN"),
        ([0, 1e30], 8000, "a sample beyond 1e+12"),
        ([0.0, 1.0], 999, "999 Hz, expected 1,000 to 768,000"),
    ],
)
def test_open_recording_names_file_and_cause_when_invalid(samples, sample_rate, expected_message, tmp_path):
    assert expected_message in get_read_error(write_sound(tmp_path / "a.wav", samples, sample_rate, "FLOAT"))


@pytest.mark.parametrize(("frame_count", "expected_message"), [(25 * 3600 * 8000, "24 hours"), (0, "has no length")])
def test_open_recording_rejects_flac_by_declared_length(frame_count, expected_message, tmp_path):
    content = bytearray((path := write_sound(tmp_path / "a.flac", NOISE)).read_bytes())
    content[22:26] = struct.pack(">I", frame_count)
    path.write_bytes(content)
    assert expected_message in get_read_error(path)


def test_open_recording_names_flac_file_that_is_corrupt_midway(tmp_path):
    content = bytearray((path := write_sound(tmp_path / "a.flac", NOISE)).read_bytes())
    content[10_000:10_100] = bytes(100)
    path.write_bytes(content)
    assert "corrupt" in get_read_error(path)


@pytest.mark.parametrize(
    ("content", "raw_format", "tolerance"),
    [
        (encode_integers(1), RawFormat(8000, 1, "u8"), 2**-7),
        (PCM_16.repeat(2).tobytes(), RawFormat(8000, 2), 0),
        (encode_integers(3), RawFormat(8000, 1, "s24le"), 0),
        (encode_integers(4), RawFormat(8000, 1, "s32le"), 0),
        (NOISE.tobytes(), RawFormat(8000, 1, "f32le"), 0),
    ],
    ids=["u8", "s16le_stereo", "s24le", "s32le", "f32le"],
)
def test_open_stream_decodes_raw_samples_across_partial_reads(content, raw_format, tolerance):
    np.testing.assert_allclose(read_stream(content, raw_format), NOISE, atol=tolerance)


def test_open_stream_prefers_wav_header_to_raw_format(tmp_path):
    content = write_sound(tmp_path / "a.wav", np.c_[NOISE, NOISE], 44_100, "PCM_24").read_bytes()
    assert open_stream(io.BytesIO(content), RawFormat(8000)).sample_rate == 44_100
    np.testing.assert_array_equal(read_stream(content, RawFormat(8000)), NOISE)


def test_open_stream_rejects_input_that_it_would_misread(tmp_path):
    for content, raw_format, expected_message in [
        (PCM_16.tobytes(), None, "pass --sample-rate"),
        (PCM_16.tobytes()[:-1], RawFormat(8000), "ends within a frame of 2 bytes"),
        (PCM_16.tobytes(), RawFormat(16), "16 Hz, expected"),
        (write_sound(tmp_path / "a.flac", NOISE).read_bytes(), RawFormat(8000), "it is compressed"),
        (write_sound(tmp_path / "a.wav", NOISE, subtype="ULAW").read_bytes(), None, "not in a format for streams"),
        (write_sound(tmp_path / "a.wav", NOISE).read_bytes()[:-100], None, "39,900 of its 40,000 bytes"),
    ]:
        with pytest.raises(FedbnError, match=expected_message):
            read_stream(content, raw_format)
