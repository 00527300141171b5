"""A directory provisioned by release 62f07ee. The fixture has no keys or certificates: the test generates them."""

import json
from datetime import datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedbn.broker.settings import BrokerSettings


def make_name(common_name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


@pytest.fixture
def fleet_directory(release_directory):
    directory = release_directory / "fleet"
    for path in (directory / "mosquitto.conf", directory / "authority/ledger.json"):
        content = path.read_text().replace("FLEET_DIRECTORY", str(directory))
        path.write_text(content.replace("user root", f"user {directory.owner()}"))

    ca_key = ec.generate_private_key(ec.SECP256R1())

    def sign_certificate(name, key, serial_number):
        validity = datetime(1970, 1, 1), datetime(9999, 12, 31)
        builder = x509.CertificateBuilder(make_name("CA"), make_name(name), key.public_key(), serial_number, *validity)
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    ca_certificate = sign_certificate("CA", ca_key, 1)
    for name, serial_number in {"authority": None, "broker": "2", **read_ledger(directory)["issued"]}.items():
        key = ec.generate_private_key(ec.SECP256R1()) if serial_number else ca_key
        key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        (directory / name / "private.key").write_bytes(key_pem)
        (directory / name / "ca.crt").write_bytes(ca_certificate)
        if serial_number:
            (directory / name / "cert.crt").write_bytes(sign_certificate(name, key, int(serial_number, 16)))
    return directory


def read_ledger(directory):
    return json.loads((directory / "authority/ledger.json").read_text())


def read_certificate(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


def test_provision_adds_client_without_changing_existing_files(processes, fleet_directory):
    paths = [fleet_directory / "mosquitto.conf", *fleet_directory.glob("*/*.crt"), *fleet_directory.glob("*/*.key")]
    contents = [path.read_bytes() for path in paths]
    processes.start("fedbn-coordinator", "provision", "--out", "fleet", "pi-1", "pi-4").assert_success()
    assert [path.read_bytes() for path in paths] == contents
    ca_certificate = read_certificate(fleet_directory / "authority/ca.crt")
    read_certificate(fleet_directory / "pi-4/cert.crt").verify_directly_issued_by(ca_certificate)


def test_provision_adds_prediction_topics_and_requests_restart_once(processes, fleet_directory):
    acl_path = fleet_directory / "broker/acl"
    released_rules = {line for line in acl_path.read_text().splitlines() if not line.startswith("#")}
    outputs = [processes.start("fedbn-coordinator", "provision", "--out", "fleet").assert_success() for _ in range(2)]
    assert ["Restart the broker" in output for output in outputs] == [True, False]
    assert set(acl_path.read_text().splitlines()) >= {*released_rules, "pattern readwrite fedbn/+/predictions/%u"}


def test_provision_keeps_earlier_revocations(processes, fleet_directory):
    ledger = read_ledger(fleet_directory)
    processes.start("fedbn-coordinator", "provision", "--out", "fleet", "--revoke", "pi-2").assert_success()
    revocation_list = x509.load_pem_x509_crl((fleet_directory / "broker/revoked.crl").read_bytes())
    assert {f"{entry.serial_number:x}" for entry in revocation_list} == {*ledger["revoked"], ledger["issued"]["pi-2"]}


def test_credentials_directory_supplies_url_and_key(fleet_directory):
    settings = BrokerSettings(credentials=fleet_directory / "pi-1")
    assert (settings.urls, settings.key_file) == (("mqtts://127.0.0.1:8883",), fleet_directory / "pi-1/private.key")
