"""`serve --ray` on a two-node cluster whose head has no CPU, so that only the worker node can unmask a sum."""

import pytest

from coordinator.aggregation.unmasking import open_unmasker
from fedbn.errors import FedbnError
from tests.support.fake_fleet import FakeFleet
from tests.support.ray_cluster import RayCluster

CLIENT_IDS = ("a", "b", "c")
FLEET_OPTIONS = {"size": 100_000, "codec": "compact", "count": 2, "min_clients": 3}


def test_final_weights_equal_in_process_ones_when_node_is_killed_during_round(tmp_path, mosquitto):
    with FakeFleet(tmp_path / "ray", mosquitto.url, **FLEET_OPTIONS) as fleet, RayCluster(fleet, 0) as cluster:
        coordinator = fleet.start_coordinator("--ray", cluster.address, env=cluster.env)
        clients = [fleet.start_client(client_id, hold=fleet.last_round_hold) for client_id in CLIENT_IDS]
        coordinator.wait_for_output("round 1/2")
        cluster.kill_worker_node()
        fleet.release_last_round()
        coordinator.wait_for_output("round 2.* waiting for its sums to be unmasked")
        cluster.restart_worker_node()
        for process in (coordinator, *clients):
            process.assert_success()
    with FakeFleet(tmp_path / "local", mosquitto.url, **FLEET_OPTIONS) as local_fleet:
        for process in [local_fleet.start_coordinator(), *map(local_fleet.start_client, CLIENT_IDS)]:
            process.assert_success()
    assert fleet.read_contributor_ids() == [list(CLIENT_IDS)] * 2
    assert fleet.read_global_weights().tobytes() == local_fleet.read_global_weights().tobytes()


def test_address_that_would_start_cluster_is_rejected(monkeypatch):
    monkeypatch.delattr("coordinator.aggregation.unmasking.connect_to_ray")
    with pytest.raises(FedbnError, match="expects the address of a running cluster"), open_unmasker("local"):
        pass
