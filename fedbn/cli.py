"""Shared behavior of all commands: `FEDBN_*` variables, logging, signals and one-line errors."""

import atexit
import gc
import logging
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from fedbn.errors import FedbnError
from fedbn.formatting import escape_control_characters
from fedbn.identifiers import DEFAULT_RUN
from fedbn.storage.paths import get_default_state_dir

Decorated = TypeVar("Decorated", bound=Callable[..., Any])
PACKAGE_LOGGERS = ("coordinator", "edge_client", "export", "fedbn", "fedbn_sim", "firmware_profiles")


def option(flag: str, *names: str, **settings: Any) -> Callable[[Decorated], Decorated]:
    """`click.option` with an environment variable named after `flag`: `--client-id` reads `FEDBN_CLIENT_ID`."""
    variable = "FEDBN_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, **settings)


state_dir_option = option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=get_default_state_dir,
    help="The state directory.  [default: the user data directory]",
)
run_option = option("--run", default=DEFAULT_RUN, show_default=True, help="The run's name, as in the task file.")
json_option = option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # `sys.stderr` is resolved on each call, because a progress bar replaces it to print log lines above itself.
        print(escape_control_characters(self.format(record)), file=sys.stderr, flush=True)


class Command(click.Command):
    """A command that logs to standard error, exits cleanly on a signal, and prints a `FedbnError` as one line."""

    def invoke(self, ctx: click.Context) -> Any:
        handler = _StderrHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        for name in PACKAGE_LOGGERS:
            logger = logging.getLogger(name)
            logger.handlers = [handler]
            logger.setLevel(logging.INFO)
            logger.propagate = False
        signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
        atexit.register(gc.freeze)  # skips a garbage collection pass over all of torch's objects at exit
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            raise  # click handles this error without printing a message
        except (FedbnError, OSError) as error:
            raise click.ClickException(escape_control_characters(" ".join(str(error).splitlines()))) from error
