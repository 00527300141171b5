"""Run names and client ids, which are used as topic levels and directory names."""

import re

from fedbn.errors import FedbnError

NAME_PATTERN = r"[A-Za-z0-9_-]{1,64}"
DEFAULT_RUN = "default"
_NAME_REGEX = re.compile(NAME_PATTERN)


def is_valid_name(name: str) -> bool:
    return _NAME_REGEX.fullmatch(name) is not None


def validate_name(name: str, description: str) -> str:
    """Return `name` if it matches `NAME_PATTERN`. `description`, such as 'client id', is for the error message."""
    if not is_valid_name(name):
        raise FedbnError(f"{name!r} cannot be a {description}: use 1 to 64 letters, digits, '_' or '-'")
    return name
