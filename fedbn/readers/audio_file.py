"""Reads WAV files, FLAC files and streams of samples as blocks of mono float32 samples, with a full scale of 1."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from fedbn.errors import FedbnError
from fedbn.readers.files import UnreadableFileError
from fedbn.readers.limits import MAX_AUDIO_HOURS, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from fedbn.readers.raw_audio import SAMPLE_FORMATS, RawFormat

if TYPE_CHECKING:
    from soundfile import SoundFile

AUDIO_SUFFIXES = (".wav", ".wave", ".flac")
_WAV_BYTE_ORDERS: dict[bytes, Literal["little", "big"]] = {b"RIFF": "little", b"RF64": "little", b"RIFX": "big"}
_SIGNATURE_BYTES = 12
_MAX_HEADER_BYTES = 16 << 20
# A program that cannot seek back to the header writes a data size near the maximum of int32 or of uint32.
_PLACEHOLDER_SIZES = (range(0x7FFE_0000, 0x8000_0001), range(0xFFFF_0000, 0x1_0000_0000))
_UNKNOWN_FRAME_COUNT = 2**63 - 1
_BLOCK_VALUE_COUNT = 1 << 16
_MAX_MAGNITUDE = 1e12  # the power spectrum of larger samples can overflow float32


class Recording(NamedTuple):
    """An open file or stream. `blocks` decodes it lazily, and `duration_s` is None for a stream."""

    sample_rate: float
    duration_s: float | None
    blocks: Iterator[np.ndarray]


@contextmanager
def open_recording(path: Path) -> Iterator[Recording]:
    """Open the audio file at `path`.

    Raises:
        UnreadableFileError: The file is truncated, corrupt or empty, or exceeds a limit. The message names `path`.
    """
    import soundfile

    try:
        with path.open("rb") as file:
            _check_wav_size(file)
        with soundfile.SoundFile(os.fsencode(path)) as sound_file:
            validate_sample_rate(sound_file.samplerate)
            _check_frame_count(sound_file)
            yield Recording(sound_file.samplerate, sound_file.frames / sound_file.samplerate, _read_blocks(sound_file))
    except soundfile.LibsndfileError as error:
        reason = error.error_string.removeprefix("Error : ").rstrip(".")
        raise UnreadableFileError(f"{path}: it is truncated, corrupt, or neither WAV nor FLAC ({reason})") from error
    except FedbnError as error:
        raise UnreadableFileError(f"{path}: {error}") from error


def open_stream(stream: io.BufferedIOBase, raw_format: RawFormat | None) -> Recording:
    """Open `stream`, which has either a WAV header or samples in `raw_format`. Blocks are yielded as bytes arrive."""
    pending_bytes, data_size = stream.read(_SIGNATURE_BYTES), None
    if _is_wav(pending_bytes):
        header, data_size = _read_wav_header(stream, pending_bytes)
        pending_bytes, raw_format = b"", _parse_wav_format(header)
    elif pending_bytes.startswith((b"fLaC", b"OggS")):
        raise FedbnError("it is compressed: pass the path of a FLAC file, or pipe WAV or raw samples")
    if raw_format is None:
        raise FedbnError("it has no WAV header: for raw samples, pass --sample-rate")
    validate_sample_rate(raw_format.sample_rate)
    return Recording(raw_format.sample_rate, None, _read_stream_blocks(stream, raw_format, pending_bytes, data_size))


def validate_sample_rate(sample_rate: float) -> None:
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise FedbnError(f"its sample rate is {sample_rate:,} Hz, expected {MIN_SAMPLE_RATE:,} to {MAX_SAMPLE_RATE:,}")


def mix_to_mono(frames: np.ndarray) -> np.ndarray:
    """Return the mean over the channels of `frames`, [frames, channels], after checking the range of its values."""
    if not (np.abs(frames) <= _MAX_MAGNITUDE).all():
        raise FedbnError(f"it contains NaN or a sample beyond {_MAX_MAGNITUDE:g}, where full scale is 1")
    return frames.mean(1, dtype=np.float32)


def _check_wav_size(file: io.BufferedIOBase) -> None:
    """Raise `FedbnError` if `file` is a truncated WAV file, which libsndfile reads without an error."""
    if _is_wav(signature := file.read(_SIGNATURE_BYTES)):
        header, data_size = _read_wav_header(file, signature)
        _check_data_size(file.seek(0, os.SEEK_END) - len(header), data_size)


def _check_data_size(actual_size: int, declared_size: int | None) -> None:
    if declared_size is not None and actual_size < declared_size:
        raise FedbnError(f"it is truncated, with {actual_size:,} of its {declared_size:,} bytes of samples")


def _check_frame_count(sound_file: SoundFile) -> None:
    if sound_file.frames == 0:
        raise FedbnError("it contains no samples")
    if sound_file.frames == _UNKNOWN_FRAME_COUNT:
        raise FedbnError("its header has no length, because it was piped or never closed: encode it again, to a file")
    if sound_file.frames > MAX_AUDIO_HOURS * 3600 * sound_file.samplerate:
        raise FedbnError(f"it exceeds the limit of {MAX_AUDIO_HOURS} hours: split it")
    if sound_file.format == "FLAC":
        # This seek fails in a truncated file, before any of its windows is used.
        sound_file.seek(-1, os.SEEK_END)
        sound_file.seek(0)


def _read_blocks(sound_file: SoundFile) -> Iterator[np.ndarray]:
    frame_count = min(sound_file.samplerate, _BLOCK_VALUE_COUNT // sound_file.channels)
    while len(frames := sound_file.read(frame_count, "float32", always_2d=True)):
        yield mix_to_mono(frames)


def _is_wav(signature: bytes) -> bool:
    return signature[:4] in _WAV_BYTE_ORDERS and signature[8:] == b"WAVE"


def _read_wav_header(stream: io.BufferedIOBase, signature: bytes) -> tuple[bytes, int | None]:
    """Read from the end of `signature` to the first sample. Return the header, and the data size if it states one."""
    header, byte_order, rf64_data_size = bytearray(signature), _WAV_BYTE_ORDERS[signature[:4]], None
    while len(chunk_header := stream.read(8)) == 8:
        header += chunk_header
        chunk_id, size = chunk_header[:4], int.from_bytes(chunk_header[4:], byte_order)
        if chunk_id == b"data":
            is_placeholder = size == 0 or any(size in sizes for sizes in _PLACEHOLDER_SIZES)
            return bytes(header), rf64_data_size or (None if is_placeholder else size)
        if len(header) + size > _MAX_HEADER_BYTES:
            raise FedbnError(f"its WAV header is corrupt, or exceeds the limit of {_MAX_HEADER_BYTES >> 20} MiB")
        header += (content := stream.read(size + size % 2))
        if chunk_id == b"ds64":
            rf64_data_size = int.from_bytes(content[8:16], byte_order)
    raise FedbnError("it is truncated or corrupt, with no data chunk after its WAV header")


def _parse_wav_format(header: bytes) -> RawFormat:
    import soundfile

    try:
        info = soundfile.info(io.BytesIO(header))
    except soundfile.LibsndfileError as error:
        raise FedbnError(f"its WAV header is corrupt ({error.error_string.rstrip('.')})") from error
    for name, (subtype, _) in SAMPLE_FORMATS.items():
        if subtype == info.subtype and info.endian != "BIG":
            return RawFormat(info.samplerate, info.channels, name)
    raise FedbnError(f"its samples are not in a format for streams ({', '.join(SAMPLE_FORMATS)}): pass a path instead")


def _read_stream_blocks(
    stream: io.BufferedIOBase, raw_format: RawFormat, pending_bytes: bytes, data_size: int | None
) -> Iterator[np.ndarray]:
    """Yield the samples in `pending_bytes` and then in `stream`, until it ends or `data_size` bytes have been read."""
    import soundfile

    sample_rate, channel_count, sample_format = raw_format
    subtype, sample_size = SAMPLE_FORMATS[sample_format]
    frame_size, read_size = channel_count * sample_size, 0
    while True:
        block_size = min(sample_rate * frame_size, _BLOCK_VALUE_COUNT)
        new_bytes = stream.read1(block_size if data_size is None else min(block_size, data_size - read_size))
        read_size += len(new_bytes)
        pending_bytes += new_bytes
        if complete_size := len(pending_bytes) // frame_size * frame_size:
            frames, _ = soundfile.read(
                io.BytesIO(pending_bytes[:complete_size]),
                dtype="float32",
                always_2d=True,
                samplerate=sample_rate,
                channels=channel_count,
                format="RAW",
                subtype=subtype,
                endian="LITTLE",
            )
            yield mix_to_mono(frames)
            pending_bytes = pending_bytes[complete_size:]
        if not new_bytes:
            break
    _check_data_size(read_size, data_size)
    if pending_bytes:
        raise FedbnError(f"it ends within a frame of {frame_size} bytes: check --channels and --sample-format")
