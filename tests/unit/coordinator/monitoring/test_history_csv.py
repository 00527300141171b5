import csv
import io

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from coordinator.cli.status import history_command
from coordinator.monitoring.reporter import StatusReporter
from tests.support.status_factories import make_round_record, make_run_directory


@pytest.fixture
def run_directory(tmp_path):
    return make_run_directory(tmp_path)


def write_history(run_directory, *records):
    with StatusReporter(run_directory) as reporter:
        for record in records:
            reporter.record_round(record)


def invoke_history(state_dir, *arguments):
    return CliRunner().invoke(history_command, ["--state-dir", str(state_dir), *arguments], catch_exceptions=False)


def test_csv_has_one_row_per_round_or_client(run_directory, tmp_path):
    assert invoke_history(tmp_path).output == "round,duration_s,devices,samples,bytes_up,bytes_down\n"
    write_history(
        run_directory,
        make_round_record(1, a={"loss": 1, "accuracy": 50}, b={"loss": 2}),
        make_round_record(2, a={"loss": -0.5}),
    )
    assert invoke_history(tmp_path).output.splitlines() == [
        "round,duration_s,devices,samples,bytes_up,bytes_down,accuracy,loss",
        "1,1.5,2,200,20,40,50.0,1.5",
        "2,1.5,1,100,10,20,,-0.5",
    ]
    assert invoke_history(tmp_path, "--by-device").output.splitlines() == [
        "round,client_id,samples,weight,bytes_up,bytes_down,note,accuracy,loss",
        "1,a,100,0.5,10,20,,50,1",
        "1,b,100,0.5,10,20,,,2",
        "2,a,100,1.0,10,20,,,-0.5",
    ]


def test_csv_escapes_client_text_and_conflicting_column_names(run_directory, tmp_path):
    round_record = make_round_record(1, **{"-1-A1": {"=cmd|x": 1, "round": 2}})
    note = "@SUM(1),\"\r\n'); DROP TABLE rounds; --"
    write_history(
        run_directory, replace(round_record, client_records=[replace(round_record.client_records[0], note=note)])
    )
    (row,) = csv.DictReader(io.StringIO(invoke_history(tmp_path, "--by-device").output))
    assert (row["client_id"], row["'=cmd|x"], row["round"], row["score:round"]) == ("'-1-A1", "1", "1", "2")
    assert row["note"] == "'@SUM(1),\"\\r\\n'); DROP TABLE rounds; --"
