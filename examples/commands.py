"""Runs an example on this machine with the installed commands, and prints each command line."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path


def enter_work_directory() -> Path:
    """Change to the directory in `sys.argv[1]`, or to a new temporary directory, and return it."""
    directory = Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(prefix="fedbn-example-")).resolve()
    directory.mkdir(parents=True, exist_ok=True)
    os.chdir(directory)
    print(f"Working in {directory}")
    return directory


def train_export_predict(data_paths: list[str], input_path: str, *init_options: str, rounds: int = 5) -> None:
    """Train one client for each of `data_paths`, then export the first client's model and run it on `input_path`.

    The task file is inferred from the first data path.
    """
    client_id = Path(data_paths[0]).stem
    task_file = Path("task.toml")
    task_file.unlink(missing_ok=True)
    _wait_for_success(_start_command("fedbn-coordinator", "init", "--data", data_paths[0], *init_options))
    task_file.write_text(re.sub(r"(?m)^count = \d+", f"count = {rounds}", task_file.read_text()))

    # Port 0 selects a free port. The coordinator's first log line ends with the broker URL.
    coordinator = _start_command(
        "fedbn-coordinator", "serve", "task.toml", "--new", "--port", "0", stderr=subprocess.PIPE
    )
    processes = [coordinator]
    try:
        assert coordinator.stderr is not None
        first_line = coordinator.stderr.readline()
        if "mqtt://" not in first_line:
            sys.exit(first_line)
        for data_path in data_paths:
            options = ["--broker", first_line.split()[-1], "--data", data_path, "--client-id", Path(data_path).stem]
            processes.append(_start_command("edge-client", "join", *options))
        for process in reversed(processes):
            _wait_for_success(process)
    finally:
        for process in processes:
            process.terminate()
    _wait_for_success(_start_command("fedbn-export", "--client-id", client_id))
    _wait_for_success(_start_command("fedbn-predict", f"{client_id}.onnx", input_path))


def _start_command(program: str, *arguments: str, stderr: int | None = None) -> "subprocess.Popen[str]":
    print("$", shlex.join([program, *arguments]), flush=True)
    # Use one thread per process, since all clients share this machine, and keep the state in the work directory.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "FEDBN_STATE_DIR": "state"}
    command = [str(Path(sys.executable).with_name(program)), *arguments]
    return subprocess.Popen(command, env=environment, stderr=stderr, text=True)


def _wait_for_success(process: "subprocess.Popen[str]") -> None:
    _, stderr = process.communicate()
    if process.returncode:
        sys.exit(stderr or process.returncode)
