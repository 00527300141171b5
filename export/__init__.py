"""ONNX export of a client's model, and the inference runtime for exported files."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedbn.errors import require_modules

if TYPE_CHECKING:
    from export.exporter import export_model
    from export.runtime.predictor import Predictor

# Official onnxruntime builds send telemetry to Microsoft unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["Predictor", "export_model"]
_MODULE_BY_NAME = {"Predictor": "export.runtime.predictor", "export_model": "export.exporter"}


def __getattr__(name: str) -> Any:
    """Import `name` lazily, so that using `Predictor` does not import the exporter's dependencies."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_modules("infer" if name == "Predictor" else "train", "onnxruntime")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)
