"""A differentially private run, with the real commands."""

import json

from tests.support.processes import Processes
from tests.support.tasks import make_image_task, write_stripe_images, write_task


def test_device_exports_private_model_and_stops_at_max_epsilon_in_next_run(tmp_path, mosquitto):
    task = make_image_task(privacy={"epsilon": 8}, rounds={"count": 2, "min_clients": 1})
    data_path, broker_arguments = write_stripe_images(tmp_path, "a"), ("--broker", mosquitto.url)
    join_arguments = "a", data_path, *broker_arguments, "--allow-plain-updates", "--max-epsilon", "8.5"
    with Processes(tmp_path) as processes:
        coordinator = processes.serve(write_task(tmp_path, task), *broker_arguments)
        processes.join(*join_arguments).assert_success()
        assert "loss withheld" in coordinator.assert_success()
        assert "accuracy" not in json.dumps(processes.get_run_status()["devices"])
        metrics = processes.get_client_status("a")["scores"]
        assert 7.9 < metrics["epsilon"] == metrics["total_epsilon"] <= 8
        processes.start("fedbn-export", "--client-id", "a", "--output", tmp_path / "a.onnx").assert_success()

        processes.serve(write_task(tmp_path, task), *broker_arguments, "--new")
        assert "above --max-epsilon 8.5" in processes.join(*join_arguments).assert_failure()
