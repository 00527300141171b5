"""Loads pretrained weights from a safetensors file, a weights-only PyTorch file or the Hugging Face Hub."""

import argparse
import logging
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from fedbn.errors import FedbnError, require_modules
from fedbn.formatting import format_truncated_list
from fedbn.limits import MAX_MODEL_BYTES
from fedbn.models.introspection import find_task_head
from fedbn.models.layers import ImageNormalize, TaskHead

logger = logging.getLogger(__name__)

_HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_MAX_LISTED_NAMES = 4
_WRAPPER_NAMES = ("module", "_orig_mod")  # inserted by DataParallel and torch.compile
_MIN_SAFE_TORCH_VERSION = "2.10"  # fixes CVE-2025-32434 and CVE-2026-24747 in `weights_only`
_CONFIG_FILE = "config.json"


class _Normalization(msgspec.Struct):
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


class _TimmConfig(msgspec.Struct):
    pretrained_cfg: _Normalization | None = None


def persist_normalization(model: nn.Module) -> None:
    """Add the constants of each `ImageNormalize` to the `state_dict`, so that a checkpoint's values reach clients."""
    for layer in model.modules():
        if isinstance(layer, ImageNormalize):
            for name, buffer in list(layer.named_buffers()):
                layer.register_buffer(name, buffer, persistent=True)


@torch.no_grad()
def round_to_bfloat16(model: nn.Module) -> None:
    """Round the kernels and weight matrices of `model` to 8 significant bits, which halves their compressed size."""
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.copy_(parameter.bfloat16())


def load_pretrained_weights(source: str | Path, model: nn.Module) -> set[str]:
    """Load the tensors of `source` that match `model` by name and shape and return their names. Log the others."""
    checkpoint_path = _resolve_checkpoint_path(str(source))
    state_dict = model.state_dict()
    checkpoint = _align_names(_read_checkpoint(checkpoint_path), state_dict)
    checkpoint = _read_normalization(checkpoint_path.with_name(_CONFIG_FILE), model) | checkpoint
    common_names = [name for name in state_dict if name in checkpoint]
    matched = {name: checkpoint[name] for name in common_names if checkpoint[name].shape == state_dict[name].shape}
    mismatched_names = [name for name in common_names if name not in matched]
    missing_names = [name for name in state_dict if name not in checkpoint and not name.endswith("num_batches_tracked")]
    unexpected_names = [name for name in checkpoint if name not in state_dict]

    # Count tensors, not values: a head with many classes can have more values than a small body.
    parameter_names = [name for name, _ in model.named_parameters()]
    if 2 * sum(name in matched for name in parameter_names) < len(parameter_names):
        raise FedbnError(
            f"{source} is for another architecture: {_format_names(mismatched_names + missing_names)} "
            "are missing or have a different shape; choose the model that these weights were trained for"
        )
    if non_finite_names := [name for name, tensor in matched.items() if not tensor.isfinite().all()]:
        raise FedbnError(
            f"{source} has NaN or infinite values in {_format_names(non_finite_names)}: use another checkpoint"
        )

    model.load_state_dict(matched, strict=False)
    logger.info("Loaded %d of the model's %d tensors from %s", len(matched), len(state_dict), source)
    # A new task normally has a new head, so that difference is not reported.
    head = find_task_head(model) or nn.Module()
    head_tensors = set(head.state_dict(keep_vars=True).values())
    head_names = {name for name, tensor in model.state_dict(keep_vars=True).items() if tensor in head_tensors}
    if isinstance(head, TaskHead):  # it replaces the checkpoint's last layers
        missing_names, unexpected_names = [name for name in missing_names if name not in head_names], []
    for names, description in (
        (
            [name for name in mismatched_names if name not in head_names],
            "have a different shape in the checkpoint and keep their initial values",
        ),
        (missing_names, "are missing from the checkpoint and keep their initial values"),
        (unexpected_names, "are not in the model and are ignored"),
    ):
        if names:
            logger.warning("%s: %s %s", source, _format_names(names), description)
    return set(matched)


