"""Real coordinator and client processes that train the fake model, and assertions on their result."""

import json
from pathlib import Path

import numpy as np

from coordinator.monitoring.history import read_contributions
from coordinator.state.paths import find_latest_run_directory
from edge_client.state.stored_model import read_stored_model
from fedbn.storage.checkpoints import CheckpointManager
from tests.support.fakes import get_expected_delta, get_sample_count, make_fake_task
from tests.support.processes import Processes
from tests.support.tasks import write_task

REPOSITORY_ROOT = Path(__file__).parents[2]


class FakeFleet(Processes):
    def __init__(self, directory, url, *, size=300, codec="lossless", **rounds):
        super().__init__(directory)
        self.url, self.size = url, size
        self.directory.mkdir(parents=True, exist_ok=True)
        self.task = make_fake_task(codec=codec, **{"count": 3, "silence_s": 5} | rounds)
        self.task_file = write_task(self.directory, self.task)

    @property
    def run_directory(self):
        return find_latest_run_directory(self.state_dir, "default")

    @property
    def last_round_hold(self):
        """The `hold` value that blocks a client's last round until `release_last_round` is called."""
        return self.task.rounds.count, self.directory / "released"

    def start_coordinator(self, *arguments, url=None, **config):
        serve_arguments = ["serve", self.task_file, "--broker", url or self.url]
        return self._start_fake_program("coordinator", *serve_arguments, *arguments, **config)

    def start_client(self, client_id, *arguments, url=None, **config):
        join_arguments = ["join", "--client-id", client_id, "--data", self.task_file, "--broker", url or self.url]
        if self.task.rounds.min_clients == 1:
            join_arguments.append("--allow-plain-updates")
        return self._start_fake_program("client", *join_arguments, *arguments, **config)

    def release_last_round(self):
        _, release_file = self.last_round_hold
        release_file.touch()

    def read_global_weights(self):
        tensors, _ = CheckpointManager(self.run_directory).load()
        return tensors["weights/w"]

    def read_client_model(self, client_id):
        return read_stored_model(self.state_dir, client_id).tensors

    def read_contributor_ids(self):
        """Return, for each round in order, the sorted ids of the clients whose updates were aggregated."""
        ids_by_round = {}
        for row in read_contributions(self.run_directory):
            ids_by_round.setdefault(row["round"], []).append(row["client_id"])
        return [sorted(client_ids) for _, client_ids in sorted(ids_by_round.items())]

    def assert_weights_match_contributors(self, contributor_ids):
        """Assert that the global weights are the sum, over rounds, of the weighted mean delta of `contributor_ids`."""
        expected = sum(
            np.average(
                [get_expected_delta(client_id, round_number, self.size) for client_id in client_ids],
                axis=0,
                weights=list(map(get_sample_count, client_ids)),
            )
            for round_number, client_ids in enumerate(contributor_ids, 1)
        )
        np.testing.assert_allclose(self.read_global_weights(), expected, atol=1e-4)

    def assert_uninterrupted_result(self, *client_ids):
        """Assert that each client was aggregated once per round, kept its local state and has the final weights."""
        round_count = self.task.rounds.count
        self.assert_weights_match_contributors([client_ids] * round_count)
        for client_id in client_ids:
            model = self.read_client_model(client_id)
            assert model["bn.mean"] == round_count
            assert model["w"].tobytes() == self.read_global_weights().tobytes()

    def _start_fake_program(self, *arguments, env=None, **config):
        env = {"FAKE_PROGRAM_CONFIG": json.dumps({"size": self.size, **config}, default=str), **(env or {})}
        return self.start("python", "-m", "tests.support.fake_program", *arguments, env=env, cwd=REPOSITORY_ROOT)
