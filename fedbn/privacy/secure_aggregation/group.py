"""One group of clients whose summands are added: its threshold, its secret shares, and what its members sign."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Set

from Crypto.Protocol.SecretSharing import Shamir

from fedbn.privacy.secure_aggregation.keys import is_signature_valid
from fedbn.privacy.secure_aggregation.messages import Advertisement, encode_canonically

_MIN_GROUP_SIZE = 8  # in a round with at least that many clients
_DROPOUT_MARGIN = 1.25


def split_into_groups(client_ids: Iterable[str], min_clients: int) -> list[list[str]]:
    """Return groups that can lose a fifth of their members and keep `min_clients`, or one group if there are too few.

    A group's size depends on `min_clients`, and not on the size of the fleet.
    """
    sorted_ids = sorted(client_ids)
    group_count = len(sorted_ids) // max(_MIN_GROUP_SIZE, math.ceil(_DROPOUT_MARGIN * min_clients)) or 1
    return [sorted_ids[index::group_count] for index in range(group_count)]


def form_groups(advertisements: Mapping[str, Advertisement], min_clients: int) -> list[list[str]]:
    """Return groups of at least `min_clients`. An update of an earlier run is used only with that run's whole group."""
    ids_by_earlier_sum: dict[bytes, list[str]] = {}
    for client_id, advertisement in sorted(advertisements.items()):
        ids_by_earlier_sum.setdefault(advertisement.earlier_sum, []).append(client_id)
    groups = split_into_groups(ids_by_earlier_sum.pop(b"", []), min_clients)
    groups += [member_ids for digest, member_ids in ids_by_earlier_sum.items() if digest == hash_members(member_ids)]
    return [member_ids for member_ids in groups if len(member_ids) >= min_clients]


def hash_members(member_ids: Iterable[str]) -> bytes:
    return hashlib.sha256(encode_canonically(sorted(member_ids))).digest()


class Group:
    """`threshold` is a majority, so two different sets of survivors cannot both be confirmed."""

    def __init__(self, membership: Mapping[str, Advertisement], min_clients: int) -> None:
        self.membership = dict(sorted(membership.items()))
        self.threshold = max(min_clients, len(membership) // 2 + 1)
        self.digest = hashlib.sha256(encode_canonically(self.membership)).digest()
        self._share_indices = {client_id: index for index, client_id in enumerate(self.membership, 1)}

    def split_secret(self, secret: bytes) -> dict[str, bytes]:
        """Return one Shamir share of `secret` for each member."""
        shares = dict(Shamir.split(self.threshold, len(self.membership), secret))
        return {client_id: shares[index] for client_id, index in self._share_indices.items()}

    def combine_shares(self, shares: Mapping[str, bytes]) -> bytes:
        """Return the secret, given at least `threshold` shares that are keyed by the member that held them."""
        points = [(self._share_indices[client_id], share) for client_id, share in shares.items()]
        return Shamir.combine(points[: self.threshold])

    def get_survivors_message(self, survivor_ids: Set[str]) -> bytes:
        """Return what a member signs to confirm `survivor_ids`."""
        return encode_canonically(("fedbn-edge survivors", self.digest, sorted(survivor_ids)))

    def is_confirmation_valid(self, client_id: str, signature: bytes, survivor_ids: Set[str]) -> bool:
        message = self.get_survivors_message(survivor_ids)
        return client_id in survivor_ids and is_signature_valid(
            self.membership[client_id].signing_key, signature, message
        )
