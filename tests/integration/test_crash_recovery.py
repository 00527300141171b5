"""Recovery of coordinator and client processes from signals and errors, over Mosquitto."""

import json
import signal

import psutil
import pytest

from fedbn.protocol import Directive, Status, Update, decode_message, encode_message
from fedbn.storage.checkpoints import CheckpointManager
from fedbn.transfer import Blob
from tests.support.fake_fleet import FakeFleet
from tests.support.mqtt_client import MqttTestClient
from tests.support.tcp_proxy import TcpProxy
from tests.support.waiting import wait_until


@pytest.mark.parametrize("kill_point", ["training", "before", "during", "after", "upload"])
def test_round_closes_on_quorum_and_client_resumes_local_state_when_client_is_killed(tmp_path, mosquitto, kill_point):
    with (
        FakeFleet(tmp_path, mosquitto.url, size=50_000, count=4, min_clients=2, silence_s=3) as fleet,
        TcpProxy(mosquitto.port, 400_000) as proxy,
    ):
        is_killed_at_save = kill_point in ("before", "during", "after")
        kill_options = {"kill": [2, kill_point, tmp_path / "killed"]} if is_killed_at_save else {}
        crashed_client = fleet.start_client("crashed", url=proxy.url, train_s=0.5, **kill_options)
        other_clients = [fleet.start_client(client_id, train_s=0.5) for client_id in "ab"]
        for client in (crashed_client, *other_clients):
            client.wait_for_output("connected to")
        coordinator = fleet.start_coordinator("--stay")
        if kill_point == "training":
            crashed_client.wait_for_output("fake: training round 2")
        elif kill_point == "upload":
            wait_until(lambda: proxy.bytes_up > 220_000)
            proxy.disconnect()  # otherwise the kernel delivers the killed process's send buffer
        assert (crashed_client.wait() if is_killed_at_save else crashed_client.kill()) == -signal.SIGKILL
        coordinator.wait_for_output("round 2/4: 2 devices")
        committed_round_count = fleet.get_client_status("crashed")["rounds_trained"]
        assert committed_round_count == (2 if kill_point in ("after", "upload") else 1)
        assert fleet.read_client_model("crashed")["bn.mean"] == committed_round_count

        initial_round_count = crashed_client.output.count("fake: training")
        proxy.reconnect()
        crashed_client.start()
        for client in (crashed_client, *other_clients):
            client.assert_success()
        model = fleet.read_client_model("crashed")
        resumed_round_count = crashed_client.output.count("fake: training") - initial_round_count
        assert model["bn.mean"] == committed_round_count + resumed_round_count
        assert model["w"].tobytes() == fleet.read_global_weights().tobytes()
        fleet.assert_weights_match_contributors(fleet.read_contributor_ids())


@pytest.mark.parametrize("kill_point", ["before", "during", "after"])
@pytest.mark.parametrize("round_number", [0, 1, 2])
def test_coordinator_reaches_same_weights_when_killed_around_checkpoint(tmp_path, mosquitto, round_number, kill_point):
    with FakeFleet(tmp_path, mosquitto.url, count=2) as fleet:
        clients = [fleet.start_client(client_id) for client_id in "ab"]
        coordinator = fleet.start_coordinator(kill=[round_number + 1, kill_point, tmp_path / "killed"])
        assert coordinator.wait() == -signal.SIGKILL
        coordinator.start()
        for client in clients:
            client.assert_success()
        fleet.assert_uninterrupted_result("a", "b")
        assert fleet.read_contributor_ids() == [["a", "b"]] * 2
        assert not list(fleet.run_directory.glob(".*"))


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_coordinator_and_client_exit_cleanly_and_resume_when_signaled(tmp_path, mosquitto, signal_number):
    with FakeFleet(tmp_path, mosquitto.url, min_clients=1) as fleet:
        coordinator, client = fleet.start_coordinator(), fleet.start_client("a", train_s=1)
        client.wait_for_output("fake: training round 2")
        for process in (client, coordinator):
            assert process.kill(signal_number) == 128 + signal_number
            process.start()
        client.assert_success()
        coordinator.assert_success()
        fleet.assert_uninterrupted_result("a")


def test_slow_client_contributes_within_time_budget(tmp_path, mosquitto):
    with FakeFleet(tmp_path, mosquitto.url, count=2, min_clients=2, deadline_s=5) as fleet:
        clients = [
            fleet.start_client("a", train_s=1),
            fleet.start_client("b", train_s=1),
            fleet.start_client("slow", train_s=10),
        ]
        for client in clients:
            client.wait_for_output("connected to")
        fleet.start_coordinator().assert_success()
        fleet.assert_uninterrupted_result("a", "b", "slow")


def test_coordinator_reports_error_code_without_error_text_when_clients_raise(tmp_path, mosquitto):
    with FakeFleet(tmp_path, mosquitto.url) as fleet:
        coordinator = fleet.start_coordinator()
        for client in [fleet.start_client(client_id, raises=True) for client_id in "ab"]:
            assert "RuntimeError: row 7 contains the secret value 4711" in client.assert_failure()
        coordinator.wait_for_output("a: training raised an error")
        coordinator.wait_for_output("b: training raised an error")
        coordinator.wait_for_output("round 1 is waiting for 2 more devices")
        report = fleet.start("fedbn-coordinator", "status", "--json").assert_success()
        assert [status["state"] for status in json.loads(report)["devices"]] == ["failed", "failed"]
        assert "4711" not in coordinator.output + report


def test_memory_and_disk_usage_stay_bounded_when_uploads_are_abandoned(tmp_path, mosquitto):
    round_options = {"count": 200, "min_clients": 1, "deadline_s": 0.04}
    with (
        FakeFleet(tmp_path, mosquitto.url, size=200_000, codec="compact", **round_options) as fleet,
        MqttTestClient(mosquitto.url, topics=["fedbn/default/to/stalled"]) as stalled_client,
    ):
        stalled_client.wait_for_connect()
        coordinator, client = fleet.start_coordinator("--stay"), fleet.start_client("a", "--follow", train_s=0.02)
        coordinator.wait_for_output("connected to")
        descriptor = Blob.from_bytes(bytes(700_000)).descriptor
        sequence, version, rss_history, abandoned_count = 1, -1, [], 0
        status_fields = {"nonce": "1", "activity": "idle"}
        stalled_client.publish(
            "fedbn/default/from/stalled", encode_message(Status(run_id="", sequence=0, **status_fields))
        )
        while version < 200:
            message = decode_message(stalled_client.wait_for_payload())
            abandoned_count += not isinstance(message, Directive)
            if isinstance(message, Directive) and message.version > version:
                version, sequence = message.version, sequence + 1
                update = Update(
                    descriptor=descriptor, base_fingerprint=message.weights_fingerprint, sample_count=1, step_count=1
                )
                status = Status(run_id=message.run_id, sequence=sequence, update=update, **status_fields)
                stalled_client.publish("fedbn/default/from/stalled", encode_message(status))
                rss_history.append(
                    [psutil.Process(process.child.pid).memory_info().rss for process in (coordinator, client)]
                )
        client.wait_for_output("saved the final model")
        assert abandoned_count > 100
        for initial_rss, final_rss in zip(rss_history[80], rss_history[-1], strict=True):
            assert final_rss - initial_rss < 8 << 20  # leaked uploads would add 80 MB
        stored_bytes = sum(path.stat().st_size for path in fleet.state_dir.rglob("*.safetensors"))
        assert stored_bytes < 8 * 800_000
        assert len(CheckpointManager(fleet.run_directory).list_files()) == 2
