"""The table that `serve` redraws below its log output. It is separate from `terminal` so that `status` skips rich."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from coordinator.monitoring.schema import RunStatus
from coordinator.monitoring.terminal import render_table

_RESERVED_LINE_COUNT = 10  # the table's header and footer, and a few log lines


@contextmanager
def open_live_table() -> Iterator[Callable[[RunStatus], None]]:
    """Yield a function that redraws the table on standard error."""
    console = Console(stderr=True)

    def draw_table(status: RunStatus) -> None:
        lines = render_table(status, max_clients=max(1, console.height - _RESERVED_LINE_COUNT))
        live.update(Text.from_ansi("\n".join(["", *lines]), no_wrap=True, overflow="ellipsis"), refresh=True)

    with Live(console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty()) as live:
        yield draw_table
