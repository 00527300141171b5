"""Stores, history and status files written by release 62f07ee."""

import json
from pathlib import Path

import pytest

from export import Predictor, export_model


def run_command(processes, run_name, *command):
    return processes.start(*command, "--state-dir", f"state/{run_name}").assert_success()


def read_json_lines(processes, run_name, *command):
    return [json.loads(line) for line in run_command(processes, run_name, *command, "--json").splitlines()]


def select_released_keys(actual, released):
    """Return `actual` without the keys that later releases added, at any depth."""
    if isinstance(released, dict):
        return {key: select_released_keys(actual[key], value) for key, value in released.items()}
    if isinstance(released, list):
        return [select_released_keys(*pair) for pair in zip(actual, released, strict=True)]
    return actual


def run_to_completion(processes, broker, run_name):
    options = ["--broker", broker.url, "--state-dir", f"state/{run_name}"]
    clients = [processes.join(name, f"data/{name}-table.csv", "--run", run_name, *options) for name in "ab"]
    for process in [processes.serve(f"tasks/{run_name}.toml", *options), *clients]:
        process.assert_success()


@pytest.mark.parametrize("run_name", ["table", "killed"])
def test_status_and_history_match_release_output(processes, expected, run_name):
    released = expected["reports"][run_name]
    del released["coordinator_status"]["age_s"]
    actual = {
        "coordinator_status": read_json_lines(processes, run_name, "fedbn-coordinator", "status")[0],
        "client_statuses": read_json_lines(processes, run_name, "edge-client", "status"),
        "history": run_command(processes, run_name, "fedbn-coordinator", "history"),
        "history_by_device": run_command(processes, run_name, "fedbn-coordinator", "history", "--by-device"),
    }
    assert select_released_keys(actual, released) == released


@pytest.mark.parametrize(("run_name", "round_count"), [("killed", 20), ("table", 6)], ids=["resumed", "extended"])
def test_run_continues_with_stored_rounds_and_local_state(processes, mosquitto, expected, run_name, round_count):
    task_file = Path(f"tasks/{run_name}.toml")
    task_file.write_text(task_file.read_text().replace("count = 4", f"count = {round_count}"))
    run_to_completion(processes, mosquitto, run_name)

    released = expected["reports"][run_name]
    statuses = read_json_lines(processes, run_name, "edge-client", "status")
    assert len({status["weights"] for status in statuses}) == 1
    for status, released_status in zip(statuses, released["client_statuses"], strict=True):
        assert (status["run_id"], status["finished"]) == (released_status["run_id"], True)
        assert status["round"] == round_count <= status["rounds_trained"]
        assert status["scores"]["accuracy"] == 100

    rows = [row.split(",") for row in run_command(processes, run_name, "fedbn-coordinator", "history").splitlines()]
    assert [row[0] for row in rows[1:]] == [str(number) for number in range(1, round_count + 1)]
    released_rows = [row.split(",")[:6] for row in released["history"].splitlines()]
    assert [row[:6] for row in rows[: len(released_rows)]] == released_rows


@pytest.mark.parametrize(("run_name", "file_name"), [("table", "table"), ("series", "online"), ("image", "image")])
def test_export_of_finished_store_matches_release_predictions(release_directory, expected, run_name, file_name):
    released = expected["predictions"][file_name]
    predictor = Predictor(export_model("a", state_dir=f"state/{run_name}").path)
    actual = [(prediction.label, prediction.score) for prediction in predictor.predict_path(released["input"])]
    assert actual == [(output["label"], pytest.approx(output["score"], abs=1e-5)) for output in released["outputs"]]


@pytest.mark.parametrize("options", [{}, {"bn": "online"}, {"precision": "int8"}], ids=str)
def test_export_of_killed_store_predicts_correct_labels(release_directory, options):
    result = export_model("a", state_dir="state/killed", data="data/a-table.csv", **options)
    predictions = Predictor(result.path).predict_path("data/new-table.csv")
    assert [prediction.label for prediction in predictions] == ["low", "high"] * 3
