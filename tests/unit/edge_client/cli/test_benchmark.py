import json

import pytest
from click.testing import CliRunner

from edge_client.cli.benchmark import benchmark_command

TASKS = {
    "mlp": 'data = {kind = "table", features = ["x"], targets = ["y"]}',
    "cnn-small": 'data = {kind = "image", shape = [1, 8, 8], classes = ["a", "b"]}',
    "lstm": 'data = {kind = "text", shape = [4], vocabulary = ["a", "b"]}',
}


def run_benchmark_command(tmp_path, model_name, *options):
    task_file = tmp_path / "task.toml"
    task_file.write_text(
        f'{TASKS[model_name]}\nmodel.name = "{model_name}"\ntrain = {{min_steps = 1, batch_size = 10}}'
    )
    result = CliRunner().invoke(benchmark_command, [str(task_file), *map(str, options)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("model_name", TASKS)
def test_benchmark_trains_on_requested_sample_count(tmp_path, model_name):
    result = json.loads(run_benchmark_command(tmp_path, model_name, "--samples", 40, "--json"))
    assert (result["model"], result["sample_count"], result["step_count"]) == (model_name, 40, 4)
    assert result["run_s"] == pytest.approx(result["setup_s"] + result["first_round_s"] + 29 * result["round_s"])
    assert 100 < result["peak_memory_mib"] < 100_000
    assert result["frame_ms"] > 0


def test_benchmark_prints_text_for_data_file(tmp_path):
    (tmp_path / "data.csv").write_text("x,y\n" + "".join(f"{index},{index % 3}\n" for index in range(30)))
    output = run_benchmark_command(tmp_path, "mlp", "--data", tmp_path / "data.csv", "--profile", "raspberry-pi-4")
    assert "mlp, 30 samples, 3 steps of 10" in output
    assert "profile raspberry-pi-4" in output
