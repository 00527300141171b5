"""A persistent cache of decoded data. An entry is valid only for the same files, [data] table and decoder version."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import PIL
import xxhash
from filelock import FileLock

from edge_client.data.preprocess import OUTPUT_FILES, DecodeSummary
from fedbn.config.data import DataConfig
from fedbn.storage.atomic import make_directory

# Increment this whenever decoding or the train/test split changes.
_FORMAT_VERSION = 3
_MANIFEST_FILE = "manifest.json"


class _CacheManifest(msgspec.Struct, frozen=True):
    version: int
    fingerprint: str
    checksum: str
    summary: DecodeSummary


@contextmanager
def lock_cache_entry(cache_dir: Path, source: Path) -> Iterator[Path]:
    """Lock the cache, and yield the directory of the entry for `source`. On success, delete all other entries.

    A process that trains on a deleted entry is unaffected, because it holds the files open.
    """
    entry_directory = cache_dir / f"data-{xxhash.xxh3_64_hexdigest(os.fsencode(source.resolve()))}"
    make_directory(cache_dir)
    with FileLock(cache_dir / "data.lock"):
        make_directory(entry_directory)
        yield entry_directory
        for other_directory in set(cache_dir.glob("data-*")) - {entry_directory}:
            shutil.rmtree(other_directory)


def refresh_cache(
    entry_directory: Path, config: DataConfig, files: list[Path], decode_files: Callable[[], DecodeSummary]
) -> DecodeSummary:
    """Return the entry's summary, after calling `decode_files` if the entry is missing, stale or corrupt.

    The caller must be inside `lock_cache_entry`.
    """
    fingerprint = _compute_fingerprint(config, files)
    with suppress(OSError, ValueError):  # missing or corrupt, for example after a power failure
        manifest = msgspec.json.decode((entry_directory / _MANIFEST_FILE).read_bytes(), type=_CacheManifest)
        if manifest.fingerprint == fingerprint and manifest.checksum == _compute_checksum(entry_directory):
            return manifest.summary
    # Unlink instead of overwriting, so that a process that has the old files open can keep reading them.
    _clear_entry(entry_directory)
    try:
        summary = decode_files()
    except BaseException:
        _clear_entry(entry_directory)
        raise
    manifest = _CacheManifest(_FORMAT_VERSION, fingerprint, _compute_checksum(entry_directory), summary)
    (entry_directory / _MANIFEST_FILE).write_bytes(msgspec.json.encode(manifest))
    return summary


def _clear_entry(entry_directory: Path) -> None:
    for name in (_MANIFEST_FILE, *OUTPUT_FILES):
        (entry_directory / name).unlink(missing_ok=True)


def _compute_fingerprint(config: DataConfig, files: list[Path]) -> str:
    digest = xxhash.xxh3_128(f"{_FORMAT_VERSION} {PIL.__version__} {config.model_dump_json()}".encode())
    for file in files:
        stat = file.stat()
        # `st_ctime_ns` detects an edit that preserves the size and the modification time, as `cp -p` can.
        digest.update(os.fsencode(f"{file}\0{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}\0"))
    return digest.hexdigest()


def _compute_checksum(entry_directory: Path) -> str:
    digest = xxhash.xxh3_128()
    for name in OUTPUT_FILES:
        with (entry_directory / name).open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
