import click
import pytest
from click.testing import CliRunner

from coordinator.provisioning.fleet import provision_fleet
from fedbn.broker.options import broker_options
from fedbn.broker.settings import BrokerSettings
from fedbn.errors import FedbnError


@pytest.fixture(scope="module")
def fleet_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fleet_directory")
    provision_fleet(directory, ["pi-1", "pi-2"], hosts=["localhost"], port=4321)
    return directory


def parse_options(*arguments, **environment):
    @click.command()
    @broker_options
    def command(broker):
        return broker

    result = CliRunner().invoke(command, arguments, env=environment, standalone_mode=False, catch_exceptions=False)
    return result.return_value


def test_password_is_read_only_from_variable_or_file(tmp_path):
    (tmp_path / "password").write_text(" from a file\n")
    assert parse_options("--username", "user1", FEDBN_PASSWORD="secret").password == "secret"
    assert parse_options("--username", "user1", "--password-file", f"{tmp_path}/password").password == " from a file"
    with pytest.raises(click.NoSuchOption):
        parse_options("--username", "user1", "--password", "secret")
    with pytest.raises(FedbnError, match="add --username"):
        parse_options(FEDBN_PASSWORD="secret")


def test_broker_option_and_variable_accept_several_urls():
    assert parse_options("--broker", "a", "--broker", "b").urls == ("a", "b")
    assert parse_options(FEDBN_BROKER="a b").urls == ("a", "b")
    assert parse_options().urls == ()


def test_credentials_provide_client_id_and_broker_url(fleet_directory):
    settings = parse_options("--credentials", str(fleet_directory / "pi-1"))
    assert (settings.read_client_id(), settings.urls) == ("pi-1", ("mqtts://localhost:4321",))
    assert BrokerSettings(("localhost",)).read_client_id() is None
