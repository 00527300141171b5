"""The systemd units: verified by systemd-analyze, and their command lines executed with the units' environment."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.brokers import find_executable
from tests.support.processes import BIN_DIRECTORY, Processes
from tests.support.provisioned import ProvisionedMosquitto
from tests.support.tasks import make_image_task, write_stripe_images, write_task
from tests.support.waiting import wait_until

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"


def start_unit(processes, name, **env_file):
    """Run the unit's `ExecStart` with its paths mapped to the test directory. Return the process and exit code."""
    text = (DEPLOY_DIRECTORY / f"fedbn-{name}.service").read_text().replace("/opt/fedbn/bin", str(BIN_DIRECTORY))
    text = text.replace("/var/lib/fedbn", str(processes.state_dir)).replace("/etc/fedbn", str(processes.directory))
    settings = [line.split("=", 1) for line in text.splitlines() if line[:1].isupper()]
    env = dict(shlex.split(value)[0].split("=", 1) for key, value in settings if key == "Environment")
    env |= {key: os.fspath(value) for key, value in env_file.items()}
    _, *command = (env[token[2:-1]] if token[0] == "$" else token for token in dict(settings)["ExecStart"].split())
    return processes.start(*command, env=env), int(dict(settings)["SuccessExitStatus"])


@pytest.mark.parametrize("name", ["broker", "coordinator", "device"])
def test_unit_passes_systemd_verify(name):
    unit = DEPLOY_DIRECTORY / f"fedbn-{name}.service"
    result = subprocess.run([find_executable("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0 and unit.name not in result.stderr, result.stderr


def test_units_train_and_export_over_mutual_tls_and_run_until_sigterm(tmp_path):
    write_task(tmp_path, make_image_task(rounds={"count": 2, "min_clients": 1}))
    with ProvisionedMosquitto(tmp_path / "fleet", "pi") as broker, Processes(tmp_path) as processes:
        data_path = write_stripe_images(tmp_path, "pi")
        coordinator_unit = start_unit(
            processes, "coordinator", FEDBN_CREDENTIALS=broker.output_directory / "coordinator"
        )
        client_unit = start_unit(
            processes,
            "device",
            FEDBN_CREDENTIALS=broker.output_directory / "pi",
            FEDBN_DATA=data_path,
            FEDBN_ALLOW_PLAIN_UPDATES="1",
        )
        wait_until(lambda: (processes.state_dir / "model.onnx").exists() or not client_unit[0].is_running, 180)
        assert client_unit[0].is_running, client_unit[0].output
        wait_until(
            lambda: "1 of 1 devices have saved" in processes.start("fedbn-coordinator", "status").assert_success()
        )
        assert len(processes.start("fedbn-coordinator", "history").assert_success().splitlines()) == 3
        for process, success_exit_code in (client_unit, coordinator_unit):
            assert process.kill(signal.SIGTERM) == success_exit_code == 143
