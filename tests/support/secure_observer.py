"""Checks the rules of secure aggregation against the requests that clients receive and the replies that they offer."""

import msgspec

from edge_client.rounds.secure import Session
from fedbn.privacy.secure_aggregation.messages import (
    ConfirmSurvivors,
    Decline,
    MaskedInput,
    RevealedShares,
    Unmask,
    decode_reply,
    decode_request,
)
from tests.support.invariants import Invariant, check_invariant


class SecureAggregationObserver:
    def __init__(self, min_clients):
        self.committed_attempt_ids = set()
        self.revealed_key_count = 0
        self._min_clients = min_clients
        self._inputs_by_seed = {}
        self._share_kinds_by_mask_key = {}
        self._survivors_by_contribution = {}  # keyed by base fingerprint and client id

    def observe_saved_aggregation(self, data):
        self.committed_attempt_ids.add(msgspec.msgpack.decode(data)["attempt_id"])

    def observe_request(self, payload):
        request = decode_request(payload)
        if isinstance(request, ConfirmSurvivors | Unmask):
            check_invariant(Invariant.SURVIVORS_COMMITTED_FIRST, request.attempt_id in self.committed_attempt_ids)

    def observe_reply(self, payload, committed_session):
        reply = decode_reply(payload)
        if isinstance(reply, Decline):
            return
        check_invariant(Invariant.SESSION_COMMITTED_FIRST, committed_session)
        session = msgspec.msgpack.decode(committed_session, type=Session)
        if isinstance(reply, MaskedInput):
            check_invariant(Invariant.SESSION_COMMITTED_FIRST, session.peer_shares)
            check_invariant(
                Invariant.SINGLE_USE_MASK, self._inputs_by_seed.setdefault(session.self_mask_seed, reply) == reply
            )
        elif isinstance(reply, RevealedShares):
            self._observe_shares(session, reply)

    def _observe_shares(self, session, reply):
        survivor_ids = reply.seed_shares.keys()
        self.revealed_key_count += len(reply.key_shares)
        check_invariant(Invariant.SESSION_COMMITTED_FIRST, session.survivor_ids)
        for kind, peer_ids in (("seed", survivor_ids), ("key", reply.key_shares)):
            for peer_id in peer_ids:
                first_kind = self._share_kinds_by_mask_key.setdefault(session.membership[peer_id].mask_key, kind)
                check_invariant(Invariant.SINGLE_SHARE_KIND, first_kind == kind)
        own_kind = self._share_kinds_by_mask_key.setdefault(session.advertisement.mask_key, "seed")
        check_invariant(Invariant.SINGLE_SHARE_KIND, own_kind == "seed")
        check_invariant(Invariant.QUORUM, len(survivor_ids) >= self._min_clients)
        for client_id in survivor_ids:
            first_sum = self._survivors_by_contribution.setdefault((session.base_fingerprint, client_id), survivor_ids)
            check_invariant(Invariant.SINGLE_SUM, first_sum == survivor_ids)
