"""User-facing errors."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

from fedbn.formatting import format_truncated_list

_MAX_LISTED_CHOICES = 20


class FedbnError(Exception):
    """An error that the user can fix. The message is one line with the cause and the remedy."""


class DataError(FedbnError):
    """The data cannot be read, or does not match the task."""


class ModelError(FedbnError):
    """The model is missing, cannot be built or run, or differs from the coordinator's."""


class NormSharingError(FedbnError):
    """The task would upload BatchNorm state, and the client does not permit that."""


class PlainUpdatesError(FedbnError):
    """The task would expose the client's own update, and the client does not permit that."""


class PrivacyError(FedbnError):
    """A differential privacy budget is spent, or the guarantee would not hold."""


class TrainingError(FedbnError):
    """Training has failed for a cause that no other subclass describes."""


class DivergenceError(FedbnError):
    """Training has produced NaN or infinite values."""


class InsufficientMemoryError(FedbnError):
    """An allocation has failed on the CPU or the GPU."""


class StorageError(FedbnError):
    """A file in the state directory cannot be read or written."""


def require_modules(extra: str, *modules: str) -> None:
    """Raise `FedbnError`, naming the `extra` to install, if any of `modules` is missing. Imports none of them."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise FedbnError(
            f"this command requires {', '.join(missing)}: install the '{extra}' extra, "
            f"with pip install '.[{extra}]' in the fedbn-edge checkout"
        )


def suggest_choice(provided: str, valid: Iterable[str]) -> str:
    """Return a hint for an error message: the name in `valid` closest to `provided`, or else the list of names."""
    valid_names = list(valid)
    closest = get_close_matches(provided.lower(), valid_names, n=1)
    if closest:
        return f"did you mean '{closest[0]}'?"
    return f"choose from {format_truncated_list(valid_names, _MAX_LISTED_CHOICES)}"
