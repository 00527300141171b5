"""Creates an onnxruntime session with the first execution provider that can load the model."""

import logging
import shutil
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import onnxruntime

from export.files import iter_file_blocks
from export.metadata import INPUT_NAME
from fedbn.errors import FedbnError
from fedbn.storage.atomic import make_directory

logger = logging.getLogger(__name__)

CPU_PROVIDER = "CPUExecutionProvider"
TENSORRT_PROVIDER = "TensorrtExecutionProvider"
MAX_ENGINE_CACHE_COUNT = 4
MAX_BATCH_SIZE = 16  # of TensorRT's shape profile, which must include the `WINDOW_SIZE` of online files
_LOG_SEVERITY_FATAL = 4  # onnxruntime also raises its errors, so logging them would print each one twice


def select_providers(requested: Sequence[str]) -> list[str]:
    """Return the `requested` providers that are available, with the CPU provider as the fallback."""
    available = onnxruntime.get_available_providers()
    return list(dict.fromkeys([*(name for name in requested if name in available), CPU_PROVIDER]))


def open_session(
    model: Path | bytes,
    thread_count: int,
    providers: Sequence[str] = (),
    *,
    int8: bool = False,
    engine_cache_root: Path | None = None,
    input_shape: Sequence[int] = (),
) -> onnxruntime.InferenceSession:
    """Load `model`, trying `providers` in order.

    TensorRT caches its compiled engines under `engine_cache_root`. Given the `input_shape` of one sample, it compiles
    one engine for batches of 1 to `MAX_BATCH_SIZE`, and rejects larger ones. Otherwise it recompiles whenever a batch
    size is outside the range seen so far.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.enable_mem_pattern = False  # it would retain one allocation for each batch size
    # An idle thread that spins takes a core from image decoding, or from training on the same board.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = _LOG_SEVERITY_FATAL
    remaining_providers: list[Any] = [
        (
            name,
            _prepare_tensorrt_options(model, int8, engine_cache_root, input_shape) if name == TENSORRT_PROVIDER else {},
        )
        for name in select_providers(providers)
    ]
    source = model if isinstance(model, bytes) else str(model)
    while True:
        try:
            return _create_session(source, options, remaining_providers)
        except Exception as error:  # onnxruntime's exceptions have no common base class
            failed_provider, _ = remaining_providers.pop(0)
            reason = summarize_error(error)
            if not remaining_providers:
                description = model if isinstance(model, Path) else "the model"
                raise FedbnError(
                    f"onnxruntime {onnxruntime.__version__} cannot load {description} ({reason}): "
                    "export the model again with the --profile of this board"
                ) from error
            logger.warning(
                "%s cannot load the model (%s): trying %s", failed_provider, reason, remaining_providers[0][0]
            )


def summarize_error(error: BaseException) -> str:
    """Return the truncated first line of the message of `error`, or its type name if it has no message."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def _create_session(
    source: str | bytes, options: onnxruntime.SessionOptions, providers: list[Any]
) -> onnxruntime.InferenceSession:
    """Return a session that uses the first of `providers`, or raise an exception.

    onnxruntime's own fallback prints to standard output and can skip from TensorRT to the CPU, so it is disabled.
    Older releases ignore `enable_fallback`, hence the redirection and `disable_fallback`.
    """
    provider, _ = providers[0]
    with nullcontext() if provider == CPU_PROVIDER else redirect_stdout(sys.stderr):
        session = onnxruntime.InferenceSession(source, options, providers, enable_fallback=0)
    session.disable_fallback()
    if provider not in session.get_providers():
        raise RuntimeError("the provider did not start; check that its libraries are installed")
    return session


def _prepare_tensorrt_options(
    model: Path | bytes, int8: bool, engine_cache_root: Path | None, input_shape: Sequence[int]
) -> dict[str, str]:
    """Return the TensorRT provider options, after creating the cache directory of `model` and evicting old ones."""
    import hashlib  # loads OpenSSL, 4 MiB that the other providers do not need

    options = {"trt_int8_enable": str(int8)}
    if input_shape:
        for bound, batch_size in (("min", 1), ("opt", 1), ("max", MAX_BATCH_SIZE)):
            options[f"trt_profile_{bound}_shapes"] = f"{INPUT_NAME}:{'x'.join(map(str, (batch_size, *input_shape)))}"
    if engine_cache_root is None or isinstance(model, bytes):
        return options
    # TensorRT's cache key excludes the weights, so a shared directory would return the engine of an earlier round.
    digest = hashlib.sha256()
    for block in iter_file_blocks(model):
        digest.update(block)
    cache_directory = engine_cache_root / digest.hexdigest()
    make_directory(cache_directory)
    cache_directory.touch()
    directories = sorted(engine_cache_root.iterdir(), key=lambda directory: directory.stat().st_mtime)
    for stale_directory in directories[:-MAX_ENGINE_CACHE_COUNT]:
        if stale_directory != cache_directory:
            shutil.rmtree(stale_directory, ignore_errors=True)
    return options | {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(cache_directory)}
