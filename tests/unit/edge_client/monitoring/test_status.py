import msgspec
import pytest

from edge_client.monitoring.progress import ProgressReporter
from edge_client.monitoring.status import read_status_reports
from edge_client.rounds.state_machine import ClientStateMachine
from edge_client.state.paths import get_status_file
from fedbn.errors import FedbnError


@pytest.fixture
def status_file(tmp_path):
    status_file = get_status_file(tmp_path, "a", "default")
    status_file.path.parent.mkdir(parents=True)
    return status_file


def test_status_report_has_released_json_keys(tmp_path, status_file):
    state_machine = ClientStateMachine("default", "a", "nonce", 0)
    state_machine.telemetry.board, state_machine.bytes_up = "generic", 7
    reporter = ProgressReporter(status_file)
    reporter.record_error(FedbnError("cannot read caf\udce9.csv"))
    with reporter.start_reporting():
        reporter.report_progress(state_machine, "a download", 0)
        (report,) = read_status_reports(tmp_path, None, None)
    assert msgspec.to_builtins(report) == {
        "version": 1,
        "client_id": "a",
        "run": "default",
        "running": True,
        "state": "idle",
        "waiting_for": "a download",
        "progress": 0,
        "board": "generic",
        "temperature_c": None,
        "undervoltage": False,
        "bytes_up": 7,
        "bytes_down": 0,
        "last_error": "cannot read caf\\udce9.csv",
        "store": None,
        "run_id": None,
        "round": 0,
        "rounds_total": None,
        "rounds_trained": 0,
        "new_samples": 0,
        "uncovered_classes": [],
        "finished": False,
        "weights": None,
        "scores": {},
    }


@pytest.mark.parametrize("content", [b"", b"[]", b'{"version": 1, "bytes_up": 7', b'{"version": 2, "bytes_up": 7}'])
def test_status_report_uses_defaults_when_status_file_is_invalid(tmp_path, status_file, content):
    status_file.path.write_bytes(content)
    (report,) = read_status_reports(tmp_path, None, None)
    assert (report.state, report.bytes_up) == ("stopped", 0)
