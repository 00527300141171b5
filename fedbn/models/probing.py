"""Runs a custom model on dummy inputs in training and evaluation mode, so that a fault is found before a run starts."""

import contextlib
import logging
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError, ModelError
from fedbn.models import introspection
from fedbn.models.output_adapter import OutputFormat, attach_output_adapter, detect_output_format
from fedbn.models.value_branches import find_value_branch

logger = logging.getLogger(__name__)

_LIBRARY_PATHS = (torch.__path__[0], str(Path(__file__).parent), contextlib.__file__)
_SAMPLE_COUNT = 2
_FIT_SAMPLE_COUNT = 8
_RANDOM_MODEL_REPEAT_COUNT = 32
# Fractions of the largest output. A GPU's TF32 arithmetic varies with the batch size.
_CPU_TOLERANCE, _GPU_TOLERANCE = 1e-4, 1e-2


def initialize_lazy_layers(model: nn.Module, data: DataConfig) -> None:
    """Run `model` once in evaluation mode. Raise `ModelError` if it does not accept the inputs of `data`."""
    inputs = _make_inputs(model, data, _SAMPLE_COUNT)
    description = f"the model does not accept this task's input, {data.input_dtype}{list(inputs.shape)} for two samples"
    with _report_failure(description), _preserve_modes(model), torch.no_grad():
        model.eval()
        model(inputs)


def prepare_custom_model(model: nn.Module, probe: nn.Module, data: DataConfig, *, is_trained: bool) -> None:
    """Make `model` return logits, or raise `ModelError` if it cannot be trained or exported correctly.

    `probe` is a second instance of the model, which the checks modify. With `is_trained`, a branch on the input's
    values is only logged, because the export is the only way to use the result of the run.
    """
    initial_tensors = {name: array.copy() for name, array in introspection.get_arrays(model).items()}
    inputs = _make_inputs(probe, data, _SAMPLE_COUNT)
    with _preserve_modes(model):
        formats = {is_training: _detect_format(probe, inputs, data, is_training) for is_training in (True, False)}
        for instance in {model, probe}:  # a build function may return the same object each time
            with _report_failure("the model must return one tensor of logits, because it accepts no forward hook"):
                attach_output_adapter(instance, formats)
        _check_training_step(probe, inputs, data)
        _run_fit_local_hooks(probe, data)
        introspection.load_tensors(probe, initial_tensors)
        model.eval()
        probe.eval()
        with _report_failure("the model fails in evaluation mode"):
            _check_value_branches(probe, inputs, is_trained)
            _check_outputs(model, probe, inputs)


def _detect_format(probe: nn.Module, inputs: Tensor, data: DataConfig, is_training: bool) -> OutputFormat:
    with _report_failure(f"the model fails in {'training' if is_training else 'evaluation'} mode"), torch.enable_grad():
        probe.train(is_training)
        return detect_output_format(probe, probe(inputs.clone()), len(inputs), data)


@torch.enable_grad()
def _check_training_step(probe: nn.Module, inputs: Tensor, data: DataConfig) -> None:
    target_shape, target_dtype = data.get_task_type().get_target_spec(data.input_shape)
    targets = inputs.new_zeros(len(inputs), *target_shape, dtype=getattr(torch, target_dtype))
    custom_loss, custom_metric = introspection.get_custom_loss(probe), introspection.get_custom_metric(probe)
    probe.train()
    outputs = probe(inputs.clone()).float()
    if custom_metric is not None:
        with _report_failure("the model's metric(outputs, targets) must return one number"), torch.no_grad():
            float(custom_metric(outputs, targets))
    with _report_failure("the model's loss(outputs, targets) must return a tensor with one value"):
        loss = outputs.sum() if custom_loss is None else custom_loss(outputs, targets)
        loss.item()
    with _report_failure("the model's outputs or loss cannot be differentiated with respect to its parameters"):
        loss.backward()
    probe.zero_grad()


