import subprocess

import pytest

from coordinator.provisioning.fleet import provision_fleet
from fedbn.broker.address import BrokerAddress
from fedbn.broker.connection import Connection
from fedbn.broker.settings import BrokerSettings
from fedbn.errors import FedbnError
from tests.support.brokers import find_executable


@pytest.fixture(scope="module")
def fleet_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fleet_directory")
    provision_fleet(directory, ["pi-1", "pi-2"], hosts=["localhost"], port=4321)
    return directory


@pytest.mark.parametrize("url", ["mqtt://user1:hunter2@hub", "user1:hunter2@hub", "mqtt://user1:hun/ter2@hub:x"])
def test_settings_reject_password_in_url_without_echoing_it(url):
    with pytest.raises(FedbnError, match="FEDBN_PASSWORD") as error_info:
        BrokerSettings((url,))
    assert "ter2" not in str(error_info.value)


def test_settings_omit_secrets_from_repr_and_address():
    settings = BrokerSettings(("wss://hub.example/mqtt?token=hunter2",), username="user1", password="hunter2")
    assert "hunter2" not in repr(settings)
    assert str(settings.parse_addresses()[0]) == "wss://hub.example:443/mqtt"


def test_certificates_require_tls(fleet_directory):
    assert BrokerSettings(("localhost",), fleet_directory / "pi-1").parse_addresses() == [
        BrokerAddress("mqtts", "localhost", 8883)
    ]
    with pytest.raises(FedbnError, match="not encrypted"):
        BrokerSettings(("mqtt://localhost",), fleet_directory / "pi-1")


def test_unusable_certificate_files_are_rejected_before_connecting(fleet_directory, tmp_path):
    def get_error_message(**settings):
        with pytest.raises(FedbnError) as error_info:
            Connection(BrokerSettings(("localhost",), **settings), "test", [], print)
        return str(error_info.value)

    encrypted_key = tmp_path / "encrypted.key"
    arguments = [
        "pkey",
        "-in",
        fleet_directory / "pi-1/private.key",
        "-out",
        encrypted_key,
        "-aes256",
        "-passout",
        "pass:x",
    ]
    subprocess.run([find_executable("openssl"), *arguments], check=True)
    assert "a single credentials directory" in get_error_message(credentials=fleet_directory)
    assert "CA certificate in PEM" in get_error_message(ca_file=fleet_directory / "mosquitto.conf")
    assert "matching pair" in get_error_message(
        credentials=fleet_directory / "pi-1", key_file=fleet_directory / "pi-2/private.key"
    )
    assert "has a passphrase" in get_error_message(credentials=fleet_directory / "pi-1", key_file=encrypted_key)
