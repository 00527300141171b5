import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from coordinator.monitoring.history import read_contributions, read_rounds
from coordinator.monitoring.reporter import StatusReporter
from fedbn.errors import FedbnError
from tests.support.status_factories import make_round_record


def write_history(run_directory, *records):
    with StatusReporter(run_directory) as reporter:
        for record in records:
            reporter.record_round(record)


def read_round_numbers(run_directory, **options):
    return [row["round"] for row in read_rounds(run_directory, **options)]


def test_repeated_round_replaces_itself_and_deletes_later_rounds(tmp_path):
    write_history(tmp_path, *(make_round_record(number, a={}, b={}) for number in (1, 2, 3)))
    write_history(tmp_path, make_round_record(2, c={}), make_round_record(2, c={}))
    assert read_round_numbers(tmp_path) == [1, 2]
    assert [(row["round"], row["client_id"]) for row in read_contributions(tmp_path)] == [
        (1, "a"),
        (1, "b"),
        (2, "c"),
    ]


def test_read_rounds_subsamples_evenly_and_includes_last_round(tmp_path):
    write_history(tmp_path, *(make_round_record(number, a={}) for number in range(1, 12)))
    assert [read_round_numbers(tmp_path, max_count=count) for count in (1, 4, 11)] == [
        [11],
        [2, 5, 8, 11],
        list(range(1, 12)),
    ]


def test_open_reader_does_not_block_writer(tmp_path):
    with StatusReporter(tmp_path) as reporter:
        reporter.record_round(make_round_record(1, a={}, b={}, c={}))
        reader = read_contributions(tmp_path)
        next(reader)
        reporter.record_round(make_round_record(2, a={}))
        assert read_round_numbers(tmp_path) == [1, 2]


def test_failed_writes_are_retried_with_next_round(tmp_path, caplog):
    with StatusReporter(tmp_path) as reporter:
        reporter.record_round(make_round_record(1, a={}))
        with closing(sqlite3.connect(tmp_path / "history.sqlite")) as other_connection:
            other_connection.execute("BEGIN IMMEDIATE")
            reporter.record_round(make_round_record(2, a={}))
            reporter.record_round(make_round_record(3, a={}))
        reporter.record_round(make_round_record(4, a={}))
    assert read_round_numbers(tmp_path) == [1, 2, 3, 4]
    assert caplog.text.count("cannot update the history") == 1


@pytest.mark.parametrize(
    "corrupt", [lambda data: bytes(len(data)), lambda data: data[:5000]], ids=["zeros", "truncated"]
)
def test_corrupt_history_is_backed_up_and_recreated(tmp_path, corrupt):
    write_history(tmp_path, make_round_record(1, a={}))
    path = tmp_path / "history.sqlite"
    path.write_bytes(corrupt_bytes := corrupt(path.read_bytes()))
    with pytest.raises(FedbnError, match="restore it from a backup"):
        read_round_numbers(tmp_path)
    write_history(tmp_path, make_round_record(2, a={}))
    assert read_round_numbers(tmp_path) == [2]
    assert (tmp_path / "history.damaged").read_bytes() == corrupt_bytes


def test_history_is_not_modified_when_format_is_newer(tmp_path, caplog):
    with closing(sqlite3.connect(tmp_path / "history.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    original_bytes = (tmp_path / "history.sqlite").read_bytes()
    write_history(tmp_path, make_round_record(1, a={}))
    assert (tmp_path / "history.sqlite").read_bytes() == original_bytes and "has format 99" in caplog.text
    with pytest.raises(FedbnError, match="upgrade"):
        read_round_numbers(tmp_path)


def test_read_rounds_succeeds_when_directory_is_read_only():
    script = """
import os, pathlib, sys
import urllib.request  # pathlib imports it lazily, and the other user may be unable to read the standard library
from coordinator.monitoring.history import read_rounds
if os.getuid() == 0:  # root ignores permissions
    os.setuid(65534)
print([row["round"] for row in read_rounds(pathlib.Path(sys.argv[1]))])
"""
    with tempfile.TemporaryDirectory() as directory:
        write_history(Path(directory), make_round_record(1, a={}))
        Path(directory).chmod(0o555)
        assert subprocess.check_output([sys.executable, "-c", script, directory], text=True) == "[1]\n"
