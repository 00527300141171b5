import shutil
import stat
import subprocess

import pytest
from click.testing import CliRunner

from coordinator.cli.provision import provision_command
from coordinator.provisioning import index
from coordinator.provisioning.fleet import provision_fleet
from fedbn.errors import FedbnError
from tests.support.brokers import find_executable


def run_provision(*arguments):
    return CliRunner().invoke(provision_command, list(map(str, arguments)), catch_exceptions=False)


def read_all_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def passes_openssl_verify(fleet_directory, name, *options):
    command = [
        "verify",
        "-x509_strict",
        "-CAfile",
        fleet_directory / "authority/ca.crt",
        *options,
        fleet_directory / name / "cert.crt",
    ]
    return subprocess.run([find_executable("openssl"), *command], capture_output=True).returncode == 0


@pytest.fixture
def fleet_directory(tmp_path):
    provision_fleet(tmp_path / "fleet", ["pi-1", "pi-2"], hosts=["hub.example", "192.0.2.7"])
    return tmp_path / "fleet"


def test_each_directory_has_only_its_own_private_key(fleet_directory):
    keys = sorted(fleet_directory.rglob("*.key"))
    assert [key.parent.name for key in keys] == ["authority", "broker", "coordinator", "pi-1", "pi-2"]
    assert len({key.read_bytes() for key in keys}) == 5
    assert {stat.S_IMODE(key.stat().st_mode) for key in keys} == {0o600}
    assert [
        path.name for path, content in read_all_files(fleet_directory / "pi-1").items() if b"PRIVATE" in content
    ] == ["private.key"]


@pytest.mark.parametrize("clock_s", [60, 946_684_800, 4_102_444_800], ids=["1970", "2000", "2100"])
def test_certificates_are_valid_at_any_system_time(fleet_directory, clock_s):
    options = ["-attime", str(clock_s), "-crl_check", "-CRLfile", fleet_directory / "broker/revoked.crl"]
    assert passes_openssl_verify(fleet_directory, "pi-1", "-purpose", "sslclient", *options)
    assert passes_openssl_verify(
        fleet_directory, "broker", "-purpose", "sslserver", "-verify_hostname", "hub.example", *options
    )
    assert passes_openssl_verify(fleet_directory, "broker", "-verify_ip", "192.0.2.7", *options)


def test_certificates_are_restricted_to_client_or_server_usage(fleet_directory):
    assert not passes_openssl_verify(fleet_directory, "pi-1", "-purpose", "sslserver")
    assert not passes_openssl_verify(fleet_directory, "broker", "-purpose", "sslclient")


def test_reprovisioning_adds_clients_and_preserves_other_files(fleet_directory):
    with (fleet_directory / "mosquitto.conf").open("a") as config:
        config.write("log_type all\n")
    shutil.rmtree(fleet_directory / "pi-2")  # as if moved to its client
    original_files = read_all_files(fleet_directory)
    output = run_provision("--out", fleet_directory, "pi-1", "pi-2", "pi-3").output
    changed_paths = {
        str(path)
        for path, content in read_all_files(fleet_directory).items()
        if original_files.get(path, content) != content
    }
    assert changed_paths == {"authority/ledger.json", "broker/revoked.crl"}
    assert passes_openssl_verify(fleet_directory, "pi-3") and not (fleet_directory / "pi-2").exists()
    assert "Unchanged: pi-1, pi-2" in output and "Restart" not in output


def test_new_host_and_port_update_all_files_and_back_up_edited_config(fleet_directory):
    (fleet_directory / "mosquitto.conf").write_text("# first edit\n")
    output = run_provision("--out", fleet_directory, "--host", "New.example", "--port", 9000).output
    assert all(
        passes_openssl_verify(fleet_directory, "broker", "-verify_hostname", host)
        for host in ("hub.example", "new.example")
    )
    assert (fleet_directory / "pi-1/broker.url").read_text() == "mqtts://new.example:9000\n"
    assert "\nlistener 9000\n" in (fleet_directory / "mosquitto.conf").read_text()
    assert "mosquitto.conf.edited-1" in output and "Restart the broker" in output
    (fleet_directory / "mosquitto.conf").write_text("# second edit\n")
    run_provision("--out", fleet_directory, "--port", 9001)
    assert [(fleet_directory / f"mosquitto.conf.edited-{number}").read_text() for number in (1, 2)] == [
        "# first edit\n",
        "# second edit\n",
    ]


