"""Plain-text tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size

from fedbn.formatting import escape_control_characters


def format_table(rows: Iterable[Sequence[object]]) -> list[str]:
    """Return one line for each of `rows`, with aligned columns. Cells are never wrapped or truncated."""
    text_rows = [[escape_control_characters(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*text_rows, strict=True)]
    return ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in text_rows]
