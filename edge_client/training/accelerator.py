"""Selects the torch device and the floating-point precision for training."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from firmware_profiles.profile import Profile

logger = logging.getLogger(__name__)

_HALF_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Accelerator:
    """`precision` is `train.precision`: "profile" defers to `profile`; "mixed" uses half precision where it is fast."""

    def __init__(self, profile: Profile, precision: str) -> None:
        torch.set_num_threads(profile.thread_count)
        self.device = _select_device(profile)
        self.half_dtype = _select_half_dtype(self.device, profile.training_precision, precision)
        if self.device.type == "cuda":
            # By default, cuDNN rounds float32 to TF32 on Ampere and later, and its summation order is nondeterministic.
            torch.backends.cudnn.allow_tf32 = False
            torch.backends.cudnn.deterministic = True

    @property
    def initial_loss_scale(self) -> float:
        """The initial multiplier of the loss, which keeps small gradients from underflowing in float16."""
        return 1024.0 if self.half_dtype == torch.float16 else 1.0

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.half_dtype is None else torch.autocast(self.device.type, self.half_dtype)

    def get_available_bytes(self, available_host_bytes: int) -> int:
        """Return the memory that is available on `device`, given `available_host_bytes` of main memory."""
        # A Jetson's integrated GPU uses main memory, and `mem_get_info` omits its reclaimable page cache.
        if self.device.type == "cpu" or torch.cuda.get_device_properties(self.device).is_integrated:
            return available_host_bytes
        return torch.cuda.mem_get_info()[0]

    @contextmanager
    def seed_rng(self, seed: int) -> Iterator[None]:
        """Seed torch's generators inside the context, and restore the caller's generator state on exit."""
        is_cuda = self.device.type == "cuda"
        with torch.random.fork_rng([self.device] if is_cuda else []):
            torch.default_generator.manual_seed(seed)
            if is_cuda:
                torch.cuda.manual_seed(seed)
            yield


def _select_device(profile: Profile) -> torch.device:
    if profile.training_device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if profile.training_device == "cuda":
        logger.warning(
            "this torch build cannot use the GPU, so training runs on the CPU: install NVIDIA's build for the board"
        )
    return torch.device("cpu")


def _select_half_dtype(device: torch.device, profile_precision: str, task_precision: str) -> torch.dtype | None:
    if task_precision == "fp32" or (task_precision == "profile" and profile_precision == "fp32"):
        return None
    if profile_precision in _HALF_DTYPES and device.type == "cuda":
        return _HALF_DTYPES[profile_precision]
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else None
    # Emulated bfloat16 is many times slower than float32, so the CPU uses it only with native instructions.
    is_requested = task_precision == "mixed" or profile_precision == "bf16"
    has_mkldnn = torch.backends.mkldnn.is_available()
    return torch.bfloat16 if is_requested and has_mkldnn and torch.ops.mkldnn._is_mkldnn_bf16_supported() else None
