"""Conversion of a PyTorch module to a verified ONNX file. Requires torch and onnx."""
