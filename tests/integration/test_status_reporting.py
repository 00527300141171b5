"""`StatusReporter` in a subprocess, observed through `status` and through a pseudoterminal."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner

from coordinator.cli import status as status_module
from coordinator.cli.status import status_command
from tests.support.status_factories import make_run_directory
from tests.support.waiting import wait_until

UNTRUSTED_TEXT = "[red]\x1b[2J\x9b1m\r\n\u202e"
REPORTER_SCRIPT = f"""
import logging, pathlib, sys
from coordinator.monitoring.reporter import StatusReporter
from tests.support.status_factories import make_client_status, make_run_status
with StatusReporter(pathlib.Path(sys.argv[1])) as reporter:
    clients = make_client_status("pi-1", board={UNTRUSTED_TEXT!a}), make_client_status("pi-2")
    reporter.publish_status(make_run_status(*clients))
    print("a log line", file=sys.stderr)
    sys.stdin.read()
"""
REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_directory(tmp_path):
    return make_run_directory(tmp_path)


def invoke_status(state_dir, *arguments):
    return CliRunner().invoke(status_command, ["--state-dir", str(state_dir), *arguments], catch_exceptions=False)


def test_status_detects_killed_coordinator_immediately(run_directory, tmp_path, monkeypatch):
    with subprocess.Popen(
        [sys.executable, "-c", REPORTER_SCRIPT, run_directory], stdin=subprocess.PIPE, cwd=REPOSITORY_ROOT
    ) as coordinator:
        wait_until(lambda: invoke_status(tmp_path).exit_code == 0)
        running_output = json.loads(invoke_status(tmp_path, "--json").output)
        assert "not running" not in invoke_status(tmp_path).output
        monkeypatch.setattr(status_module, "_STALE_AFTER_S", -1)
        assert "has not reported for" in invoke_status(tmp_path).output
        coordinator.kill()
    assert (running_output["running"], running_output["rounds_done"], running_output["awaiting"]) == (
        True,
        2,
        ["pi-1", "pi-2"],
    )
    assert running_output["devices"][0]["board"] == UNTRUSTED_TEXT
    assert json.loads(invoke_status(tmp_path, "--json").output) == {**running_output, "running": False, "age_s": None}
    assert invoke_status(tmp_path).output.startswith("The coordinator is not running.")


def test_reporter_draws_live_table_when_stderr_is_terminal(run_directory):
    master_descriptor, terminal_descriptor = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "130", "LINES": "30"}
    command = [sys.executable, "-c", REPORTER_SCRIPT, run_directory]
    output = b""
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=terminal_descriptor, cwd=REPOSITORY_ROOT, env=environment
    ):
        os.close(terminal_descriptor)
        with suppress(OSError), os.fdopen(master_descriptor, "rb", buffering=0) as stream:
            while block := stream.read(4096):
                output += block
    assert b"round 3 of 30" in output and b"a log line" in output
    assert rb"[red]\x1b[2J" in output and b"\x1b[2J" not in output
    assert output.rfind(b"\x1b[?25h") > output.rfind(b"\x1b[?25l")  # the cursor is visible again
