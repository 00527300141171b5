import json
import shutil
from pathlib import Path

import pytest

from tests.support.processes import Processes

FIXTURE_DIRECTORY = Path(__file__).with_name("release_62f07ee")


@pytest.fixture
def release_directory(tmp_path, monkeypatch):
    """A writable copy of the files that the release wrote, which is also the working directory."""
    directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "release")
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def expected():
    """The output of the release's own commands on those files."""
    return json.loads((FIXTURE_DIRECTORY / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture
def processes(tmp_path, release_directory):
    with Processes(tmp_path / "processes") as started:
        yield started
