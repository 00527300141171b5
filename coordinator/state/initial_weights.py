"""Builds the manifest and the initial weights of a run. This is the coordinator's only use of torch."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from fedbn.errors import FedbnError, require_modules
from fedbn.manifest import Manifest
from fedbn.storage.checkpoints import add_prefixes, bytes_to_array, load_checkpoint, save_checkpoint, select_prefix
from fedbn.task import Task, parse_task
from fedbn.tensors import Tensors

if TYPE_CHECKING:
    from fedbn.model_factory import ModelSource

# The child receives this process's `sys.path` as its arguments. With `python -m`, a coordinator.py in the working
# directory would shadow this package.
_CHILD_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _run_child; _run_child()"


class _BuildRequest(msgspec.Struct):
    """Paths are bytes, because a file name need not be valid UTF-8."""

    task: dict[str, Any]
    model: bytes | None
    init: bytes | None
    output_path: bytes


def build_initial_weights(
    task: Task, model: ModelSource = None, init: str | Path | None = None
) -> tuple[Manifest, Tensors]:
    """Return the manifest and the shared weights of `model`, with the values of `init` or `model.pretrained`.

    Unless torch is already imported or `model` is an object, a child process does the work, to keep torch out of the
    coordinator's memory.
    """
    require_modules("server", "torch")
    init = init or task.model.pretrained
    if task.model.is_transfer_learning and init is None and model is None:
        raise FedbnError(
            f"model.trainable = {task.model.trainable!r} would freeze random weights: set model.pretrained or --init"
        )
    if "torch" in sys.modules or not (model is None or isinstance(model, str | Path)):
        return _build_in_process(task, model, init)
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_path = Path(temporary_directory, "initial_weights.safetensors")
        request = _BuildRequest(
            task=task.model_dump(mode="json"),
            model=None if model is None else os.fsencode(model),
            init=None if init is None else os.fsencode(init),
            output_path=os.fsencode(output_path),
        )
        command = [sys.executable, "-c", _CHILD_PROGRAM, *map(str, sys.path)]
        if exit_status := subprocess.run(command, input=msgspec.json.encode(request)).returncode:
            raise FedbnError(
                f"the process that builds the model exited with status {exit_status}: check the torch installation"
            )
        tensors, metadata = load_checkpoint(output_path)
    if "error" in metadata:
        raise FedbnError(metadata["error"])
    return Manifest.from_bytes(tensors["manifest"].tobytes()), select_prefix(tensors, "weights")


def find_pretrained_file(task: Task, task_file: Path) -> Path | None:
    """Return the file that `task.model.pretrained` names relative to `task_file`, or None if there is no such file."""
    path = task_file.parent / (task.model.pretrained or "")
    return path if path.is_file() else None


def _build_in_process(task: Task, source: ModelSource, init: str | Path | None) -> tuple[Manifest, Tensors]:
    from fedbn.model_factory import assemble_model
    from fedbn.models.introspection import get_arrays, get_signature
    from fedbn.models.pretrained import load_pretrained_weights, round_to_bfloat16

    model = assemble_model(task, source)
    manifest = Manifest(task, get_signature(model, task.model.trainable_scope))
    manifest.method.validate_model(manifest.signature)
    pretrained_names = load_pretrained_weights(init, model) if init else set()
    if task.model.pretrained and task.wire.codec != "lossless":
        round_to_bfloat16(model)
    arrays = get_arrays(model)
    weights = {tensor.name: np.array(arrays[tensor.name], np.float32, order="C") for tensor in manifest.shared_layout}
    if source is None:  # the weights of a custom model may be pretrained even without `init`
        for name in weights.keys() - pretrained_names:
            manifest.codec.round_random_weights(weights[name])
    pretrained_local_tensors = {
        tensor.name: arrays[tensor.name]
        for tensor in manifest.signature
        if (tensor.name in pretrained_names or tensor.is_frozen)
        and np.dtype(tensor.dtype).kind == "f"
        and not manifest.method.is_downloaded(tensor)
    }
    return Manifest(task, manifest.signature, pretrained_local_tensors), weights


def _run_child() -> None:
    """Read a `_BuildRequest` from stdin, and write the result or the error message to its `output_path`."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("fedbn").setLevel(logging.INFO)
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=_BuildRequest)
    model, init = (None if path is None else os.fsdecode(path) for path in (request.model, request.init))
    output_path = Path(os.fsdecode(request.output_path))
    try:
        manifest, weights = _build_in_process(parse_task(request.task), model, init)
    except FedbnError as error:
        save_checkpoint(output_path, {}, {"error": str(error)})
    except KeyboardInterrupt:
        sys.exit(1)
    else:
        tensors = add_prefixes(weights=weights) | {"manifest": bytes_to_array(manifest.to_bytes())}
        save_checkpoint(output_path, tensors, {})
