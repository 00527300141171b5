"""Identities from a fleet's CA, without files."""

from coordinator.provisioning.certificates import issue_client_certificate
from fedbn.privacy.identity import Identity


def make_identity(authority, name):
    key_pair = issue_client_certificate(authority, name)
    return Identity(authority.certificate, key_pair.certificate, key_pair.key)
