"""Authenticates a client's advertised keys to the other members of its group."""

from msgspec.structs import replace

from fedbn.privacy.identity import COORDINATOR_NAME, AuthenticationError, Identity, verify_signature
from fedbn.privacy.secure_aggregation.messages import Advertisement, DeclineError, encode_canonically


def sign_advertisement(
    identity: Identity, advertisement: Advertisement, client_id: str, context: bytes
) -> Advertisement:
    signature = identity.sign_message(_get_signed_bytes(advertisement, client_id, context))
    return replace(advertisement, certificate=identity.certificate_der, signature=signature)


def verify_advertisement(identity: Identity, advertisement: Advertisement, client_id: str, context: bytes) -> None:
    """Raise `DeclineError` unless the holder of this fleet's certificate for `client_id` signed `advertisement`."""
    try:
        if client_id == COORDINATOR_NAME:
            raise AuthenticationError("the coordinator cannot be a member")
        key = identity.verify_certificate(advertisement.certificate, client_id)
        verify_signature(key, advertisement.signature, _get_signed_bytes(advertisement, client_id, context))
    except AuthenticationError as error:
        raise DeclineError(
            "unauthenticated",
            f"the keys of {client_id!a:.70} are not authentic, because {error}: "
            "start serve and every device with --credentials from one 'fedbn-coordinator provision' directory",
        ) from error


def _get_signed_bytes(advertisement: Advertisement, client_id: str, context: bytes) -> bytes:
    unsigned = replace(advertisement, certificate=b"", signature=b"")
    return encode_canonically(("fedbn-edge advertisement", context, client_id, unsigned))
