"""`join`: validates a client's arguments, and runs the client until its final model is saved."""

from __future__ import annotations

import logging
import re
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from edge_client.data_source import DataSource
from edge_client.monitoring.progress import ProgressReporter
from edge_client.rounds.outbox import Outbox
from edge_client.rounds.privacy_budget import PrivacyBudget
from edge_client.rounds.state_machine import ClientStateMachine
from edge_client.rounds.sum_ledger import SqliteSumLedger
from edge_client.rounds.worker import Worker
from edge_client.runner import ClientRunner
from edge_client.state.backends import FileStorage
from edge_client.state.metadata import SourcePaths
from edge_client.state.model_versions import ModelVersions
from edge_client.state.paths import (
    get_cache_directory,
    get_lock_path,
    get_privacy_ledger_path,
    get_status_file,
    get_store_directory,
    get_sum_ledger_path,
    list_store_directories,
)
from edge_client.state.privacy_ledger import PrivacyLedger
from fedbn.allocator import raise_mmap_threshold
from fedbn.broker.settings import BrokerSettings
from fedbn.errors import FedbnError, ModelError, require_modules
from fedbn.identifiers import DEFAULT_RUN, validate_name
from fedbn.privacy.identity import load_identity
from fedbn.storage.atomic import acquire_write_lock
from fedbn.storage.paths import get_default_state_dir
from fedbn.task import Task
from firmware_profiles.detect import resolve_profile
from firmware_profiles.governor import ThermalGovernor
from firmware_profiles.profile import Profile

if TYPE_CHECKING:
    from edge_client.training.trainer import Trainer
    from fedbn.model_factory import ModelSource

logger = logging.getLogger(__name__)

FinishCallback = Callable[[str, dict[str, float]], None]

_TORCH_PRELOAD_DELAY_S = 0.3
_FOLLOW_INTERVAL_S = 1.0


@dataclass(frozen=True)
class ClientConfig:
    """The arguments of `join`, validated and with their defaults resolved."""

    broker: BrokerSettings
    client_id: str
    run_name: str
    data: Any
    model: ModelSource
    sources: SourcePaths
    profile: Profile
    share_norm: bool
    allow_plain_updates: bool
    max_epsilon: float | None
    timeout_s: float | None
    state_dir: Path
    follow: bool


def join(
    broker: BrokerSettings | str,
    data: Any,
    *,
    client_id: str | None = None,
    run: str = DEFAULT_RUN,
    model: ModelSource = None,
    profile: str | Path | None = None,
    share_norm: bool = False,
    allow_plain_updates: bool = False,
    max_epsilon: float | None = None,
    timeout: float | None = None,
    state_dir: str | Path | None = None,
    follow: bool = False,
    on_finish: FinishCallback | None = None,
) -> dict[str, float]:
    """Join or resume the run named `run`, as `edge-client join` does, and return the final model's metrics.

    `data` is a path, a torch `Dataset` of (input, target), or a (train, test) pair of datasets. `on_finish` is called
    with the client id and the metrics after each run. With `follow`, this function never returns: it also refits the
    model, and calls `on_finish` again, whenever the files of `data` change.
    """
    require_modules("train", "torch")
    broker_settings = BrokerSettings(urls=(broker,)) if isinstance(broker, str) else broker
    config = ClientConfig(
        broker=broker_settings,
        client_id=_resolve_client_id(client_id, broker_settings),
        run_name=validate_name(run, "run name"),
        data=data,
        model=model,
        sources=_resolve_source_paths(data, model),
        profile=resolve_profile(profile),
        share_norm=share_norm,
        allow_plain_updates=allow_plain_updates,
        max_epsilon=max_epsilon,
        timeout_s=timeout,
        state_dir=Path(state_dir or get_default_state_dir()),
        follow=follow,
    )
    raise_mmap_threshold()
    metrics = _run_client(config, on_finish)
    logger.info("the run is finished; export this device's model with: fedbn-export --client-id %s", config.client_id)
    if on_finish:
        on_finish(config.client_id, metrics)
    return metrics


def _run_client(config: ClientConfig, on_finish: FinishCallback | None) -> dict[str, float]:
    """Return the final metrics when the run finishes. With `config.follow`, call `on_finish` and continue instead."""
    reporter = ProgressReporter(get_status_file(config.state_dir, config.client_id, config.run_name))
    cache_directory = get_cache_directory(config.state_dir, config.client_id)
    data_source = DataSource(config.data, cache_directory, config.profile.memory_budget_mib)
    runner = _create_runner(config, data_source, reporter)
    lock_path = get_lock_path(config.state_dir, config.client_id, config.run_name)
    with acquire_write_lock(lock_path, f"a device with the id '{config.client_id}'"), reporter.start_reporting():
        logger.info("joining the run '%s' as %s", config.run_name, config.client_id)
        try:
            with runner.connect():
                _preload_torch_if_idle(runner)
                if config.follow:
                    _follow_runs(runner, data_source, config.client_id, on_finish)
                runner.run_jobs_until(ClientStateMachine.can_exit)
                return runner.state_machine.worker_state.metrics
        except FedbnError as error:
            reporter.record_error(error)
            raise
        finally:
            reporter.write_status(runner.state_machine)


