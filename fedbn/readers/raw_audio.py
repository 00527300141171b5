"""Describes audio samples that have no header. Imports nothing slow, because `--help` lists the formats."""

from typing import NamedTuple

# FFmpeg's name of each format of raw samples, with libsndfile's name and the size in bytes.
SAMPLE_FORMATS = {
    "u8": ("PCM_U8", 1),
    "s16le": ("PCM_16", 2),
    "s24le": ("PCM_24", 3),
    "s32le": ("PCM_32", 4),
    "f32le": ("FLOAT", 4),
}


class RawFormat(NamedTuple):
    """The layout of interleaved samples that have no header. `sample_format` is a key of `SAMPLE_FORMATS`."""

    sample_rate: int
    channel_count: int = 1
    sample_format: str = "s16le"
