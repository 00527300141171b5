"""Starts, resumes and extends a run in the state directory."""

from __future__ import annotations

import logging
import reprlib
import secrets
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coordinator.state.checkpoint import from_checkpoint, load_frozen_blob, save_frozen_blob, to_checkpoint
from coordinator.state.initial_weights import build_initial_weights
from coordinator.state.paths import find_latest_run_directory, get_runs_directory
from coordinator.state.server_state import ServerState
from fedbn.errors import FedbnError
from fedbn.formatting import format_truncated_list
from fedbn.manifest import Manifest
from fedbn.storage.checkpoints import CheckpointManager
from fedbn.storage.paths import get_next_numbered_directory
from fedbn.task import Task
from fedbn.tensors import Tensors

if TYPE_CHECKING:
    from fedbn.model_factory import ModelSource

logger = logging.getLogger(__name__)

_INIT_RUN_PREFIX = "run:"
_MAX_LISTED_CHANGES = 3


def resume_run(state_dir: Path, task: Task) -> tuple[CheckpointManager, ServerState] | None:
    """Load the latest run named `task.name`, or return None if there is none.

    `task` may differ from the saved task only in its `[rounds]` table and in `privacy.secure_aggregation`.
    It may also raise `privacy.epsilon`. A higher `rounds.count` extends a finished run.
    """
    run = _load_run(state_dir, task.name)
    if run is None:
        return None
    checkpoints, state = run
    task = task.with_overrides(data={"decoder_version": state.manifest.task.data.decoder_version})
    task = _keep_method_schedule(task, state.manifest)
    saved_config, config = state.manifest.task.model_dump(), task.model_dump()
    privacy = config["privacy"] | {"secure_aggregation": saved_config["privacy"]["secure_aggregation"]}
    epsilon, saved_epsilon = task.privacy.epsilon, state.manifest.task.privacy.epsilon
    if is_epsilon_raised := epsilon is not None and saved_epsilon is not None and epsilon > saved_epsilon:
        privacy["epsilon"] = saved_epsilon
    if changes := list(
        _describe_changes(config | {"rounds": saved_config["rounds"], "privacy": privacy}, saved_config)
    ):
        raise FedbnError(
            f"cannot resume run {task.name!r}: {format_truncated_list(changes, _MAX_LISTED_CHANGES)}; "
            "restore the task file, or pass --new to start a new run (the saved run is kept)"
        )
    is_count_changed = task.rounds.count != state.manifest.task.rounds.count
    if is_count_changed and task.rounds.count < state.metadata.version:
        raise FedbnError(
            f"cannot resume run {task.name!r}: rounds.count is {task.rounds.count}, but {state.metadata.version} "
            "rounds are already complete; raise rounds.count, or pass --new"
        )
    if is_count_changed and state.is_finished and epsilon is not None and not is_epsilon_raised:
        raise FedbnError(
            f"cannot extend run {task.name!r}: it has spent its privacy.epsilon of {epsilon:g}; raise that key too"
        )
    if is_count_changed:
        state.reset_schedule()
        task = task.with_overrides(method=state.manifest.method.get_extension_overrides())
    if config != saved_config:
        state.manifest = replace(state.manifest, task=task)
        checkpoints.save(*to_checkpoint(state, state.manifest.to_bytes()))
    logger.info("resuming the run '%s' after round %d of %d", task.name, state.metadata.version, state.final_version)
    return run