def _create_runner(config: ClientConfig, data_source: DataSource, reporter: ProgressReporter) -> ClientRunner:
    state_dir, client_id, run_name = config.state_dir, config.client_id, config.run_name
    identity = load_identity(config.broker, client_id)
    sum_ledger = SqliteSumLedger(get_sum_ledger_path(state_dir, client_id))
    worker = Worker(
        lambda run_id: FileStorage(get_store_directory(state_dir, client_id, run_name, run_id)),
        partial(_create_trainer, config, data_source),
        Outbox(client_id, config.allow_plain_updates, identity, sum_ledger),
        share_norm=config.share_norm,
        sources=config.sources,
        load_content=lambda task: data_source.load_content(task.data),
        versions=ModelVersions(state_dir, client_id),
        privacy_budget=PrivacyBudget(PrivacyLedger(get_privacy_ledger_path(state_dir, client_id)), config.max_epsilon),
    )
    return ClientRunner(
        config.broker,
        run_name,
        client_id,
        worker,
        ThermalGovernor(config.profile),
        reporter,
        identity=identity,
        is_following=config.follow,
        retry_forever=config.follow or bool(list_store_directories(state_dir, client_id, run_name)),
        timeout_s=config.timeout_s,
    )


def _create_trainer(config: ClientConfig, data_source: DataSource, task: Task) -> Trainer:
    if task.model.is_custom and config.model is None:
        raise ModelError(
            f"the task uses a custom model ({task.model.name!r:.80}), and code is never downloaded: "
            "copy its file to this device and pass --model FILE.py:FUNCTION"
        )
    from edge_client.training.trainer import Trainer

    assert data_source.splits is not None
    return Trainer(
        task,
        data_source.splits,
        client_id=config.client_id,
        model=config.model,
        profile=config.profile,
        cache_directory=data_source.cache_directory,
    )


def _preload_torch_if_idle(runner: ClientRunner) -> None:
    """Import torch, which takes many seconds on a board, unless a directive arrives within `_TORCH_PRELOAD_DELAY_S`.

    The delay lets an immediate refusal from the coordinator be reported before the import starts.
    """
    deadline = time.monotonic() + _TORCH_PRELOAD_DELAY_S
    runner.run_jobs_until(lambda state_machine, now: state_machine.directive is not None or now >= deadline)
    if runner.state_machine.directive is None:
        import_module("torch")


def _follow_runs(
    runner: ClientRunner, data_source: DataSource, client_id: str, on_finish: FinishCallback | None
) -> NoReturn:
    """Execute jobs indefinitely. Calls `on_finish` once for each final model, and reloads the data when it changes."""
    reported_model_id = ""
    while True:
        _wait_for_final_model(runner, reported_model_id, time.monotonic() + _FOLLOW_INTERVAL_S)
        worker_state = runner.state_machine.worker_state
        if runner.state_machine.activity != "done":
            continue
        if worker_state.final_model_id != reported_model_id:
            reported_model_id = worker_state.final_model_id
            try:
                if on_finish:
                    on_finish(client_id, worker_state.metrics)
            except FedbnError as error:  # a failing callback must not stop an unattended client
                logger.warning("%s", error)
        elif data_source.poll_for_change():
            runner.reload_data()


def _wait_for_final_model(runner: ClientRunner, previous_model_id: str, deadline: float) -> None:
    """Execute jobs until a final model other than `previous_model_id` is saved, or until `deadline`."""

    def should_stop(state_machine: ClientStateMachine, now: float) -> bool:
        is_new_model = state_machine.worker_state.final_model_id != previous_model_id
        return now >= deadline or (is_new_model and state_machine.activity == "done")

    runner.run_jobs_until(should_stop)


def _resolve_client_id(requested_id: str | None, broker: BrokerSettings) -> str:
    """Return the client certificate's id, else `requested_id`, else the sanitized host name."""
    certificate_id = broker.read_client_id()
    if certificate_id and requested_id not in (None, certificate_id):
        raise FedbnError(f"the certificate is for '{certificate_id}', not '{requested_id}': omit --client-id")
    host_name = re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0])[:64]
    return validate_name(certificate_id or (host_name if requested_id is None else requested_id), "client id")


def _resolve_source_paths(data: object, model: object) -> SourcePaths:
    data_path = model_source = None
    if isinstance(data, str | Path):
        if not Path(data).exists():
            raise FedbnError(f"{data} does not exist: pass a directory, a CSV file or an .npz file as --data")
        data_path = str(Path(data).resolve())
    if isinstance(model, str | Path):
        model_source = str(Path(model).absolute())
    return SourcePaths(data_path, model_source)
