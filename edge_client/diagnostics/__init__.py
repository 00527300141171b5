"""The environment checks of `edge-client doctor`."""
