"""Factories for the status and history records that monitoring displays."""

from msgspec.structs import replace

from coordinator.monitoring.schema import ClientStatus, RunStatus
from coordinator.state.paths import get_runs_directory
from coordinator.state.records import ClientRoundRecord, RoundRecord
from fedbn.storage.paths import get_next_numbered_directory


def make_run_directory(state_dir):
    """Create and return the directory of the run "birds" in `state_dir`."""
    directory = get_next_numbered_directory(get_runs_directory(state_dir, "birds"), "c0ffee")
    directory.mkdir(parents=True)
    return directory


def make_client_status(client_id, **overrides):
    default_status = ClientStatus(
        client_id=client_id,
        state="training",
        progress=0.4,
        board="raspberry-pi-4",
        temperature_c=61.2,
        undervoltage=False,
        sample_count=1200,
        metrics={"accuracy": 91.25, "loss": 0.3},
        bytes_up=1_500_000,
        bytes_down=42_000,
        last_error=None,
        last_seen_age_s=1.0,
    )
    return replace(default_status, **overrides)


def make_run_status(*clients, **overrides):
    default_status = RunStatus(
        name="birds",
        run_id="c0ffee",
        method="fedbn",
        rounds_done=2,
        rounds_total=30,
        quorum=2,
        update_count=1,
        pending_ids=[client.client_id for client in clients if client.state == "training"],
        deadline_remaining_s=45.0,
        run_remaining_s=600.0,
        clients=list(clients),
        broker_error=None,
    )
    return replace(default_status, **overrides)


def make_round_record(round_number, **metrics_by_client):
    """Return a round in which each client has 100 samples, uploaded 10 bytes and downloaded 20."""
    client_count = len(metrics_by_client)
    client_records = [
        ClientRoundRecord(client_id, 100, 1 / client_count, metrics, 10, 20)
        for client_id, metrics in metrics_by_client.items()
    ]
    return RoundRecord(round_number, 1.5, 10 * client_count, 20 * client_count, client_records)
