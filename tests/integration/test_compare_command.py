import json
import re
import statistics

import pytest
from click.testing import CliRunner

from edge_client.data.load import load_data
from fedbn_sim.compare.cli import compare_command
from fedbn_sim.simulator import run_simulation
from tests.support.tasks import make_image_task, write_stripe_images, write_task

TASK = make_image_task(rounds={"count": 2}, train={"min_steps": 1})
CLIENT_IDS = ("a", "b")
JSON_KEYS = {"mean", "clients", "spread", "seeds", "score", "bytes_up", "bytes_down", "shares_norm", "recommended"}


@pytest.fixture
def run_compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_task(tmp_path, TASK)
    for client_id in CLIENT_IDS:
        write_stripe_images(tmp_path, client_id, 60)

    def invoke_command(*options):
        arguments = ["task.toml", "a.npz", "b.npz", "--seeds", "1", "--jobs", "1", *options]
        return CliRunner().invoke(compare_command, arguments, catch_exceptions=False)

    return invoke_command


def load_client_data(directory):
    return {client_id: load_data(TASK.data, directory / f"{client_id}.npz") for client_id in CLIENT_IDS}


def test_compare_json_matches_direct_simulation_when_run_in_parallel(run_compare, tmp_path):
    # Only the command records curves, so this also checks that recording them does not change the metrics.
    result = run_compare("--methods", "fedbn,local", "--seeds", "2", "--jobs", "2", "--validation", "0", "--json")
    actual = json.loads(result.stdout)
    runs = [run_simulation(TASK.with_overrides(seed=seed), load_client_data(tmp_path)) for seed in (0, 1)]
    expected = {
        client_id: statistics.fmean(run.metrics[client_id]["accuracy"] for run in runs) for client_id in CLIENT_IDS
    }
    assert actual.keys() == {"fedbn", "local"}
    assert actual["fedbn"].keys() == JSON_KEYS
    assert actual["fedbn"]["clients"] == pytest.approx(expected)
    assert actual["fedbn"]["mean"] == pytest.approx(statistics.fmean(expected.values()))
    assert actual["fedbn"]["bytes_up"] == pytest.approx(runs[0].bytes_up["a"], rel=0.3)
    assert actual["local"]["bytes_up"] == 0
    assert sum(record["recommended"] for record in actual.values()) == 1


def test_compare_passes_custom_model_to_worker_processes(run_compare, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(64, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))\n"
    )
    task = TASK.with_overrides(model={"name": "missing.py:build"})
    write_task(tmp_path, task)
    options = ["--methods", "fedbn,local", "--jobs", "2", "--validation", "0", "--json"]
    result = run_compare("--model", "net.py:build", *options)
    metrics = run_simulation(task, load_client_data(tmp_path), model="net.py:build").metrics
    expected = {client_id: metrics[client_id]["accuracy"] for client_id in CLIENT_IDS}
    assert json.loads(result.stdout)["fedbn"]["clients"] == pytest.approx(expected)


def test_compare_prints_table_and_writes_self_contained_report(run_compare, tmp_path):
    result = run_compare()
    assert result.exit_code == 0
    assert re.search(r"fedavg +[\d.]+ +[\d.]+ +[\d.]+ +- +[\d.]+ [kM]B +needed", result.stdout)
    assert "centralised" in result.stdout and "on the validation rows" in result.stdout
    html = (tmp_path / "comparison.html").read_text()
    assert re.findall("<h3>(.*)</h3>", html) == [
        "Mean accuracy in percent",
        "Channel means",
        "Channel standard deviations",
        "Weight norms",
        "The first BatchNorm layer",
    ]
    assert not re.search(r"<script|<link|src=|href=|url\(", html)


def test_compare_reports_other_methods_and_escapes_html_when_one_method_fails(run_compare, tmp_path):
    model_file = tmp_path / "<b>net.py"
    model_file.write_text("from torch import nn\ndef build():\n return nn.Sequential(nn.Flatten(), nn.Linear(64, 3))")
    write_task(tmp_path, TASK.with_overrides(model={"name": f"{model_file.name}:build"}))
    result = run_compare("--methods", "fedbn,fedavg", "--json")
    actual = json.loads(result.stdout)
    assert result.exit_code == 1 and "fedbn did not finish" in result.stderr
    assert "needs BatchNorm" in actual["fedbn"]["error"] and actual["fedavg"]["recommended"]
    html = (tmp_path / "comparison.html").read_text()
    assert "&lt;b&gt;net.py" in html and "<b>" not in html


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--methods", "fedbm"], "did you mean 'fedbn'"),
        (["--methods", "fedbn+local_hed"], "did you mean 'local_head'"),
        (["--methods", "fedbn+lr=fast"], "train.lr"),
        (["--methods", ","], "is empty"),
        (["--partition", "even"], "exactly 1 DATA path, got 2"),
        (["--clients", "3"], "add --partition"),
        (["--score", "rmse"], "choose accuracy or balanced_accuracy"),
        (["--report", "missing/report.html"], "an existing directory"),
        (["missing.npz"], "missing.npz"),
    ],
)
def test_compare_fails_before_training_when_argument_is_invalid(run_compare, options, expected_message):
    result = run_compare(*options)
    assert result.exit_code == 1
    assert expected_message in result.stderr.splitlines()[-1]
    assert "seed 0" not in result.stderr
