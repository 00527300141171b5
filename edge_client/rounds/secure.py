"""The client side of secure aggregation, without I/O.

`answer_request` maps a session and a request to the next session and a reply. The caller commits that session before
it sends the reply. A session records each decision when it is first made, and a later request can only repeat it. No
restart or retry therefore masks two inputs with one mask, or reveals both kinds of share for one peer.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec
import numpy as np
from msgspec.structs import replace

from edge_client.rounds.sum_ledger import SumLedger
from fedbn.clipping import cap_sample_count
from fedbn.privacy.identity import Identity
from fedbn.privacy.secure_aggregation import keys
from fedbn.privacy.secure_aggregation.advertisement import sign_advertisement, verify_advertisement
from fedbn.privacy.secure_aggregation.group import Group, hash_members
from fedbn.privacy.secure_aggregation.masking import add_pairwise_masks, apply_mask
from fedbn.privacy.secure_aggregation.messages import (
    SECRET_BYTES,
    AdvertiseKeys,
    Advertisement,
    Confirmation,
    ConfirmSurvivors,
    DeclineError,
    EncryptedShares,
    MaskedInput,
    MaskInput,
    Reply,
    Request,
    RevealedShares,
    ShareKeys,
    Unmask,
    encode_canonically,
)
from fedbn.privacy.secure_aggregation.summand import GroupFormat, Summand, SummandCodec
from fedbn.protocol import Update
from fedbn.transfer import Blob


class Session(msgspec.Struct, frozen=True):
    """A client's secrets and decisions in one attempt. Each phase fills the fields that the previous one left empty."""

    attempt_id: str
    base_fingerprint: str
    summand_digest: bytes  # the only input that these secrets may mask
    min_clients: int
    context: bytes  # a hash of what all members must have in common: the attempt, and what they trained from
    encryption_key: bytes
    mask_key: bytes
    signing_key: bytes
    self_mask_seed: bytes
    advertisement: Advertisement
    update_key: str
    membership: dict[str, Advertisement] = {}
    own_shares: bytes = b""  # a pair: the share of a self-mask seed, then the share of a mask key
    sent_ciphertexts: dict[str, bytes] = {}
    peer_shares: dict[str, bytes] = {}  # the pair from each peer with which the input is masked
    masked_input_digest: bytes = b""
    survivor_ids: frozenset[str] = frozenset()

    @property
    def group(self) -> Group:
        return Group(self.membership, self.min_clients)


