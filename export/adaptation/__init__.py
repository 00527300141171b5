"""Test-time BatchNorm adaptation for files exported with `--bn online`."""
