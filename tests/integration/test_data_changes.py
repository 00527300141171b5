"""Data that changes after a run has finished, with the real commands and PyTorch."""

import numpy as np

from tests.support.processes import Processes
from tests.support.tasks import make_image_task, make_stripe_images, write_task
from tests.support.waiting import wait_until


def write_images(path, train_count, label_shift=0):
    """Write the first `train_count` images of a fixed set. `label_shift` corrupts the training labels."""
    arrays = make_stripe_images("a", train_count=800)
    arrays["x_train"] = arrays["x_train"][:train_count]
    arrays["y_train"] = (arrays["y_train"][:train_count] + label_shift) % 3
    np.savez(path, **arrays)


def test_join_refits_finished_model_only_when_data_content_has_changed(tmp_path, mosquitto):
    data_path = tmp_path / "data.npz"
    write_images(data_path, 30)
    with Processes(tmp_path) as processes:
        task_file = write_task(tmp_path, make_image_task(rounds={"count": 1, "min_clients": 1}))
        coordinator = processes.serve(task_file, "--broker", mosquitto.url, "--stay")
        join_arguments = "a", data_path, "--broker", mosquitto.url, "--allow-plain-updates"
        assert "has not learned" not in processes.join(*join_arguments).assert_success()

        write_images(data_path, 30)
        assert "saved the final model" not in processes.join(*join_arguments).assert_success()

        write_images(data_path, 600)
        output = processes.join(*join_arguments).assert_success()
        assert "saved the final model" in output
        assert "the fleet has not learned 570 of this device's 600 training samples" in output
        assert processes.get_client_status("a")["new_samples"] == 570
        assert "further rounds" not in coordinator.output  # the client does not follow


def test_fleet_retrains_after_corrected_labels_and_enough_new_samples(tmp_path, mosquitto):
    data_path, call_log = tmp_path / "data.npz", tmp_path / "calls"
    call_log.touch()
    write_images(data_path, 60, label_shift=1)
    with Processes(tmp_path) as processes:
        task = make_image_task(train={"augment": []}, rounds={"count": 4, "min_clients": 1, "silence_s": 10})
        coordinator = processes.serve(write_task(tmp_path, task), "--broker", mosquitto.url, "--stay")
        follow_arguments = "--allow-plain-updates", "--follow", "--on-finish", f"echo >> {call_log}"
        client = processes.join("a", data_path, "--broker", mosquitto.url, *follow_arguments)

        def wait_for_final_model(model_count):
            client.wait_for_output("saved the final model", count=model_count, timeout_s=300)
            wait_until(lambda: len(call_log.read_text()) == model_count)
            status = processes.get_client_status("a")
            return status["round"], status["new_samples"], status["scores"]["accuracy"] > 90

        assert wait_for_final_model(1) == (4, 0, False)
        write_images(data_path, 60)
        assert wait_for_final_model(3) == (8, 0, True)  # one refit, and one retraining cycle
        assert "not learned 60 of this device's 60 training samples, and has learned 60 that were" in client.output
        write_images(data_path, 63)
        assert wait_for_final_model(4) == (8, 3, True)
        write_images(data_path, 69)
        assert wait_for_final_model(6) == (12, 0, True)
        assert coordinator.output.count("training 4 further rounds") == 2
        assert processes.get_run_status()["rounds_total"] == 12
