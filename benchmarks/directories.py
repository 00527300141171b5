"""The input and temporary directories of the benchmarks."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

REPOSITORY_ROOT = Path(__file__).parents[1]

_DIRECTORY_TYPE = click.Path(exists=True, file_okay=False, path_type=Path)
data_argument = click.argument("data_directory", metavar="DATA", type=_DIRECTORY_TYPE)
data_option = click.option(
    "--data",
    "data_directory",
    type=_DIRECTORY_TYPE,
    help="The dataset directory that docs/performance.md describes.  [default: the demo's digits]",
)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a directory under `build/`. The system's default is often a tmpfs, which would hide the cost of writes."""
    (REPOSITORY_ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=REPOSITORY_ROOT / "build") as directory:
        yield Path(directory)