def start_run(
    state_dir: Path, task: Task, model: ModelSource, init: str | Path | None
) -> tuple[CheckpointManager, ServerState]:
    """Create a run directory and save version 0. `init` is a source of pretrained weights, or `run:NAME`."""
    if str(init).startswith(_INIT_RUN_PREFIX):
        manifest, weights = build_initial_weights(task, model)
        local_tensors = _copy_weights_from_run(state_dir, str(init).removeprefix(_INIT_RUN_PREFIX), manifest, weights)
        manifest = replace(manifest, pretrained=manifest.pretrained | local_tensors)
    else:
        manifest, weights = build_initial_weights(task, model, init)
    state = ServerState.create_initial(manifest, weights, secrets.token_hex(6))
    run_directory = get_next_numbered_directory(get_runs_directory(state_dir, task.name), state.metadata.run_id)
    checkpoints = CheckpointManager(run_directory)
    if state.frozen_blob is not None:
        save_frozen_blob(run_directory, state.frozen_blob)
    checkpoints.save(*to_checkpoint(state, state.manifest.to_bytes()))
    logger.info("starting the run '%s': %s, %d rounds", task.name, task.method.name, task.rounds.count)
    return checkpoints, state


def _keep_method_schedule(task: Task, saved_manifest: Manifest) -> Task:
    """Return `task` with the [method] keys that an earlier extension of the run has set, unless it sets them itself."""
    saved_method = saved_manifest.task.method
    extension_keys = saved_manifest.method.get_extension_overrides()
    return task.with_overrides(
        method={key: getattr(saved_method, key) for key in extension_keys if getattr(task.method, key) is None}
    )


def _load_run(state_dir: Path, run_name: str) -> tuple[CheckpointManager, ServerState] | None:
    run_directory = find_latest_run_directory(state_dir, run_name)
    if run_directory is None:
        return None
    checkpoints = CheckpointManager(run_directory)
    checkpoint = checkpoints.load()
    if checkpoint is None:
        return None
    state = from_checkpoint(*checkpoint)
    if state.manifest.frozen_descriptor is not None:
        state.frozen_blob = load_frozen_blob(run_directory)
    return checkpoints, state


def _describe_changes(config: dict[str, Any], saved_config: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield one description for each dotted key whose value in `config` differs from that in `saved_config`."""
    for key in config | saved_config:
        actual, expected = config.get(key), saved_config.get(key)
        if isinstance(actual, dict) and isinstance(expected, dict):
            yield from _describe_changes(actual, expected, f"{prefix}{key}.")
        elif actual != expected:
            actual_text, expected_text = _format_value(actual), _format_value(expected)
            yield f"{prefix}{key} is {actual_text} in the task file but {expected_text} in the checkpoint"


def _format_value(value: object) -> str:
    return "unset" if value is None else reprlib.repr(value)


def _copy_weights_from_run(state_dir: Path, run_name: str, manifest: Manifest, weights: Tensors) -> Tensors:
    """Replace each tensor of `weights` that the run `run_name` has with the same shape.

    Returns that run's values of the frozen tensors of `manifest` and, if all of `weights` was replaced, of its other
    pretrained local tensors.
    """
    run = _load_run(state_dir, run_name)
    if run is None:
        raise FedbnError(f"--init: there is no run '{run_name}' in {state_dir}: check the name and --state-dir")
    _, source_state = run
    source_manifest, frozen_blob = source_state.manifest, source_state.frozen_blob
    source_tensors = source_state.weights | (source_manifest.decode_frozen(frozen_blob.data) if frozen_blob else {})
    matching = {
        tensor.name: source_tensors[tensor.name]
        for tensor in [*manifest.shared_layout, *manifest.frozen_layout]
        if tensor.name in source_tensors and source_tensors[tensor.name].shape == tensor.shape
    }
    if 2 * len(matching) <= len(source_tensors):
        raise FedbnError(
            f"--init: {len(matching)} of the {len(source_tensors)} tensors of the run '{run_name}' match this "
            "model, expected more than half: use the same model"
        )
    if missing_names := sorted(weights.keys() - matching.keys()):
        logger.warning(
            "%d tensors, such as %s, have no match in the run '%s' and keep their initial values",
            len(missing_names),
            missing_names[0],
            run_name,
        )
    weights.update({name: matching.pop(name) for name in weights.keys() & matching.keys()})
    return matching if missing_names else source_manifest.pretrained | matching
