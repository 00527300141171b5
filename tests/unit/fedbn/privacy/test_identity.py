import pytest

from coordinator.provisioning.certificates import create_authority
from coordinator.provisioning.fleet import provision_fleet
from fedbn.broker.settings import BrokerSettings
from fedbn.errors import FedbnError
from fedbn.privacy.identity import load_identity


@pytest.fixture
def directory(tmp_path):
    provision_fleet(tmp_path / "fleet", ["a"], hosts=["localhost"])
    return tmp_path / "fleet/a"


def test_identity_is_same_for_directory_and_for_separate_files(directory, tmp_path):
    other_ca_file = tmp_path / "other.crt"
    other_ca_file.write_bytes(create_authority().certificate_pem)
    files = {"cert_file": directory / "cert.crt", "key_file": directory / "private.key"}
    identities = [
        load_identity(settings, "a")
        for settings in (
            BrokerSettings(credentials=directory),
            BrokerSettings(credentials=directory, ca_file=other_ca_file),
            BrokerSettings(ca_file=directory / "ca.crt", **files),
        )
    ]
    for identity in identities:
        assert identity.verify_certificate(identities[0].certificate_der, "a") == identity.key.public_key()


def test_identity_is_none_without_certificate_for_that_name(directory):
    assert load_identity(BrokerSettings(), "a") is None
    assert load_identity(BrokerSettings(credentials=directory), "b") is None


def test_missing_fleet_authority_raises_error(directory):
    (directory / "ca.crt").write_bytes(create_authority().certificate_pem)
    with pytest.raises(FedbnError, match="cannot verify messages without the CA"):
        load_identity(BrokerSettings(credentials=directory), "a")


def test_unreadable_key_raises_error(directory):
    (directory / "private.key").write_text("truncated")
    with pytest.raises(FedbnError, match="cannot load the certificate"):
        load_identity(BrokerSettings(credentials=directory), "a")
