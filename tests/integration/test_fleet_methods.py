"""Every method over Mosquitto, with a SIGKILL of the coordinator and of one client."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from coordinator.state.run_store import start_run
from edge_client import join
from edge_client.data.load import load_data
from edge_client.state.stored_model import read_stored_model
from edge_client.training.trainer import Trainer
from fedbn.methods.registry import METHODS
from fedbn_sim.simulator import run_simulation
from tests.support.processes import Processes
from tests.support.tasks import make_image_task, write_stripe_images, write_task


@pytest.fixture(autouse=True)
def limit_to_one_thread(monkeypatch):
    """Use one thread, as the subprocesses do, for identical rounding. NumPy has already read OMP_NUM_THREADS."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with threadpool_limits(1, user_api="blas"):
        yield


@pytest.mark.parametrize("method", METHODS)
def test_method_matches_uninterrupted_simulation_when_processes_are_killed(method, tmp_path, mosquitto, monkeypatch):
    task = make_image_task(method={"name": method}, train={"min_steps": 2}, rounds={"count": 4, "silence_s": 4})
    data_paths = {client_id: write_stripe_images(tmp_path, client_id) for client_id in "ab"}
    baseline = run_simulation(task, {client_id: load_data(task.data, path) for client_id, path in data_paths.items()})

    with Processes(tmp_path) as processes:
        start_run(processes.state_dir, task, None, None)  # in-process, to avoid a second torch import
        coordinator = processes.serve(write_task(tmp_path, task), "--broker", mosquitto.url)
        client = processes.join("a", data_paths["a"], "--broker", mosquitto.url, "--share-norm")
        original_train_round = Trainer.train_round

        def crash_and_train_round(trainer, round_number, *arguments, **options):
            if round_number == 3:
                for process in (client, coordinator):
                    process.kill()
                    process.start()
            return original_train_round(trainer, round_number, *arguments, **options)

        monkeypatch.setattr(Trainer, "train_round", crash_and_train_round)
        join(mosquitto.url, data_paths["b"], client_id="b", share_norm=True, state_dir=processes.state_dir, timeout=120)
        assert "resuming with the local state" in client.assert_success()
        coordinator.wait_for_output("after round 2 of 4")

    for client_id, trainer in baseline.trainers.items():
        stored_tensors = read_stored_model(processes.state_dir, client_id).tensors
        for name, expected in trainer.get_tensors().items():
            np.testing.assert_array_equal(stored_tensors[name], expected, err_msg=name)
