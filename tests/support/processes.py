"""Runs the project's commands as subprocesses."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import wait_until

BIN_DIRECTORY = Path(sys.executable).parent


class Process:
    """A command that can be killed and restarted. `output` accumulates stdout and stderr across restarts."""

    def __init__(self, log_file, command, env=None, cwd=None):
        self.log_file, self.command, self._cwd = Path(log_file), [str(argument) for argument in command], cwd
        self._env = {"OMP_NUM_THREADS": "1", **os.environ, **(env or {})}
        self.start()

    def start(self):
        # A child would inherit the ignored SIGINT of a background job. `exec` resets a handled signal instead.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with self.log_file.open("ab") as file:
            self.child = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=self._env, cwd=self._cwd
            )

    @property
    def output(self):
        return self.log_file.read_text(errors="replace")

    @property
    def is_running(self):
        return self.child.poll() is None

    def kill(self, signal_number=signal.SIGKILL):
        self.child.send_signal(signal_number)
        return self.child.wait(30)

    def wait(self, timeout_s=180):
        self._wait_until(lambda: not self.is_running, timeout_s)
        return self.child.returncode

    def assert_success(self, timeout_s=180):
        """Assert that the process exits with status 0 and no traceback, and return its output."""
        assert self.wait(timeout_s) == 0, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def assert_failure(self, timeout_s=180):
        """Assert that the process exits with a nonzero status and no traceback, and return its last line."""
        assert self.wait(timeout_s) not in (0, None), self.output
        assert "Traceback" not in self.output, self.output
        return self.output.splitlines()[-1]

    def wait_for_output(self, pattern, count=1, timeout_s=120):
        """Wait until the regular expression `pattern` has matched `count` times, and return that match."""

        def find_matches():
            was_running = self.is_running
            matches = re.findall(pattern, self.output)
            assert was_running or len(matches) >= count, f"exited without printing {pattern!r}:\n{self.output}"
            return matches[count - 1 :]

        return self._wait_until(find_matches, timeout_s)[0]

    def _wait_until(self, condition, timeout_s):
        try:
            return wait_until(condition, timeout_s)
        except TimeoutError as error:
            raise TimeoutError(f"{error} waiting for {self.command}, with output:\n{self.output}") from None


class Processes:
    """Starts commands with a common state directory, and kills those still running when the context exits."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.state_dir = self.directory / "state"
        self._processes = []

    def __enter__(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *_):
        for process in self._processes:
            if process.is_running:
                process.kill()

    def start(self, program, *arguments, env=None, cwd=None):
        """Start `program`, which is the name of a console script, "python", or an absolute path."""
        log_file = self.directory / f"{len(self._processes)}-{Path(program).name}.log"
        env = {"FEDBN_STATE_DIR": str(self.state_dir), **(env or {})}
        self._processes.append(Process(log_file, [BIN_DIRECTORY / program, *arguments], env, cwd))
        return self._processes[-1]

    def serve(self, task_file, *arguments, **options):
        """Start `fedbn-coordinator serve`."""
        return self.start("fedbn-coordinator", "serve", task_file, *arguments, **options)

    def join(self, client_id, data, *arguments, **options):
        """Start `edge-client join`."""
        id_arguments = ["--client-id", client_id] if client_id else []
        return self.start("edge-client", "join", *id_arguments, "--data", data, *arguments, **options)

    def get_run_status(self):
        return json.loads(self.start("fedbn-coordinator", "status", "--json").assert_success())

    def get_client_status(self, client_id):
        return json.loads(self.start("edge-client", "status", "--json", "--client-id", client_id).assert_success())