def _resolve_checkpoint_path(source: str) -> Path:
    """Return `source` as a local path, downloading it first if it is a Hugging Face name."""
    path = Path(source).expanduser()
    if path.is_file():
        return path
    # A mistyped path must not cause a network request.
    if not _HUB_NAME_PATTERN.fullmatch(source) or path.suffix.lower() in _CHECKPOINT_SUFFIXES or path.exists():
        raise FedbnError(
            f"{source} is not a file: model.pretrained and --init take a .safetensors or .pt file, "
            "or a Hugging Face name such as timm/resnet18.a1_in1k"
        )
    require_modules("server", "huggingface_hub")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import EntryNotFoundError

    try:
        path = Path(hf_hub_download(source, "model.safetensors"))
        with suppress(EntryNotFoundError):
            hf_hub_download(source, _CONFIG_FILE)  # is stored beside `path`
        return path
    except Exception as error:  # huggingface_hub propagates the errors of its HTTP library, which varies by version
        raise FedbnError(
            f"cannot download model.safetensors of {source} from Hugging Face ({type(error).__name__}): "
            "check the name and the connection; or download the file on another machine and pass --init FILE; "
            'or train from random weights, with name = "cnn-small" as the only key of [model]'
        ) from error


def _read_checkpoint(path: Path) -> dict[str, Tensor]:
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise FedbnError(f"{path} exceeds the limit of {MAX_MODEL_BYTES >> 20} MiB for a model")
    is_safetensors = path.suffix.lower() == ".safetensors"
    if not is_safetensors and torch.__version__ < _MIN_SAFE_TORCH_VERSION:
        raise FedbnError(
            f"loading {path} with torch {torch.__version__} could run code from the file: "
            f"convert it to .safetensors, or upgrade torch to {_MIN_SAFE_TORCH_VERSION}"
        )
    try:
        if is_safetensors:
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # a training script's saved arguments
            return _flatten_tensors(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # a corrupt file can raise any exception type
        raise FedbnError(
            f"{path} is corrupt, or contains Python objects other than tensors, which are never loaded: "
            "save it with torch.save(model.state_dict(), FILE) or as .safetensors"
        ) from error


def _flatten_tensors(content: object, prefix: str = "") -> dict[str, Tensor]:
    """Return the tensors in the nested mappings of `content`, named by their keys joined with dots."""
    tensors: dict[str, Tensor] = {}
    for key, value in content.items() if isinstance(content, Mapping) else ():
        tensors |= (
            {f"{prefix}{key}": value} if isinstance(value, Tensor) else _flatten_tensors(value, f"{prefix}{key}.")
        )
    return tensors


def _remove_wrapper_names(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def _align_names(checkpoint: dict[str, Tensor], state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the entries of `checkpoint` under one prefix, renamed to match the most entries of `state_dict`.

    Training frameworks add a prefix to the checkpoint's names, and a model that wraps a backbone adds one to its own.
    Of equally good prefixes, such as those of a model and of its moving average, the first is used.
    """
    checkpoint = {_remove_wrapper_names(name): tensor for name, tensor in checkpoint.items()}
    model_names = {_remove_wrapper_names(name): name for name in state_dict}
    model_prefixes = dict.fromkeys(["", *(name.partition(".")[0] + "." for name in model_names)])
    match_counts: Counter[tuple[str, str]] = Counter({("", ""): 0})
    for name, tensor in checkpoint.items():
        for start in [0, *(match.end() for match in re.finditer(r"\.", name))]:
            for model_prefix in model_prefixes:
                model_name = model_names.get(model_prefix + name[start:])
                if model_name is not None and state_dict[model_name].shape == tensor.shape:
                    match_counts[name[:start], model_prefix] += 1
    [((old_prefix, new_prefix), _)] = match_counts.most_common(1)
    renamed = {new_prefix + name.removeprefix(old_prefix): name for name in checkpoint if name.startswith(old_prefix)}
    return {model_names.get(new_name, new_name): checkpoint[name] for new_name, name in renamed.items()}


def _read_normalization(config_path: Path, model: nn.Module) -> dict[str, Tensor]:
    """Return the `state_dict` entries of each `ImageNormalize` in `model`, from timm's `config_path` if it exists."""
    normalization = None
    if config_path.is_file():
        try:
            normalization = msgspec.json.decode(config_path.read_bytes(), type=_TimmConfig).pretrained_cfg
        except msgspec.DecodeError as error:
            raise FedbnError(f"cannot read the checkpoint's normalization from {config_path}: {error}") from error
    state_dict = model.state_dict()
    return {
        name: buffer
        for prefix, layer in model.named_modules()
        if isinstance(layer, ImageNormalize)
        for name, buffer in (
            ImageNormalize(normalization.mean, normalization.std) if normalization else layer
        ).named_buffers(prefix)
        if name in state_dict
    }


def _format_names(names: list[str]) -> str:
    return format_truncated_list(names, _MAX_LISTED_NAMES)
