"""The coordinator and client subprocesses of the demo."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fedbn.errors import FedbnError

ProcessesByLogFile = dict[Path, subprocess.Popen[bytes]]


@contextmanager
def start_processes(directory: Path, client_ids: Iterable[str], broker_url: str) -> Iterator[ProcessesByLogFile]:
    """Start the coordinator and one client for each of `client_ids` in `directory`, and terminate them on exit."""
    commands = {"coordinator": ["fedbn-coordinator", "serve", "task.toml"]}
    for client_id in client_ids:
        commands[client_id] = ["edge-client", "join", "--client-id", client_id, "--data", f"{client_id}.npz"]
    # The user's FEDBN_* variables are dropped, so that they cannot redirect the demo to a production broker or store.
    env = {name: value for name, value in os.environ.items() if not name.startswith("FEDBN_")}
    env |= {"OMP_NUM_THREADS": "1"}
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), str(Path(sys.argv[0]).parent), *os.get_exec_path()])
    with ExitStack() as stack:
        processes = {}
        for name, (program, *arguments) in commands.items():
            log_file = directory / f"{name}.log"
            executable = Path(shutil.which(program, path=search_path) or program).absolute()
            with log_file.open("wb") as output:
                processes[log_file] = process = subprocess.Popen(
                    [str(executable), *arguments, "--broker", broker_url, "--state-dir", "state"],
                    cwd=directory,
                    env=env,
                    stdout=output,
                    stderr=output,
                )
            stack.enter_context(process)
            stack.callback(process.terminate)
        yield processes


def check_exit_codes(processes: ProcessesByLogFile) -> None:
    """Raise `FedbnError` if any of `processes` has exited with a nonzero status."""
    for log_file, process in processes.items():
        if process.poll():
            raise FedbnError(f"{log_file.stem} exited with status {process.returncode}: see {log_file}")
