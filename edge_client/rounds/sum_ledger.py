"""The members of each sum to which a client has contributed, across all of its runs.

Training is deterministic, so a rerun repeats an update. If it entered a sum with other members, it would cancel in the
difference between the two sums, and expose the update of a device that is in only one of them.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fedbn.errors import PrivacyError
from fedbn.storage.atomic import make_directory

_SCHEMA = "CREATE TABLE IF NOT EXISTS sums (update_key PRIMARY KEY, run_id, members_digest) WITHOUT ROWID"


class SumLedger:
    """A ledger in memory. An `update_key` is equal in two runs if the client's updates are."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[str, bytes]] = {}

    def find_earlier_sum(self, update_key: str, run_id: str) -> bytes:
        """Return the `members_digest` that another run has recorded for `update_key`, or empty bytes."""
        recorded_run_id, members_digest = self._read_entry(update_key) or (run_id, b"")
        return b"" if recorded_run_id == run_id else members_digest

    def record_sum(self, update_key: str, run_id: str, members_digest: bytes) -> None:
        self._entries[update_key] = run_id, members_digest

    def _read_entry(self, update_key: str) -> tuple[str, bytes] | None:
        return self._entries.get(update_key)


class SqliteSumLedger(SumLedger):
    def __init__(self, path: Path) -> None:
        self._path = path

    def record_sum(self, update_key: str, run_id: str, members_digest: bytes) -> None:
        with self._open_database() as connection:
            connection.execute("REPLACE INTO sums VALUES (?, ?, ?)", (update_key, run_id, members_digest))

    def _read_entry(self, update_key: str) -> tuple[str, bytes] | None:
        with self._open_database() as connection:
            query = "SELECT run_id, members_digest FROM sums WHERE update_key = ?"
            return connection.execute(query, (update_key,)).fetchone()

    @contextmanager
    def _open_database(self) -> Iterator[sqlite3.Connection]:
        make_directory(self._path.parent)
        try:
            with closing(sqlite3.connect(self._path)) as connection, connection:
                connection.execute("PRAGMA synchronous = EXTRA")
                connection.execute(_SCHEMA)
                yield connection
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot use {self._path}: {error}") from error
        except sqlite3.DatabaseError as error:
            raise PrivacyError(
                f"{self._path} is corrupt ({error}), so this device cannot tell whether a round repeats an earlier "
                "one: restore the file from a backup, or delete it to forget the earlier rounds"
            ) from error
