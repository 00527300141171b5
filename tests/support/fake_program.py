"""Runs the real commands with `FakeTrainer` instead of torch, so that a process starts in under a second.

    python -m tests.support.fake_program coordinator|client ARGUMENTS...

The environment variable FAKE_PROGRAM_CONFIG is a JSON object with these keys, of which only `size` is required:

    size          The number of shared weights
    frozen_size   The number of frozen weights
    validation    The validation accuracy of each round
    train_s       The duration of each training round
    raises        Whether training raises an exception
    clock_jump_s  An offset that is added to `time.time()` during every other half second
    kill          [checkpoint number, "before" | "during" | "after", marker path]: SIGKILL once, around that save
    hold          [round number, path]: training of that round blocks until the path exists
"""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from edge_client.data.datasets import ArrayDataset, DatasetSplits
from fedbn.manifest import Manifest
from fedbn.storage import checkpoints
from tests.support.fakes import FakeTrainer, make_fake_signature, make_frozen_values

CONFIG = json.loads(os.environ["FAKE_PROGRAM_CONFIG"])
FROZEN_SIZE = CONFIG.get("frozen_size", 0)


def kill_self_once(marker_path):
    with contextlib.suppress(FileExistsError):
        Path(marker_path).touch(exist_ok=False)
        os.kill(os.getpid(), signal.SIGKILL)


def inject_kill_around_save(checkpoint_number, kill_point, marker_path):
    original_atomic_write = checkpoints.atomic_write

    @contextlib.contextmanager
    def atomic_write(path):
        should_kill = path.name == f"state-{checkpoint_number:09}.safetensors" and not Path(marker_path).exists()
        if should_kill and kill_point == "before":
            kill_self_once(marker_path)
        with original_atomic_write(path) as temporary_path:
            yield temporary_path
            if should_kill and kill_point == "during":
                os.truncate(temporary_path, 100)
                kill_self_once(marker_path)
        if should_kill and kill_point == "after":
            kill_self_once(marker_path)

    checkpoints.atomic_write = atomic_write


def inject_clock_jumps(offset_s):
    original_time = time.time
    time.time = lambda: original_time() + offset_s * (int(2 * original_time()) % 2)


class TimedTrainer(FakeTrainer):
    data = DatasetSplits(ArrayDataset(np.zeros((1, 1, 8, 8), np.uint8), np.zeros(1, np.int64)))
    validation = None

    def train_round(self, round_number, shared_tensors, *, budget_s, on_step, **options):
        print(f"fake: training round {round_number}", flush=True)
        if CONFIG.get("raises"):
            raise RuntimeError("row 7 contains the secret value 4711")
        blocked_round, release_path = CONFIG.get("hold", (None, None))
        while round_number == blocked_round and not Path(release_path).exists() and on_step(0, 100):
            time.sleep(0.02)
        started_at = time.monotonic()
        while (elapsed_s := time.monotonic() - started_at) < min(CONFIG.get("train_s", 0), budget_s):
            if not on_step(int(100 * elapsed_s / CONFIG["train_s"]), 100):
                break
            time.sleep(0.02)
        result = super().train_round(round_number, shared_tensors, budget_s=budget_s, on_step=on_step, **options)
        if "validation" in CONFIG:
            result.metrics["validation_accuracy"] = CONFIG["validation"][round_number - 1]
        return result


def run_client():
    from edge_client import client
    from edge_client.cli.main import main

    def create_trainer(task, data, *, client_id, **_):
        return TimedTrainer(client_id, CONFIG["size"], FROZEN_SIZE)

    sys.modules["edge_client.training.trainer"] = SimpleNamespace(Trainer=create_trainer)
    sys.modules["edge_client.data.load"] = SimpleNamespace(load_data=lambda *_: TimedTrainer.data)
    client.import_module = lambda name: None  # disables the torch import in `_preload_torch_if_idle`
    main()


def run_coordinator():
    from coordinator.cli.main import main
    from coordinator.state import run_store

    def build_initial_weights(task, *_):
        pretrained = {"trunk": make_frozen_values(FROZEN_SIZE)} if FROZEN_SIZE else {}
        manifest = Manifest(task, make_fake_signature(CONFIG["size"], FROZEN_SIZE), pretrained)
        return manifest, {"w": np.zeros(CONFIG["size"], np.float32)}

    run_store.build_initial_weights = build_initial_weights
    main()


if __name__ == "__main__":
    if "kill" in CONFIG:
        inject_kill_around_save(*CONFIG["kill"])
    if "clock_jump_s" in CONFIG:
        inject_clock_jumps(CONFIG["clock_jump_s"])
    {"client": run_client, "coordinator": run_coordinator}[sys.argv.pop(1)]()
