"""Formatting of values for terminals, logs and error messages."""

from collections.abc import Sequence


def escape_control_characters(text: str) -> str:
    """Escape the non-printable characters in `text`, so that remote input cannot move the cursor or reorder a line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_bytes(byte_count: float) -> str:
    """Return `byte_count` with three significant digits and a decimal unit, such as '1.5 MB'."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if byte_count < 999.5 or unit == "TB":
            break
        byte_count /= 1000
    return f"{byte_count:.3g} {unit}"


def format_truncated_list(items: Sequence[str], max_count: int, separator: str = ", ") -> str:
    """Join the first `max_count` of `items` and count the remainder, as in 'a, b and 3 more'."""
    omitted_count = len(items) - max_count
    return separator.join(items[:max_count]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