@torch.no_grad()
def _run_fit_local_hooks(probe: nn.Module, data: DataConfig) -> None:
    for fit_local in introspection.find_fit_local_hooks(probe):
        with contextlib.suppress(Exception):  # a valid hook may need more samples, or real ones
            fit_local(iter([_make_inputs(probe, data, _FIT_SAMPLE_COUNT)]))


def _check_value_branches(probe: nn.Module, inputs: Tensor, is_trained: bool) -> None:
    if location := find_value_branch(probe, inputs):
        message = (
            f"{location}: the model reads its input's values in Python, and an exported graph would repeat one "
            "outcome for every input: use tensor operations, such as torch.where"
        )
        if not is_trained:
            raise ModelError(message)
        logger.warning(message)


@torch.no_grad()
def _check_outputs(model: nn.Module, probe: nn.Module, inputs: Tensor) -> None:
    """Check that a sample's output depends only on that sample and on the `state_dict`."""
    for name, layer in introspection.find_batch_norms(probe).items():
        if layer.running_mean is None:
            raise ModelError(
                f"the BatchNorm layer {name!r} has no running statistics, so a sample's output depends on the other "
                "samples in its batch: set track_running_stats=True"
            )
    rng_state = torch.get_rng_state()
    expected = probe(inputs.clone())
    # Dropout of a few values often draws the same mask twice.
    repeat_count = 1 if torch.equal(torch.get_rng_state(), rng_state) else _RANDOM_MODEL_REPEAT_COUNT
    if not all(_is_close(probe(inputs.clone()), expected) for _ in range(repeat_count)):
        raise ModelError(
            "in evaluation mode the model returns different outputs for the same input: make random operations "
            "depend on self.training, as in dropout(x, training=self.training), and keep no state between calls"
        )
    single_outputs = [probe(sample[None].clone()) for sample in inputs]
    if single_outputs[0].shape != expected[:1].shape:
        raise ModelError(
            f"for one sample the model returns {list(single_outputs[0].shape)}, but this task needs a tensor of "
            f"shape {list(expected[:1].shape)}: keep the batch axis, which squeeze() without a dimension removes"
        )
    if not _is_close(torch.cat(single_outputs), expected):
        raise ModelError(
            "in evaluation mode a sample's output depends on the other samples in its batch: check for a mean, "
            "maximum or softmax over axis 0, and for recurrent or attention layers without batch_first=True"
        )
    if not _is_close(model(inputs.clone()), expected):
        raise ModelError(
            "two instances of the model with the same state_dict return different outputs: use register_buffer for "
            "the values that the constructor draws at random, or that fit_local or training sets"
        )


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    tolerance = (_CPU_TOLERANCE if expected.is_cpu else _GPU_TOLERANCE) * expected.nan_to_num(0, 0, 0).abs().max()
    return torch.allclose(actual, expected, rtol=0, atol=tolerance.item(), equal_nan=True)


def _make_inputs(model: nn.Module, data: DataConfig, sample_count: int) -> Tensor:
    device = next((parameter.device for parameter in model.parameters()), None)
    return torch.tensor(data.get_modality().make_dummy_inputs(sample_count), device=device)


@contextlib.contextmanager
def _preserve_modes(model: nn.Module) -> Iterator[None]:
    """Restore the `training` flag of each module on exit, because evaluation mode marks a layer as frozen."""
    training_flags = {module: module.training for module in model.modules()}
    yield
    for module, is_training in training_flags.items():
        module.training = is_training


@contextlib.contextmanager
def _report_failure(description: str) -> Iterator[None]:
    """Convert an exception from the model's code into a `ModelError` with `description` and the failing line."""
    try:
        yield
    except (FedbnError, MemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frames_in_model = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_PATHS)]
        location = "".join(f"{frame.filename}, line {frame.lineno}: " for frame in frames_in_model[-1:])
        cause = " ".join(str(error).split())
        raise ModelError(f"{description} ({location}{type(error).__name__}: {cause}): fix the model") from error
