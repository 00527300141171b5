"""Duplicate ids, storage and clock faults, and clients that join or continue after the last round."""

import json
import resource
import shutil

import pytest

from edge_client.state.paths import list_store_directories
from tests.support.fake_fleet import FakeFleet
from tests.support.tasks import write_task
from tests.support.waiting import wait_until


def get_client_states(fleet):
    return [(status["client_id"], status["state"]) for status in fleet.get_run_status()["devices"]]


def test_second_process_exits_when_client_id_or_run_name_is_duplicated(tmp_path, mosquitto):
    with FakeFleet(tmp_path, mosquitto.url) as fleet:
        coordinator, first_client = fleet.start_coordinator(), fleet.start_client("a")
        first_client.wait_for_output("round 1")
        assert "already running on this machine" in fleet.start_client("a").assert_failure()
        clone_arguments = ["--state-dir", shutil.copytree(fleet.state_dir, tmp_path / "clone")]
        assert "already uses the id 'a'" in fleet.start_client("a", *clone_arguments).assert_failure()
        assert "another coordinator" in fleet.start_coordinator(*clone_arguments).assert_failure()
        assert "another coordinator" in fleet.start_coordinator("--state-dir", tmp_path / "empty").assert_failure()
        for process in (fleet.start_client("b"), first_client, coordinator):
            process.assert_success()
        fleet.assert_uninterrupted_result("a", "b")


@pytest.mark.parametrize("corrupt_bytes", [lambda data: data[: len(data) // 2], lambda data: bytes(len(data))])
@pytest.mark.parametrize("pattern", ["state-*", "part-weights-*", "part-manifest-*", "part-residual-*"])
def test_client_loses_at_most_one_round_when_store_file_is_corrupt(tmp_path, mosquitto, pattern, corrupt_bytes):
    with FakeFleet(tmp_path, mosquitto.url, codec="compact", count=2, min_clients=1) as fleet:
        coordinator, client = fleet.start_coordinator(), fleet.start_client("a")
        client.assert_success()
        coordinator.assert_success()
        (store_directory,) = list_store_directories(fleet.state_dir, "a", None)
        latest_path = max(store_directory.glob(pattern), key=lambda path: path.stat().st_mtime_ns)
        latest_path.write_bytes(corrupt_bytes(latest_path.read_bytes()))

        write_task(tmp_path, fleet.task.with_overrides(rounds={"count": 3}))
        coordinator.start()
        client.start()
        assert f"{latest_path.name} is missing or corrupt" in client.assert_success()
        assert ("previous checkpoint" in client.output) == (pattern == "state-*")
        assert fleet.read_client_model("a")["bn.mean"] == 3
        assert fleet.read_client_model("a")["w"].tobytes() == fleet.read_global_weights().tobytes()


def test_client_keeps_checkpoint_and_resumes_when_disk_is_temporarily_full(tmp_path, mosquitto):
    with FakeFleet(tmp_path, mosquitto.url, size=50_000, min_clients=1) as fleet:
        coordinator, client = fleet.start_coordinator(), fleet.start_client("a", train_s=1)
        client.wait_for_output("fake: training round 2")
        resource.prlimit(client.child.pid, resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        client.wait_for_output("the previous checkpoint is intact")
        coordinator.wait_for_output("a: it cannot use its store")
        assert fleet.read_client_model("a")["bn.mean"] == 1
        resource.prlimit(client.child.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        client.assert_success()
        fleet.assert_uninterrupted_result("a")


@pytest.mark.parametrize("offset_days", [-400, 400])
def test_deadlines_are_unaffected_when_wall_clock_jumps(tmp_path, mosquitto, offset_days):
    with FakeFleet(tmp_path, mosquitto.url, count=2, deadline_s=60) as fleet:
        clock_options = {"clock_jump_s": offset_days * 86_400}
        coordinator = fleet.start_coordinator(**clock_options)
        clients = [
            fleet.start_client("a", "--timeout", "60", **clock_options),
            fleet.start_client("b", train_s=1, **clock_options),
        ]
        for process in (*clients, coordinator):
            process.assert_success()
        fleet.assert_uninterrupted_result("a", "b")
        assert "timed out" not in coordinator.output


def test_follow_joins_extended_and_new_runs_and_calls_on_finish(tmp_path, mosquitto):
    call_log = tmp_path / "calls"
    with FakeFleet(tmp_path, mosquitto.url, count=1, min_clients=1) as fleet:
        client = fleet.start_client(
            "a", "--follow", "--on-finish", f'echo "$FEDBN_CLIENT_ID $FEDBN_RUN" >> {call_log}; false'
        )
        fleet.start_coordinator().assert_success()
        write_task(tmp_path, fleet.task.with_overrides(rounds={"count": 2}))
        fleet.start_coordinator().assert_success()
        fleet.assert_weights_match_contributors([["a"]] * 2)
        first_run_weights = fleet.read_global_weights()
        assert fleet.read_client_model("a")["bn.mean"] == 2

        fleet.start_coordinator("--new", "--init", "run:default").assert_success()
        assert fleet.read_global_weights() == pytest.approx(2 * first_run_weights, abs=1e-5)
        wait_until(lambda: call_log.read_text() == "a default\n" * 3)
        client.wait_for_output("--on-finish command exited with status 1", count=3)
        assert len(list_store_directories(fleet.state_dir, "a", None)) == 2
        assert client.is_running


def test_finished_run_serves_late_joiner_and_rejects_changed_task(tmp_path, mosquitto):
    with FakeFleet(tmp_path, mosquitto.url, min_clients=1) as fleet:
        fleet.start_client("a")
        fleet.start_coordinator().assert_success()
        restarted_coordinator = fleet.start_coordinator()
        fleet.start_client("late").assert_success()
        assert fleet.read_client_model("late")["w"].tobytes() == fleet.read_global_weights().tobytes()
        assert restarted_coordinator.is_running
        # Client a exited after saving its model, so it must not be listed as timed out.
        wait_until(lambda: get_client_states(fleet) == [("late", "done")])
        restarted_coordinator.kill()
        write_task(tmp_path, fleet.task.with_overrides(train={"lr": 1}))
        assert "cannot resume run 'default': train.lr" in fleet.start_coordinator().assert_failure()


def test_client_status_is_available_while_waiting_and_offline(tmp_path, mosquitto):
    with FakeFleet(tmp_path, mosquitto.url) as fleet:
        coordinator, client = fleet.start_coordinator(), fleet.start_client("a")
        client.wait_for_output("waiting for other devices: round 1 is waiting for 1 more device")
        status = fleet.get_client_status("a")
        assert (status["running"], status["state"], status["rounds_trained"]) == (True, "idle", 1)
        for process in (fleet.start_client("b"), client, coordinator):
            process.assert_success()
        mosquitto.kill()
        output = fleet.start("edge-client", "status", "--client-id", "a").assert_success()
        assert "finished, 3 of 3, 3 trained here" in output
        assert "not running" in output
        assert "accuracy 50.00%" in output
        reports = fleet.start("edge-client", "status", "--json").assert_success().splitlines()
        assert [json.loads(report)["client_id"] for report in reports] == ["a", "b"]
