"""How a run ends: early stopping, and clients that are offline when the last round closes."""

import signal

import numpy as np
import pytest

from tests.support.fake_fleet import FakeFleet
from tests.support.fakes import get_expected_delta
from tests.support.tasks import write_task


def finish_run_without_client_b(fleet):
    """Kill client b after round 1 has aggregated its update, then finish the run. Return the coordinator and b."""
    offline_client = fleet.start_client("b", hold=fleet.last_round_hold)
    other_clients = [fleet.start_client(client_id) for client_id in "ac"]
    for client in (offline_client, *other_clients):
        client.wait_for_output("connected to")
    coordinator = fleet.start_coordinator()
    offline_client.wait_for_output("fake: training round 2")
    offline_client.kill()
    for client in other_clients:
        client.assert_success()
    return coordinator, offline_client


def test_serve_waits_for_offline_client_whose_update_was_aggregated(tmp_path, mosquitto):
    with FakeFleet(tmp_path, mosquitto.url, count=2, silence_s=3) as fleet:
        coordinator, offline_client = finish_run_without_client_b(fleet)
        coordinator.wait_for_output("waiting for b to save the final model")
        offline_client.start()
        offline_client.assert_success()
        assert "lack the final model" not in coordinator.assert_success()
        fleet.assert_weights_match_contributors(["abc", "ac"])
        assert fleet.read_client_model("b")["w"].tobytes() == fleet.read_global_weights().tobytes()


@pytest.mark.parametrize(("deadline_s", "is_interrupted"), [(8, False), (3600, True)])
def test_serve_names_client_without_final_model_on_exit(tmp_path, mosquitto, deadline_s, is_interrupted):
    with FakeFleet(tmp_path, mosquitto.url, count=2, silence_s=3, deadline_s=deadline_s) as fleet:
        coordinator, _ = finish_run_without_client_b(fleet)
        if is_interrupted:
            assert coordinator.kill(signal.SIGINT) == 130
        else:
            coordinator.assert_success()
        assert "these devices lack the final model: b." in coordinator.output


def test_run_stops_early_with_best_weights_and_continues_when_count_is_raised(tmp_path, mosquitto):
    with FakeFleet(tmp_path, mosquitto.url, count=7, min_clients=1, early_stopping_rounds=2) as fleet:
        client = fleet.start_client("a", validation=[50, 40, 70, 70, 60, 80, 85, 90])
        assert "stopping early after round 5" in fleet.start_coordinator().assert_success()
        client.assert_success()
        # Round 4 has the latest best metric, which describes the weights after round 3.
        fleet.assert_weights_match_contributors([["a"]] * 3)
        status = fleet.get_run_status()
        assert (status["finished"], status["rounds_done"], status["rounds_total"]) == (True, 5, 5)

        write_task(tmp_path, fleet.task.with_overrides(rounds={"count": 8}))
        client.start()
        fleet.start_coordinator().assert_success()
        expected = sum(get_expected_delta("a", round_number, fleet.size) for round_number in (1, 2, 3, 6, 7, 8))
        np.testing.assert_allclose(fleet.read_global_weights(), expected, atol=1e-4)
