from pathlib import Path

import pytest

from coordinator.monitoring.reporter import StatusReporter
from coordinator.monitoring.status_file import read_status, write_status
from tests.support.status_factories import make_client_status, make_run_status
from tests.support.waiting import wait_until


def test_status_file_is_never_read_partially_written(tmp_path):
    statuses = [make_run_status(*(make_client_status(f"pi-{index}") for index in range(count))) for count in (200, 1)]
    write_status(tmp_path, statuses[0])
    with StatusReporter(tmp_path) as reporter:
        for index in range(200):
            reporter.publish_status(statuses[index % 2])
            assert read_status(tmp_path).status in statuses
    assert read_status(tmp_path).status == statuses[1]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="requires /dev/full")
def test_reporter_logs_once_and_continues_when_disk_is_full(tmp_path, caplog):
    (tmp_path / "status.json").symlink_to("/dev/full")
    with StatusReporter(tmp_path) as reporter:
        reporter.publish_status(make_run_status())
        wait_until(lambda: caplog.text)
        reporter.publish_status(make_run_status())
    assert caplog.text.count("cannot update the status file") == 1 and "No space left" in caplog.text
