"""FedBN in Flower, following its documentation and its FedBN baseline. Runs in Flower's virtual environment.

    python -m benchmarks.flower.nodes JOB_DIRECTORY server|CLIENT_ID PORT

The server never imports torch, there is no evaluation between rounds, and no checkpoint is saved.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.common import Context, ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg


class TimedFedAvg(FedAvg):
    """FedAvg that writes the round durations to `rounds.json`, and evaluates only after the last round."""

    def __init__(self, job_directory: Path, job: dict[str, Any]) -> None:
        with np.load(job_directory / "initial_weights.npz") as initial_weights:
            initial_parameters = ndarrays_to_parameters([initial_weights[name] for name in job["shared_names"]])
        client_count = len(job["data_paths"])
        super().__init__(
            min_fit_clients=client_count,
            min_available_clients=client_count,
            initial_parameters=initial_parameters,
            on_fit_config_fn=lambda round_number: {"round_number": round_number},
            accept_failures=False,
        )
        self.job_directory, self.job, self.round_timestamps = job_directory, job, [time.monotonic()]

    def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> Any:
        assert not failures, failures
        aggregate = super().aggregate_fit(server_round, results, failures)
        self.round_timestamps.append(time.monotonic())
        if server_round == self.job["round_count"]:
            (self.job_directory / "rounds.json").write_text(json.dumps(np.diff(self.round_timestamps).tolist()))
        return aggregate

    def configure_evaluate(self, server_round: int, *args: Any, **kwargs: Any) -> Any:
        should_evaluate = server_round == self.job["round_count"] and not self.job["is_perturbed"]
        return super().configure_evaluate(server_round, *args, **kwargs) if should_evaluate else []


def read_job(job_directory: Path) -> dict[str, Any]:
    return json.loads((job_directory / "job.json").read_text())


def create_client(job_directory: Path, client_id: str) -> NumPyClient:
    from benchmarks.flower.client import FlowerClient

    return FlowerClient(job_directory, read_job(job_directory), client_id)


def create_server_components(context: Context) -> ServerAppComponents:
    job_directory = Path(context.run_config["job_directory"])
    job = read_job(job_directory)
    return ServerAppComponents(strategy=TimedFedAvg(job_directory, job), config=ServerConfig(job["round_count"]))


server_app = ServerApp(server_fn=create_server_components)
client_app = ClientApp(
    lambda context: create_client(Path(context.run_config["job_directory"]), context.node_config["id"]).to_client()
)


def main(job_directory: Path, role: str, address: str) -> None:
    if role == "server":
        from flwr.compat.server.app import start_server

        job = read_job(job_directory)
        strategy = TimedFedAvg(job_directory, job)
        start_server(server_address=address, strategy=strategy, config=ServerConfig(job["round_count"]))
    else:
        from flwr.compat.client.app import start_client

        start_client(server_address=address, client=create_client(job_directory, role).to_client(), insecure=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], f"127.0.0.1:{sys.argv[3]}")
