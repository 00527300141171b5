"""Inference with an exported file. Requires onnxruntime, but not torch, onnx or pydantic."""
