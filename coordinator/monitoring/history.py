"""A run's committed rounds, in SQLite. The history is for reporting only: training never reads it."""

import logging
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from coordinator.state.records import RoundRecord
from fedbn.errors import FedbnError

logger = logging.getLogger(__name__)

HISTORY_FILE = "history.sqlite"
FORMAT_VERSION = 1
_MAX_PENDING_RECORDS = 100
_SCHEMA = f"""
BEGIN;
CREATE TABLE rounds (
    round INTEGER PRIMARY KEY, duration_s REAL, devices INTEGER, samples INTEGER,
    bytes_up INTEGER, bytes_down INTEGER, scores TEXT
);
CREATE TABLE contributions (
    round INTEGER, client_id TEXT, samples INTEGER, weight REAL,
    bytes_up INTEGER, bytes_down INTEGER, note TEXT, scores TEXT,
    PRIMARY KEY (round, client_id)
) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

HistoryRow = dict[str, Any]  # keyed by column name, with `scores` decoded to a dictionary


class HistoryWriter:
    def __init__(self, run_directory: Path) -> None:
        self._path = run_directory / HISTORY_FILE
        self._database: sqlite3.Connection | None = None
        self._pending_records: list[RoundRecord] = []

    def write_round(self, record: RoundRecord) -> None:
        """Insert `record`, replacing its round and deleting later ones. On failure, the next call retries it."""
        self._pending_records = [*self._pending_records, record][-_MAX_PENDING_RECORDS:]
        try:
            self._flush_records()
        except sqlite3.DatabaseError as error:
            self.close()
            # Corruption raises `DatabaseError` itself; a full disk or a lock raises a subclass.
            if type(error) is not sqlite3.DatabaseError:
                raise
            backup_path = self._path.replace(self._path.with_suffix(".damaged"))
            logger.warning("the history is corrupt (%s): moved it to %s and created a new one", error, backup_path)
            self._flush_records()

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None

    def _flush_records(self) -> None:
        self._database = database = self._database or self._open_database()
        with database:
            for record in self._pending_records:
                _insert_round(database, record)
        self._pending_records.clear()

    def _open_database(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, timeout=0.1)
        try:
            is_new = not _has_schema(database, self._path)
            database.execute("PRAGMA journal_mode = WAL")  # so that a slow reader never blocks a write
            if is_new:
                database.executescript(_SCHEMA)
        except BaseException:
            database.close()
            raise
        return database


def _insert_round(database: sqlite3.Connection, record: RoundRecord) -> None:
    values_by_metric = defaultdict(list)
    for client in record.client_records:
        for name, value in client.metrics.items():
            values_by_metric[name].append(value)
    mean_metrics = {name: sum(value / len(values) for value in values) for name, values in values_by_metric.items()}
    database.execute("DELETE FROM rounds WHERE round >= ?", (record.round_number,))
    database.execute("DELETE FROM contributions WHERE round >= ?", (record.round_number,))
    database.execute(
        "INSERT INTO rounds VALUES (?, ?, ?, ?, ?, ?, ?)",
        (
            record.round_number,
            record.duration_s,
            len(record.client_records),
            sum(client.sample_count for client in record.client_records),
            record.bytes_up,
            record.bytes_down,
            msgspec.json.encode(mean_metrics).decode(),
        ),
    )
    database.executemany(
        "INSERT INTO contributions VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (
            (
                record.round_number,
                client.client_id,
                client.sample_count,
                client.weight,
                client.bytes_up,
                client.bytes_down,
                client.note,
                msgspec.json.encode(client.metrics).decode(),
            )
            for client in record.client_records
        ),
    )


def read_rounds(run_directory: Path, *, max_count: int | None = None) -> Iterator[HistoryRow]:
    """Yield the rounds in ascending order. `scores` holds unweighted means over the clients.

    With `max_count`, yield at most that many evenly spaced rounds, including the last.
    """
    query = """
        WITH last AS (SELECT max(round) AS round FROM rounds)
        SELECT rounds.* FROM rounds, last
        WHERE :max_count IS NULL OR (last.round - rounds.round) % ((last.round + :max_count - 1) / :max_count) = 0
        ORDER BY rounds.round
    """
    return _query_rows(run_directory, query, {"max_count": max_count})


def read_contributions(run_directory: Path) -> Iterator[HistoryRow]:
    """Yield the `contributions` table: one row for each aggregated update."""
    return _query_rows(run_directory, "SELECT * FROM contributions ORDER BY round, client_id", {})


def _query_rows(run_directory: Path, query: str, parameters: dict[str, Any]) -> Iterator[HistoryRow]:
    path = run_directory / HISTORY_FILE
    if path.exists():
        with _open_read_only(path) as database:
            if _has_schema(database, path):
                for row in database.execute(query, parameters):
                    yield {**row, "scores": msgspec.json.decode(row["scores"])}


@contextmanager
def _open_read_only(path: Path) -> Iterator[sqlite3.Connection]:
    # A WAL database opens only where SQLite can create its -shm file, unless it is declared immutable. Without a WAL
    # file, no writer has the database open and it contains every committed row.
    is_immutable = not os.access(path.parent, os.W_OK) and not path.with_name(f"{path.name}-wal").exists()
    try:
        uri = f"{path.absolute().as_uri()}?mode=ro&immutable={is_immutable:d}"
        with closing(sqlite3.connect(uri, uri=True)) as database:
            database.row_factory = sqlite3.Row
            yield database
    except (sqlite3.Error, ValueError, msgspec.DecodeError) as error:
        raise FedbnError(f"cannot read {path} ({error}): restore it from a backup; the model is unaffected") from error


def _has_schema(database: sqlite3.Connection, path: Path) -> bool:
    """Return whether the tables exist. Raise `FedbnError` if the format version is unsupported."""
    version = database.execute("PRAGMA user_version").fetchone()[0]
    if version not in (0, FORMAT_VERSION):
        raise FedbnError(f"{path} has format {version}, expected {FORMAT_VERSION}: upgrade fedbn-edge")
    return bool(version)