def test_provisioning_succeeds_when_uid_has_no_name(fleet_directory, monkeypatch):
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert run_provision("--out", fleet_directory, "--port", 9000).exit_code == 0
    config = (fleet_directory / "mosquitto.conf").read_text()
    assert "\nlistener 9000\n" in config and "\nuser " not in config


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["coordinator"], "'coordinator' is reserved"),
        (["Coordinator"], "'Coordinator' is reserved"),
        (["authority"], "is reserved"),
        (["../pi"], "client id"),
        (["pi/+"], "client id"),
        (["pi-1", "PI-1"], "case-insensitive file system"),
        (["--revoke", "pi1"], "has no certificate to revoke"),
        (["--host", "mqtts://hub"], "no scheme or port"),
        (["--host", "hub:8883"], "no scheme or port"),
        (["--host", "0.0.0.0"], "that devices connect to"),
        (["--host", "hub\nallow_anonymous true"], "no scheme or port"),
    ],
)
def test_invalid_arguments_change_no_files(fleet_directory, tmp_path, arguments, expected_text):
    original_files = read_all_files(tmp_path)
    for directory in (fleet_directory, tmp_path / "new"):
        result = run_provision("--out", directory, "--host", "hub.example", "pi-9", *arguments)
        assert result.exit_code == 1 and expected_text in result.output and result.output.count("\n") == 1
    assert read_all_files(tmp_path) == original_files and not (tmp_path / "new").exists()


def test_provisioning_does_not_overwrite_unknown_files(fleet_directory, tmp_path):
    (fleet_directory / "pi-1/notes.txt").write_text("user notes")
    provision_fleet(fleet_directory, [], revoke=["pi-1"])
    assert [path.name for path in (fleet_directory / "pi-1").iterdir()] == ["notes.txt"]
    shutil.copytree(fleet_directory / "pi-2", fleet_directory / "pi-3")
    with pytest.raises(FedbnError, match="key that is not in this fleet's index"):
        provision_fleet(fleet_directory, ["pi-3"])
    with pytest.raises(FedbnError, match="new or empty directory"):
        provision_fleet(tmp_path, ["pi"], hosts=["hub"])
    with pytest.raises(FedbnError, match="requires --host"):
        provision_fleet(tmp_path / "new", ["pi"])


@pytest.mark.parametrize("name", ["ledger.json", "private.key", "ca.crt"])
def test_corrupt_authority_raises_instead_of_being_recreated(fleet_directory, name):
    for corrupt_file in (lambda path: path.write_bytes(bytes(100)), lambda path: path.unlink()):
        corrupt_file(fleet_directory / "authority" / name)
        with pytest.raises(FedbnError, match="restore it"):
            provision_fleet(fleet_directory, ["pi-3"])


def test_provisioning_rejects_more_than_max_clients(fleet_directory, monkeypatch):
    monkeypatch.setattr(index, "MAX_CLIENTS", 3)
    assert provision_fleet(fleet_directory, ["pi-3"]).issued_names == ["pi-3"]
    with pytest.raises(FedbnError, match="at most 3 devices"):
        provision_fleet(fleet_directory, ["pi-4"])


def test_provisioning_rejects_other_user(fleet_directory, monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: fleet_directory.stat().st_uid + 1)
    with pytest.raises(FedbnError, match=f"sudo -u {fleet_directory.owner()}"):
        provision_fleet(fleet_directory, [], revoke=["pi-1"])
