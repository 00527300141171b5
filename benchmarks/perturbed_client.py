"""`edge-client` with the training steps replaced by `add_noise`. All other code is the production client."""

import os
from typing import Any

from benchmarks.perturbation import add_noise
from edge_client.cli.main import main
from edge_client.training.trainer import Trainer, TrainResult
from fedbn.tensors import Tensors


def perturb_round(trainer: Trainer, round_number: int, shared_tensors: Tensors, **_: Any) -> TrainResult:
    trainer.load_tensors(shared_tensors)
    tensors = trainer.get_tensors()
    add_noise((tensors[name] for name in shared_tensors), os.environ["FEDBN_CLIENT_ID"], round_number)
    return TrainResult(len(trainer.data.train), step_count=20, loss=0.0, metrics={}, extra_tensors={})


if __name__ == "__main__":
    Trainer.train_round = perturb_round  # type: ignore[assignment]
    main()
