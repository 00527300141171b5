import subprocess

import pytest
from click.testing import CliRunner

from coordinator.cli.provision import provision_command
from coordinator.provisioning import apparmor


@pytest.mark.parametrize("has_profile", [False, True])
def test_provision_prints_apparmor_rule_only_when_profile_exists(tmp_path, monkeypatch, has_profile):
    monkeypatch.setattr(apparmor, "APPARMOR_PROFILE_PATH", tmp_path if has_profile else tmp_path / "absent")
    arguments = ["--host", "127.0.0.1", "--out", str(tmp_path / "it's [a] fleet")]
    output = CliRunner().invoke(provision_command, arguments, catch_exceptions=False).output
    commands = [line.partition(" | ")[0] for line in output.splitlines() if "sudo tee" in line]
    rules = [subprocess.check_output(command, shell=True, text=True) for command in commands]
    assert rules == [f'"{tmp_path}/it\'s \\[a\\] fleet/{{mosquitto.conf,broker/*}}" r,\n'] * has_profile
