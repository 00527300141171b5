import stat
import subprocess
import sys

import pytest

from fedbn.errors import FedbnError
from fedbn.storage.atomic import acquire_write_lock, atomic_write, write_private_file


def test_write_lock_rejects_second_writer(tmp_path):
    with acquire_write_lock(tmp_path / "lock", "a"), pytest.raises(FedbnError, match="b is already running"):
        acquire_write_lock(tmp_path / "lock", "b").__enter__()


def test_atomic_write_keeps_old_content_when_block_raises(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(RuntimeError), atomic_write(path) as temporary_path:
        temporary_path.write_text("new")
        raise RuntimeError
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_write_private_file_creates_owner_only_file(tmp_path):
    write_private_file(tmp_path / "key", b"secret")
    assert (tmp_path / "key").read_bytes() == b"secret"
    assert stat.S_IMODE((tmp_path / "key").stat().st_mode) == 0o600


def test_atomic_write_removes_temporary_file_of_killed_writer(tmp_path):
    path = tmp_path / "model[1].onnx"
    program = (
        "import os, pathlib, sys; from fedbn.storage.atomic import atomic_write\n"
        "with atomic_write(pathlib.Path(sys.argv[1])) as path: path.touch(); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", program, path])
    assert len(list(tmp_path.glob(".*.tmp"))) == 1
    (unrelated_path := tmp_path / ".notes.1.tmp").touch()
    with atomic_write(path) as temporary_path:
        temporary_path.touch()
    assert set(tmp_path.iterdir()) == {path, unrelated_path}


def test_atomic_write_keeps_temporary_file_of_active_writer(tmp_path):
    path = tmp_path / "file"
    program = (
        "import pathlib, sys; from fedbn.storage.atomic import atomic_write\n"
        "with atomic_write(pathlib.Path(sys.argv[1])) as path: path.write_text('first')"
    )
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("last")
        subprocess.run([sys.executable, "-c", program, path], check=True)
    assert path.read_text() == "last"
