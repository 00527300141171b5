"""Complete runs in real processes, through a provisioned Mosquitto and a NATS cluster."""

import shutil

from coordinator.provisioning.fleet import provision_fleet
from tests.support.brokers import NatsCluster
from tests.support.fake_fleet import FakeFleet
from tests.support.provisioned import ProvisionedMosquitto

MULTI_CHUNK_SIZE = 100_000


def test_provisioned_run_finishes_when_broker_restarts_to_revoke_client(tmp_path):
    with (
        ProvisionedMosquitto(tmp_path / "fleet", "pi-1", "pi-2", "pi-3") as broker,
        FakeFleet(tmp_path / "run", broker.url, size=MULTI_CHUNK_SIZE, count=4, min_clients=2) as fleet,
    ):
        revoked_credentials = shutil.copytree(broker.output_directory / "pi-3", tmp_path / "revoked")
        coordinator = fleet.start_coordinator("--credentials", broker.output_directory / "coordinator")
        client_options = {"train_s": 0.5, "hold": fleet.last_round_hold}
        clients = [
            fleet.start_client(name, "--credentials", broker.output_directory / name, **client_options)
            for name in ("pi-1", "pi-2")
        ]
        coordinator.wait_for_output("round 1/4")
        provision_fleet(broker.output_directory, [], revoke=["pi-3"])
        broker.restart()
        fleet.release_last_round()
        assert "is revoked" in fleet.start_client("pi-3", "--credentials", revoked_credentials).assert_failure()
        for process in (coordinator, *clients):
            assert process.assert_success().count("connected to") == 2
        fleet.assert_uninterrupted_result("pi-1", "pi-2")


def test_run_finishes_when_one_of_three_nats_nodes_is_killed(tmp_path):
    with (
        NatsCluster(tmp_path / "nats") as cluster,
        FakeFleet(tmp_path / "run", None, size=MULTI_CHUNK_SIZE, count=4, min_clients=3) as fleet,
    ):
        urls, client_options = cluster.urls, {"train_s": 0.5, "hold": fleet.last_round_hold}
        coordinator = fleet.start_coordinator("--broker", urls[1], "--broker", urls[2], url=urls[0])
        clients = [
            fleet.start_client(
                name, "--broker", urls[index - 2], "--broker", urls[index - 1], url=urls[index], **client_options
            )
            for index, name in enumerate(("pi-1", "pi-2", "pi-3"))
        ]
        coordinator.wait_for_output("round 1/4")
        lost_url = coordinator.wait_for_output(r"connected to (\S+)")
        cluster.nodes[urls.index(lost_url)].kill()
        fleet.release_last_round()
        for process in (coordinator, *clients):
            process.assert_success()
        assert coordinator.wait_for_output(r"connected to (\S+)", count=2) != lost_url
        fleet.assert_uninterrupted_result("pi-1", "pi-2", "pi-3")
