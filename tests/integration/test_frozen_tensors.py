"""Frozen tensors are downloaded once, stored once, and never uploaded."""

import numpy as np
from safetensors.torch import save_file

from edge_client.state.paths import get_client_directory
from edge_client.state.stored_model import read_stored_model
from fedbn.model_factory import build_model
from tests.support.fake_fleet import FakeFleet
from tests.support.fakes import make_frozen_values
from tests.support.processes import Processes
from tests.support.tasks import make_image_task, make_stripe_images, write_task

FROZEN_SIZE = 100_000
FROZEN_BYTES = 4 * FROZEN_SIZE


def test_frozen_tensors_are_transferred_and_written_once_across_runs(tmp_path, mosquitto):
    with FakeFleet(tmp_path, mosquitto.url, count=2, min_clients=1) as fleet:

        def run_and_count_bytes(*serve_arguments):
            """Return the bytes downloaded, in multiples of the frozen tensors' size."""
            client = fleet.start_client("a", frozen_size=FROZEN_SIZE)
            coordinator = fleet.start_coordinator("--stay", *serve_arguments, frozen_size=FROZEN_SIZE)
            client.assert_success()
            coordinator.kill()
            np.testing.assert_array_equal(fleet.read_client_model("a")["trunk"], make_frozen_values(FROZEN_SIZE))
            status = fleet.get_client_status("a")
            assert status["bytes_up"] < FROZEN_BYTES / 10
            return round(status["bytes_down"] / FROZEN_BYTES)

        assert run_and_count_bytes() == 1
        fleet.assert_uninterrupted_result("a")
        (frozen_file,) = get_client_directory(fleet.state_dir, "a").glob("frozen/*")
        modified_at_ns = frozen_file.stat().st_mtime_ns
        assert run_and_count_bytes("--new", "--init", "run:default") == 0
        assert frozen_file.stat().st_mtime_ns == modified_at_ns
        large_files = [
            path for path in fleet.state_dir.rglob("*.safetensors") if path.stat().st_size > FROZEN_BYTES / 2
        ]
        assert sorted(path.name for path in large_files) == sorted([frozen_file.name, *["frozen.safetensors"] * 2])

        frozen_file.write_bytes(b"corrupt")
        assert run_and_count_bytes() == 1  # from a restarted coordinator


def test_closed_form_round_teaches_class_that_client_lacks(tmp_path, mosquitto):
    """Client a has no training samples of class 2, and client b has no samples at all of class 0."""
    pretrained_path = tmp_path / "pretrained.safetensors"
    pretrained_tensors = build_model(make_image_task()).state_dict()
    save_file(pretrained_tensors, pretrained_path)
    task = make_image_task(
        model={"pretrained": str(pretrained_path), "trainable": "head"},
        data={"first_class_index": 0},
        rounds={"count": 1},
    )
    for client_id, absent_class, split_names in [("a", 2, ["train"]), ("b", 0, ["train", "test"])]:
        arrays = make_stripe_images(client_id, train_count=90)
        for split_name in split_names:
            is_retained = arrays[f"y_{split_name}"] != absent_class
            arrays |= {name: arrays[name][is_retained] for name in (f"x_{split_name}", f"y_{split_name}")}
        np.savez(tmp_path / f"{client_id}.npz", **arrays)
    with Processes(tmp_path) as processes:
        clients = [processes.join(name, tmp_path / f"{name}.npz", "--broker", mosquitto.url) for name in "ab"]
        for process in (processes.serve(write_task(tmp_path, task), "--broker", mosquitto.url), *clients):
            process.assert_success()
        status_a, status_b = map(processes.get_client_status, "ab")
        assert status_a["scores"]["accuracy"] > 90
        assert (status_a["uncovered_classes"], status_b["uncovered_classes"]) == ([], ["top"])
        stored_tensors = read_stored_model(processes.state_dir, "a").tensors
        first_name = next(iter(pretrained_tensors))
        np.testing.assert_array_equal(stored_tensors[first_name], pretrained_tensors[first_name].bfloat16().float())
