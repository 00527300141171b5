"""Detects export, for layers whose fastest implementation has no equivalent in ONNX."""

import torch


def is_exporting() -> bool:
    return torch.jit.is_tracing() or torch.compiler.is_compiling() or torch.onnx.is_in_onnx_export()
