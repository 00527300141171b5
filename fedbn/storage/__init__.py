"""Durable files: atomic writes, checkpoints, status files and state directory paths."""
