import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from coordinator.cli.status import status_command
from coordinator.monitoring.reporter import StatusReporter
from coordinator.monitoring.status_file import write_status
from tests.support.status_factories import make_client_status, make_run_directory, make_run_status
from tests.support.waiting import wait_until


@pytest.fixture
def run_directory(tmp_path):
    return make_run_directory(tmp_path)


def invoke_status(state_dir, *arguments):
    return CliRunner().invoke(status_command, ["--state-dir", str(state_dir), *arguments], catch_exceptions=False)


def test_status_lists_clients_by_severity_when_truncated(run_directory, tmp_path):
    clients = [make_client_status(f"pi-{index:03}", state="answered") for index in range(998)]
    with StatusReporter(run_directory) as reporter:
        reporter.publish_status(
            make_run_status(*clients, make_client_status("y-slow"), make_client_status("z-failed", state="failed"))
        )
        wait_until(lambda: invoke_status(tmp_path).exit_code == 0)
        lines = invoke_status(tmp_path).output.splitlines()
        assert len(invoke_status(tmp_path, "--all").output.splitlines()) == 1004
    assert [line.split()[0] for line in lines[4:7]] == ["z-failed", "y-slow", "pi-000"]
    assert lines[-1] == "40 of 1000 devices shown ('status --all' lists all): 1 training, 998 answered, 1 failed"


def test_status_selects_run_or_reports_error(run_directory, tmp_path):
    assert "contains no run" in invoke_status(tmp_path / "elsewhere").output
    assert "did you mean 'birds'" in invoke_status(tmp_path, "--run", "bird").output
    assert "is missing or corrupt" in invoke_status(tmp_path).output
    for content, expected_text in (
        (bytes(99), "is missing or corrupt"),
        (b"[]", "is missing or corrupt"),
        (b'{"version":9}', "upgrade"),
    ):
        (run_directory / "status.json").write_bytes(content)
        assert expected_text in invoke_status(tmp_path).output

    older_directory = tmp_path / "coordinator/zebras/000001.abc"
    older_directory.mkdir(parents=True)
    write_status(older_directory, make_run_status(name="zebras"))
    os.utime(older_directory / "status.json", (0, 0))
    write_status(run_directory, make_run_status())
    assert (
        "Run birds" in invoke_status(tmp_path).output
        and "Run zebras" in invoke_status(tmp_path, "--run", "zebras").output
    )


def test_status_does_not_import_large_libraries(run_directory, tmp_path):
    write_status(run_directory, make_run_status(make_client_status("pi")))
    script = "from coordinator.cli.status import status_command; status_command()"
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", script, "--state-dir", tmp_path], capture_output=True, text=True
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Run birds" in result.stdout and "click" in imported_modules
    assert not imported_modules & {"torch", "numpy", "pydantic", "rich", "paho", "sqlite3"}
