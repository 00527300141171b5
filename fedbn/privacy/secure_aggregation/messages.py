"""The requests and replies of one attempt at secure aggregation. Each is transferred as a blob."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from fedbn.codecs.base import CodecError
from fedbn.protocol import PositiveCount, Token
from fedbn.transfer import Blob

SECRET_BYTES = 32
MAX_GROUP_SIZE = 256

Key = Annotated[bytes, Meta(min_length=SECRET_BYTES, max_length=SECRET_BYTES)]  # also a seed or a share
ShortBytes = Annotated[bytes, Meta(max_length=128)]  # a signature, or an encrypted pair of shares
BytesByClient = Annotated[dict[str, ShortBytes], Meta(max_length=MAX_GROUP_SIZE)]
Norm = Annotated[float, Meta(ge=0, le=1e30)]

DeclineReason = Literal["lost", "spent", "repeated", "unauthenticated", "invalid"]
DECLINE_DESCRIPTIONS: dict[DeclineReason, str] = {
    "lost": "it no longer has the keys of this attempt",
    "spent": "it has already confirmed another sum of this round",
    "repeated": "an earlier sum had the same update, and the difference could expose one device's",
    "unauthenticated": "another device's keys are not signed with a certificate of its fleet (see its log)",
    "invalid": "the request violates the protocol (see its log)",
}


class DeclineError(Exception):
    """A client must not answer a request. Only `reason` is sent to the coordinator."""

    def __init__(self, reason: DeclineReason, message: str) -> None:
        super().__init__(message)
        self.reason: DeclineReason = reason


class _Struct(msgspec.Struct, frozen=True, array_like=True):
    pass


class SummandStats(_Struct, frozen=True):
    """What a client discloses about its summand. Each norm is rounded up to a power of the square root of 2."""

    sample_count: PositiveCount
    step_count: PositiveCount
    parameter_norm: Norm
    coarse_norm: Norm
    statistics_norm: Norm


class Advertisement(_Struct, frozen=True, tag=0):
    """A client's public keys for one attempt. `certificate` and `signature` are empty if it has no certificate."""

    encryption_key: Key
    mask_key: Key
    signing_key: Key
    stats: SummandStats
    earlier_sum: ShortBytes = b""  # `hash_members` of the sum that had the same update in an earlier run, if any
    certificate: Annotated[bytes, Meta(max_length=2048)] = b""
    signature: ShortBytes = b""


class EncryptedShares(_Struct, frozen=True, tag=1):
    ciphertexts: BytesByClient  # keyed by recipient


class MaskedInput(_Struct, frozen=True, tag=2):
    masked_words: bytes
    unmasked_statistics: bytes


class Confirmation(_Struct, frozen=True, tag=3):
    signature: ShortBytes


class RevealedShares(_Struct, frozen=True, tag=4):
    """Shares of the survivors' self-mask seeds, and of the dropped clients' private mask keys."""

    self_mask_seed: Key  # the sender's own, which saves the coordinator from combining its shares
    seed_shares: dict[str, Key]
    key_shares: dict[str, Key]


class Decline(_Struct, frozen=True, tag=5):
    reason: DeclineReason


Membership = Annotated[dict[str, Advertisement], Meta(max_length=MAX_GROUP_SIZE)]


class _Request(_Struct, frozen=True):
    attempt_id: Token


class AdvertiseKeys(_Request, frozen=True, tag=0):
    base_fingerprint: Token


class ShareKeys(_Request, frozen=True, tag=1):
    membership: Membership


class MaskInput(_Request, frozen=True, tag=2):
    ciphertexts: BytesByClient  # keyed by sender


class ConfirmSurvivors(_Request, frozen=True, tag=3):
    survivor_ids: frozenset[str]


class Unmask(_Request, frozen=True, tag=4):
    survivor_ids: frozenset[str]
    signatures: BytesByClient


Request = AdvertiseKeys | ShareKeys | MaskInput | ConfirmSurvivors | Unmask
Reply = Advertisement | EncryptedShares | MaskedInput | Confirmation | RevealedShares | Decline


def encode_canonically(value: object) -> bytes:
    """Return `value` as MessagePack with sorted keys and sets, so that equal values give equal bytes."""
    return msgspec.msgpack.encode(value, order="deterministic")


def encode_request(request: Request) -> Blob:
    return Blob.from_bytes(encode_canonically(request))


def decode_request(payload: bytes) -> Request:
    try:
        return msgspec.msgpack.decode(payload, type=Request)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DeclineError("invalid", f"the request is malformed ({error!a:.160})") from error


def decode_reply(payload: bytes) -> Reply:
    try:
        return msgspec.msgpack.decode(payload, type=Reply)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CodecError(f"it is not a secure aggregation reply ({error!a:.160})") from error
