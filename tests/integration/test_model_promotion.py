"""The deployed file across several runs, with real processes."""

import json
import re
import shlex
import shutil

import pytest

from tests.support.processes import BIN_DIRECTORY, Processes
from tests.support.tasks import write_task
from tests.support.versions import CLASSES, make_table_task, measure_accuracy, write_table

ROTATED_CLASSES = [*CLASSES[1:], CLASSES[0]]
EXPORT_RESULT = r"(wrote|kept) \S+model\.onnx"


def list_deployed_versions(processes):
    lines = processes.start("edge-client", "models", "--json").assert_success().splitlines()
    return [record["version"] for record in map(json.loads, lines) if record["deployed"]]


def test_export_keeps_good_file_after_bad_labels_and_lost_coordinator_state(tmp_path, mosquitto):
    model_path, broker = tmp_path / "model.onnx", ["--broker", mosquitto.url]
    with Processes(tmp_path) as processes:

        def start_run(task, *arguments):
            coordinator = processes.serve(write_task(tmp_path, task), *broker, *arguments)
            return coordinator, processes.join("a", tmp_path / "data.csv", "--allow-plain-updates", *broker)

        def start_export(*arguments):
            return processes.start("fedbn-export", "--client-id", "a", "-o", model_path, *arguments)

        write_table(tmp_path / "data.csv", 400)
        for process in start_run(make_table_task()):
            process.assert_success()
        start_export().assert_success()
        good_content = model_path.read_bytes()
        assert measure_accuracy(model_path) > 90

        write_table(tmp_path / "data.csv", 400, label_names=ROTATED_CLASSES)
        for process in start_run(make_table_task(), "--new"):
            process.assert_success()
        message = start_export().assert_failure()
        scores = re.search(r"samples of the existing file, .*? ([\d.]+) %.*? ([\d.]+) %", message).groups()
        assert float(scores[0]) > 90 and float(scores[1]) < 10
        assert model_path.read_bytes() == good_content

        start_export("--force").assert_success()
        assert measure_accuracy(model_path) < 10
        start_export("--model-version", 1).assert_success()
        assert measure_accuracy(model_path) > 90 and list_deployed_versions(processes) == [1]

        write_table(tmp_path / "data.csv", 400)
        shutil.rmtree(processes.state_dir / "coordinator")
        coordinator, client = start_run(make_table_task(rounds={"count": 100_000}))
        coordinator.wait_for_output(r"round 1/")
        client.kill()
        coordinator.kill()
        good_content = model_path.read_bytes()
        assert "of an unfinished run" in start_export().assert_failure()
        assert model_path.read_bytes() == good_content


@pytest.mark.timeout(600)
def test_deployed_file_never_gets_worse_over_four_unattended_cycles(tmp_path, mosquitto):
    model_path, data_path, broker = tmp_path / "model.onnx", tmp_path / "data.csv", ["--broker", mosquitto.url]
    export_command = shlex.join([str(BIN_DIRECTORY / "fedbn-export"), "-o", str(model_path)])
    later_cycles = [(900, CLASSES), (900, ROTATED_CLASSES), (900, CLASSES)]
    with Processes(tmp_path) as processes:
        write_table(data_path, 300)
        processes.serve(write_task(tmp_path, make_table_task(rounds={"count": 6})), "--stay", *broker)
        # The systemd unit sets FEDBN_DATA, so the export inherits the wrong labels too.
        client = processes.join(
            "a",
            data_path,
            "--allow-plain-updates",
            "--follow",
            "--on-finish",
            export_command,
            *broker,
            env={"FEDBN_DATA": str(data_path)},
        )
        client.wait_for_output(EXPORT_RESULT)
        accuracies, contents = [measure_accuracy(model_path)], [model_path.read_bytes()]
        results = []
        for row_count, label_names in later_cycles:
            write_table(data_path, row_count, label_names=label_names)
            for _ in ("refit", "further rounds"):
                results.append(client.wait_for_output(EXPORT_RESULT, len(results) + 2))
                accuracies.append(measure_accuracy(model_path))
                contents.append(model_path.read_bytes())

        assert results[:4] == ["wrote", "wrote", "kept", "kept"] and results[5] == "wrote", client.output
        assert contents[2] == contents[3] == contents[4] != contents[6]
        assert accuracies[0] > 95 and accuracies == sorted(accuracies), accuracies
        replacements = re.findall(r"of the new model, .*? ([\d.]+) %.*? ([\d.]+) %.* Replacing", client.output)
        assert len(replacements) == results.count("wrote")
        assert all(float(new_score) >= float(old_score) for old_score, new_score in replacements), replacements
        assert list_deployed_versions(processes) == [7]
        bad_model_path = tmp_path / "bad.onnx"
        processes.start("fedbn-export", "--client-id", "a", "--model-version", 5, "-o", bad_model_path).assert_success()
        assert measure_accuracy(bad_model_path) < 10
