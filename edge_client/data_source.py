"""The value of `--data`: loads it, and detects changes to its files."""

from __future__ import annotations

import math
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from edge_client.state.data_content import DataContent
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from fedbn.readers.load_report import LoadReport

if TYPE_CHECKING:
    from edge_client.data.datasets import DatasetSplits

_MIN_POLL_INTERVAL_S = 2.0
_POLL_INTERVAL_PER_SCAN_S = 50  # limits scanning a large directory to 2 % of the time
_MAX_DEBOUNCE_S = 600.0  # files that are written continuously are reloaded after this delay


class DataSource:
    def __init__(self, source: Any, cache_directory: Path, memory_budget_mib: int | None = None) -> None:
        self._memory_budget_mib = memory_budget_mib
        self.splits: DatasetSplits | None = None
        self._source = source
        self.cache_directory = cache_directory
        self._config: DataConfig | None = None
        self._content: DataContent | None = None
        self._loaded_stat_hash = self._polled_stat_hash = ""
        self._next_poll_at = 0.0
        self._debounce_deadline = math.inf

    def load_content(self, config: DataConfig) -> DataContent:
        """Set `splits` and return their content. Reads the data only if `config` or the files have changed."""
        from edge_client.data.load import load_data

        stat_hash = self._hash_file_stats(config)
        if self._content is None or config != self._config or stat_hash != self._loaded_stat_hash:
            self.splits = self._content = None
            self.splits = load_data(config, self._source, self.cache_directory, self._memory_budget_mib)
            self._content = _compute_content(self.splits)
            self._config, self._loaded_stat_hash, self._debounce_deadline = config, stat_hash, math.inf
        return self._content

    def poll_for_change(self) -> bool:
        """Return whether the files differ from the loaded ones, and were not modified since the previous scan."""
        started_at = time.monotonic()
        if self._config is None or started_at < self._next_poll_at:
            return False
        previous_stat_hash, self._polled_stat_hash = self._polled_stat_hash, self._hash_file_stats(self._config)
        now = time.monotonic()
        self._next_poll_at = now + max(_MIN_POLL_INTERVAL_S, _POLL_INTERVAL_PER_SCAN_S * (now - started_at))
        if self._polled_stat_hash in ("", self._loaded_stat_hash):
            return False
        self._debounce_deadline = min(self._debounce_deadline, now + _MAX_DEBOUNCE_S)
        return self._polled_stat_hash == previous_stat_hash or now >= self._debounce_deadline

    def _hash_file_stats(self, config: DataConfig) -> str:
        """Return a hash of the files' names, sizes and times, or "" for a Python object and for missing files."""
        if not isinstance(self._source, str | Path):
            return ""
        digest = xxhash.xxh3_128()
        try:
            for file in config.create_decoder().list_training_files(Path(self._source), LoadReport()):
                stat = file.stat()
                digest.update(os.fsencode(f"{file}\0{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}\0"))
        except (FedbnError, OSError):  # the files may be in the process of being replaced
            return ""
        return digest.hexdigest()


def _compute_content(splits: DatasetSplits) -> DataContent:
    labeled_count = len(splits.train) if splits.train.is_labeled else 0
    return DataContent(splits.fingerprint, splits.sample_digests[:labeled_count], splits.measured_keys)
