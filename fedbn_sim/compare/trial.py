"""A trial: one simulated run of one method variant with one seed."""

from dataclasses import dataclass, field

import numpy as np

from edge_client.data.datasets import BatchDataset, DatasetSplits, select_subset
from edge_client.training.schedule import get_steps_per_round
from edge_client.training.trainer import Trainer
from fedbn.errors import FedbnError
from fedbn.task import Task
from fedbn.tensors import Tensors
from fedbn_sim.compare.clients import ClientSplits, concatenate_clients
from fedbn_sim.compare.covariate_shift import CovariateShift, get_first_layer_stds, measure_covariate_shift
from fedbn_sim.compare.variants import CENTRALIZED, MethodVariant
from fedbn_sim.simulator import TrainerFactory, limit_to_one_thread, run_simulation

_CURVE_POINT_COUNT = 8
_CURVE_TOTAL_ROWS = 1000
_MIN_CURVE_ROWS_PER_CLIENT = 20


@dataclass(frozen=True)
class Trial:
    """The arguments of one run. `record_curves` adds the evaluations during training that the HTML report plots."""

    variant: MethodVariant
    seed: int
    metric_name: str
    record_curves: bool = False
    model: str | None = None
    init: str | None = None


@dataclass
class TrialResult:
    """The measurements of one trial. String keys are client ids, and integer keys are round numbers."""

    test_metrics: dict[str, float] = field(default_factory=dict)
    validation_metrics: dict[str, float] = field(default_factory=dict)
    bytes_up: float = 0  # total over the run, averaged over clients
    bytes_down: float = 0
    shares_norm: bool = False
    learning_curve: dict[int, float] = field(default_factory=dict)
    covariate_shifts: dict[int, CovariateShift] = field(default_factory=dict)
    first_layer_stds: dict[str, list[float]] = field(default_factory=dict)
    error: str | None = None


def run_trial(trial: Trial, clients: dict[str, ClientSplits], trainer_factory: TrainerFactory = Trainer) -> TrialResult:
    """Run `trial` on `clients`. If the method rejects the model or diverges, the result has only `error` set."""
    try:
        return _simulate_trial(trial, clients, trainer_factory)
    except FedbnError as error:
        return TrialResult(error=str(error))


def _simulate_trial(trial: Trial, clients: dict[str, ClientSplits], trainer_factory: TrainerFactory) -> TrialResult:
    task = trial.variant.task.with_overrides(seed=trial.seed)
    data = {client_id: DatasetSplits(client.train, client.test) for client_id, client in clients.items()}
    if is_centralized := trial.variant.is_centralized:
        task, data = _match_total_step_count(task, clients), {CENTRALIZED: concatenate_clients(clients)}
    result = TrialResult()
    curve_rounds = set(np.linspace(1, task.rounds.count, _CURVE_POINT_COUNT).round()) if trial.record_curves else set()

    def record_curve_point(round_number: int, trainers: dict[str, Trainer], shared_tensors: Tensors) -> None:
        if round_number not in curve_rounds:
            return
        if not is_centralized:
            _record_covariate_shift(result, round_number, trainers)
        metric_values = []
        for client_id, client in clients.items():
            trainer = trainers[CENTRALIZED if is_centralized else client_id]
            with trainer.preview_final_model(shared_tensors):
                metrics = trainer.evaluate(_sample_curve_rows(client.test, len(clients)))
            metric_values.append(metrics.get(trial.metric_name, np.nan))
        if np.isfinite(metric_values).all():
            result.learning_curve[round_number] = float(np.mean(metric_values))

    # Trials run in parallel. One thread each makes the result independent of the number of parallel jobs.
    simulation = run_simulation(
        task,
        data,
        model=trial.model,
        init=trial.init,
        on_round=record_curve_point,
        trainer_factory=limit_to_one_thread(trainer_factory),
    )

    for client_id, client in clients.items():
        trainer = simulation.trainers[CENTRALIZED if is_centralized else client_id]
        test_metrics = trainer.evaluate(client.test) if is_centralized else simulation.metrics[client_id]
        result.test_metrics[client_id] = _get_metric(test_metrics, trial.metric_name)
        if client.validation is not None:
            result.validation_metrics[client_id] = _get_metric(trainer.evaluate(client.validation), trial.metric_name)
    shared_layout = [tensor for tensor in trainer.signature if trainer.method.is_shared(tensor)]
    result.shares_norm = any(tensor.is_norm_state for tensor in shared_layout)
    if shared_layout:  # local training needs no network, so its simulated control messages are not counted
        result.bytes_up = float(np.mean(list(simulation.bytes_up.values())))
        result.bytes_down = float(np.mean(list(simulation.bytes_down.values())))
    return result


def _record_covariate_shift(result: TrialResult, round_number: int, trainers: dict[str, Trainer]) -> None:
    signature = next(iter(trainers.values())).signature
    models = {client_id: trainer.get_tensors() for client_id, trainer in trainers.items()}
    result.covariate_shifts[round_number] = measure_covariate_shift(signature, list(models.values()))
    result.first_layer_stds = {client_id: get_first_layer_stds(signature, model) for client_id, model in models.items()}


def _match_total_step_count(task: Task, clients: dict[str, ClientSplits]) -> Task:
    """Return `task` with the steps per round fixed at the sum over all `clients`."""
    hyperparameters = task.hyperparameters
    step_count = sum(
        get_steps_per_round(hyperparameters, len(client.train), hyperparameters.batch_size)
        for client in clients.values()
    )
    return task.with_overrides(train={"min_steps": step_count, "max_steps": step_count})


def _sample_curve_rows(dataset: BatchDataset, client_count: int) -> BatchDataset:
    """Return the fixed random subset of `dataset` on which the learning curve is evaluated."""
    row_count = max(_CURVE_TOTAL_ROWS // client_count, _MIN_CURVE_ROWS_PER_CLIENT)
    return select_subset(dataset, np.random.default_rng(0).permutation(len(dataset))[:row_count])


def _get_metric(metrics: dict[str, float], metric_name: str) -> float:
    if metric_name not in metrics:
        raise FedbnError(
            f"metric {metric_name!r} is missing or non-finite: lower train.lr, or choose --score from "
            f"{', '.join(metrics)}"
        )
    return metrics[metric_name]