@dataclass(frozen=True)
class SecureParticipant:
    """Answers requests for the committed `update`, whose `summand_blob` never leaves the client."""

    client_id: str
    identity: Identity | None
    update: Update
    summand_blob: Blob
    codec: SummandCodec
    training_digest: str  # from `compute_training_digest`; members add their updates only if it is equal
    ledger: SumLedger
    run_id: str
    update_key: str  # from `compute_update_key`

    def answer_request(self, session: Session | None, request: Request) -> tuple[Session, Reply]:
        """Return the session to commit, and the reply. Raises `DeclineError` if `request` must not be answered."""
        if isinstance(request, AdvertiseKeys):
            session = self._open_session(session, request)
            return session, session.advertisement
        if session is None or session.attempt_id != request.attempt_id:
            raise DeclineError("lost", "the request belongs to an attempt whose keys this device does not have")
        if isinstance(request, ShareKeys | MaskInput) and not self._is_for_update(session):
            raise DeclineError("lost", "this device has trained again since it advertised its keys")
        try:
            match request:
                case ShareKeys():
                    session = self._share_keys(session, request.membership)
                    return session, EncryptedShares(session.sent_ciphertexts)
                case MaskInput():
                    session = self._accept_shares(session, request.ciphertexts)
                    masked_input = self._mask_input(session)
                    digest = hashlib.sha256(masked_input.masked_words).digest()
                    if session.masked_input_digest not in (b"", digest):
                        raise DeclineError("lost", "this device cannot reproduce the input that it has already masked")
                    return replace(session, masked_input_digest=digest), masked_input
                case ConfirmSurvivors():
                    session = self._accept_survivors(session, request.survivor_ids)
                    message = session.group.get_survivors_message(session.survivor_ids)
                    return session, Confirmation(keys.sign_message(session.signing_key, message))
                case Unmask():
                    session = self._accept_survivors(session, request.survivor_ids)
                    return session, self._reveal_shares(session, request.signatures)
        except ValueError as error:
            raise DeclineError("invalid", str(error)) from error

    def _is_for_update(self, session: Session) -> bool:
        is_same_summand = session.summand_digest == self.summand_blob.descriptor.sha256
        return is_same_summand and session.base_fingerprint == self.update.base_fingerprint

    def _open_session(self, session: Session | None, request: AdvertiseKeys) -> Session:
        base_fingerprint = self.update.base_fingerprint
        if request.base_fingerprint != base_fingerprint:
            raise DeclineError("lost", "this device has no update for the weights of the request")
        if session is not None and session.base_fingerprint == base_fingerprint:
            if session.attempt_id == request.attempt_id and self._is_for_update(session):
                return session
            if session.survivor_ids:  # the difference between two sums could be one client's update
                raise DeclineError("spent", "this device's update is already part of a confirmed sum")
        context = hashlib.sha256(encode_canonically((request.attempt_id, self.training_digest))).digest()
        encryption_key, mask_key, signing_key, self_mask_seed = (keys.generate_secret() for _ in range(4))
        sample_count = cap_sample_count(self.codec.manifest, self.update.sample_count, self.update.step_count)
        advertisement = Advertisement(
            keys.get_agreement_key(encryption_key),
            keys.get_agreement_key(mask_key),
            keys.get_verification_key(signing_key),
            Summand.from_bytes(self.summand_blob.data).get_stats(sample_count, self.update.step_count),
            self.ledger.find_earlier_sum(self.update_key, self.run_id),
        )
        if self.identity is not None:
            advertisement = sign_advertisement(self.identity, advertisement, self.client_id, context)
        return Session(
            request.attempt_id,
            base_fingerprint,
            self.summand_blob.descriptor.sha256,
            self.codec.manifest.task.rounds.min_clients,
            context,
            encryption_key,
            mask_key,
            signing_key,
            self_mask_seed,
            advertisement,
            self.update_key,
        )

    def _share_keys(self, session: Session, membership: dict[str, Advertisement]) -> Session:
        if membership.get(self.client_id) != session.advertisement:
            raise DeclineError("lost", "the membership does not contain this device's current keys")
        if session.membership:
            _require(membership == session.membership, "the membership has changed")
            return session
        group = Group(membership, session.min_clients)
        _require(
            len(membership) >= group.threshold, f"the group has {len(membership)} devices, expected {group.threshold}"
        )
        public_keys = [
            key for item in membership.values() for key in (item.encryption_key, item.mask_key, item.signing_key)
        ]
        _require(len(set(public_keys)) == len(public_keys), "the membership contains a key twice")
        if {item.earlier_sum for item in membership.values()} not in ({b""}, {hash_members(membership)}):
            raise DeclineError("repeated", "an earlier run has summed some of these updates with other ones")
        peer_ids = membership.keys() - {self.client_id}
        if self.identity is not None:
            for peer_id in peer_ids:
                verify_advertisement(self.identity, membership[peer_id], peer_id, session.context)
        seed_shares, key_shares = group.split_secret(session.self_mask_seed), group.split_secret(session.mask_key)
        pairs = {client_id: seed_shares[client_id] + key_shares[client_id] for client_id in membership}
        ciphertexts = {
            peer_id: keys.encrypt_message(key, pairs[peer_id], encode_canonically((self.client_id, peer_id)))
            for peer_id, key in _derive_encryption_keys(session, group, peer_ids).items()
        }
        return replace(session, membership=membership, own_shares=pairs[self.client_id], sent_ciphertexts=ciphertexts)

    def _accept_shares(self, session: Session, ciphertexts: dict[str, bytes]) -> Session:
        group = session.group
        _require(ciphertexts.keys() <= session.sent_ciphertexts.keys(), "a share comes from outside the membership")
        _require(len(ciphertexts) + 1 >= group.threshold, f"fewer than {group.threshold} devices have sent shares")
        peer_shares = {
            peer_id: keys.decrypt_message(key, ciphertexts[peer_id], encode_canonically((peer_id, self.client_id)))
            for peer_id, key in _derive_encryption_keys(session, group, ciphertexts.keys()).items()
        }
        _require(all(len(pair) == 2 * SECRET_BYTES for pair in peer_shares.values()), "a share has an invalid size")
        _require(session.peer_shares in ({}, peer_shares), "the set of devices that sent shares has changed")
        if not session.peer_shares and not session.advertisement.earlier_sum:
            self.ledger.record_sum(session.update_key, self.run_id, hash_members(session.membership))
        return replace(session, peer_shares=peer_shares)

    def _mask_input(self, session: Session) -> MaskedInput:
        group_format, summand = GroupFormat(self.codec, session.membership), Summand.from_bytes(self.summand_blob.data)
        vectors = group_format.quantize_summand(summand, self.client_id)
        apply_mask(vectors, session.self_mask_seed, np.add)
        peer_keys = {peer_id: session.membership[peer_id].mask_key for peer_id in session.peer_shares}
        add_pairwise_masks(vectors, self.client_id, session.mask_key, peer_keys)
        return MaskedInput(group_format.pack_vectors(vectors), summand.unmasked_statistics)

    def _accept_survivors(self, session: Session, survivor_ids: frozenset[str]) -> Session:
        threshold = session.group.threshold
        _require(self.client_id in survivor_ids, "this device is not among the survivors")
        _require(survivor_ids <= {self.client_id, *session.peer_shares}, "a survivor has sent no shares")
        _require(len(survivor_ids) >= threshold, f"the sum has {len(survivor_ids)} devices, expected {threshold}")
        _require(session.survivor_ids in (frozenset(), survivor_ids), "the set of survivors has changed")
        if not session.survivor_ids and survivor_ids != session.membership.keys():
            if session.advertisement.earlier_sum:
                raise DeclineError("repeated", "a member of an earlier run's sum of the same updates has dropped out")
            self.ledger.record_sum(session.update_key, self.run_id, hash_members(survivor_ids))
        return replace(session, survivor_ids=survivor_ids)

    def _reveal_shares(self, session: Session, signatures: dict[str, bytes]) -> RevealedShares:
        group, survivor_ids = session.group, session.survivor_ids
        valid_count = sum(group.is_confirmation_valid(*item, survivor_ids) for item in signatures.items())
        _require(valid_count >= group.threshold, f"{valid_count} devices confirmed the sum, expected {group.threshold}")
        pairs = {self.client_id: session.own_shares, **session.peer_shares}
        return RevealedShares(
            self_mask_seed=session.self_mask_seed,
            seed_shares={client_id: pairs[client_id][:SECRET_BYTES] for client_id in survivor_ids},
            key_shares={client_id: pairs[client_id][SECRET_BYTES:] for client_id in pairs.keys() - survivor_ids},
        )


def _derive_encryption_keys(session: Session, group: Group, peer_ids: Iterable[str]) -> dict[str, bytes]:
    """Return the key for the shares of each peer. It matches the peer's only for the same context and membership."""
    public_keys = {peer_id: group.membership[peer_id].encryption_key for peer_id in peer_ids}
    context = b"fedbn-edge shares" + session.context + group.digest
    return keys.derive_shared_keys(session.encryption_key, public_keys, context)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise DeclineError("invalid", message)
