"""A round with secure aggregation: forms groups from the clients that have trained, and takes them through the phases.

Until the survivors are committed, no client has revealed a share, so a failed attempt is restarted with new keys. From
then on the survivors are final: the round can only finish that sum or discard it, because the difference between two
sums could be one client's update.
"""

import hashlib
import logging
from typing import Literal

import msgspec

from coordinator.aggregation.masked_sum import GroupAverage, MaskedSum, SavedSum
from coordinator.aggregation.unmasking import Unmasker
from coordinator.rounds.client_manager import ClientManager, ClientState
from coordinator.rounds.round import Round
from coordinator.rounds.secure_group import SecureGroup
from coordinator.state.server_state import ServerState
from fedbn.clipping import cap_sample_count
from fedbn.codecs.base import CodecError
from fedbn.codecs.linear import Broadcast
from fedbn.errors import FedbnError
from fedbn.formatting import format_truncated_list
from fedbn.limits import MAX_MESSAGE_BYTES, MAX_SECURE_MIN_CLIENTS
from fedbn.privacy.secure_aggregation.group import Group, form_groups
from fedbn.privacy.secure_aggregation.messages import (
    DECLINE_DESCRIPTIONS,
    AdvertiseKeys,
    Advertisement,
    Decline,
    decode_reply,
    encode_request,
)
from fedbn.privacy.secure_aggregation.summand import SummandCodec
from fedbn.protocol import Update, get_takeover_timeout_s
from fedbn.transfer import Blob

logger = logging.getLogger(__name__)

_INITIAL_RESTART_TIMEOUT_S = 2.0
_RESTART_BACKOFF = 4
_REVEAL_TIMEOUT_S = 1.0  # after `threshold` replies; each further one saves a slow reconstruction of a seed
_MAX_LISTED_CLIENTS = 4


class _SavedAggregation(msgspec.Struct):
    base_fingerprint: str
    attempt_id: str
    updates: dict[str, Update]
    sums: list[SavedSum]


class SecureRound(Round):
    """`updates` has the clients that have advertised keys. Afterwards, `pending_ids` are those that owe a reply."""

    _groups: list[SecureGroup]
    _stalled_at: float | None  # since when no connected client has owed a reply

    def __init__(
        self, state: ServerState, client_manager: ClientManager, unmasker: Unmasker, nonce: str, now: float
    ) -> None:
        super().__init__(state, client_manager, now)
        if self._config.min_clients > MAX_SECURE_MIN_CLIENTS:
            raise FedbnError(
                f"rounds.min_clients is {self._config.min_clients:,}, but secure aggregation supports at most "
                f"{MAX_SECURE_MIN_CLIENTS}: lower it (a round still waits for every connected device)"
            )
        metadata, manifest = state.metadata, state.manifest
        broadcast = Broadcast(manifest.shared_layout, state.weights, metadata.fingerprint, state.encoded_delta)
        self._codec = SummandCodec(manifest, self.number, broadcast)
        # A summand has at most 6 bytes for each value, 1.5 times the size of a plain lossless update.
        self.max_blob_size = 2 * manifest.codec.get_max_size(self._codec.layout) + MAX_MESSAGE_BYTES
        self._attempt_id = f"{metadata.run_id} {nonce} {self.number}"
        self._restart_timeout_s = _INITIAL_RESTART_TIMEOUT_S
        self._is_spent = False
        self._unmasker = unmasker
        self._unmask_deadlines: dict[SecureGroup, float] = {}  # earliest first
        self._start_attempt(now)

    def restore_aggregation(self, saved_bytes: bytes, now: float) -> None:
        """Continue with the survivors of an earlier `unsaved_aggregation`, if it belongs to this round."""
        saved = msgspec.msgpack.decode(saved_bytes, type=_SavedAggregation)
        if saved.base_fingerprint == self._codec.broadcast.fingerprint:
            self._attempt_id, self.updates = saved.attempt_id, saved.updates
            masked_sums = [MaskedSum.from_saved(self._codec, item) for item in saved.sums]
            min_clients = self._config.min_clients  # which may have been raised since
            self._groups = [
                SecureGroup(saved.attempt_id, item) for item in masked_sums if len(item.survivor_ids) >= min_clients
            ]
            self._start_phase("unmasking", now)

    def get_request(self, client_id: str) -> Blob | None:
        if self._phase == "keys":
            return None if client_id in self.updates else self._keys_request
        group = self._groups_by_client.get(client_id)
        return group.requests.get(client_id) if group else None

    def expects_blob(self, client_id: str, update: Update) -> bool:
        request = self.get_request(client_id)
        return request is not None and update.request_key == request.descriptor.key

    def add_blob(self, client_id: str, update: Update, blob: bytes, now: float) -> None:
        reply = decode_reply(blob)
        if isinstance(reply, Decline):
            self._is_spent |= reply.reason == "spent" and self._phase == "keys"
            raise CodecError(f"it declined secure aggregation, because {DECLINE_DESCRIPTIONS[reply.reason]}")
        if self._phase != "keys":
            group = self._groups_by_client[client_id]
            if group.add_reply(client_id, reply):
                self._notify_members(group, now)
            elif group.can_unmask and group.requests:
                self._unmask_deadlines.setdefault(group, now + _REVEAL_TIMEOUT_S)
            elif group.can_unmask:
                self._start_unmasking(group, now)
            return
        counts = cap_sample_count(self._codec.manifest, update.sample_count, update.step_count), update.step_count
        if not isinstance(reply, Advertisement) or (reply.stats.sample_count, reply.stats.step_count) != counts:
            raise CodecError("it did not advertise keys with the sample and step counts of its update")
        self.updates[client_id], self._advertisements[client_id] = update, reply

    def update_selection(self, client: ClientState, now: float, *, has_update: bool = False) -> None:
        client_id = client.client_id
        if self._phase == "keys":
            super().update_selection(client, now, has_update=has_update)
        elif client.can_train and self.get_request(client_id) and client_id not in self.rejections:
            self.pending_ids.add(client_id)
            self._stalled_at = None
        else:
            self.pending_ids.discard(client_id)

    def advance(self, now: float) -> GroupAverage | None:
        if self._phase == "keys":
            if self._is_spent:  # this coordinator has lost its record of the survivors
                return self._finish_round()
            if self.can_close(now):
                self._form_groups(now)
                return None if self._groups else self._finish_round()
            return None
        is_waiting = bool(self.pending_ids) and self.get_remaining_time_s(now) != 0
        while due := next(iter(self._unmask_deadlines.items()), None):
            group, deadline = due
            if is_waiting and now < deadline:
                break
            self._start_unmasking(group, now)
        if self.pending_ids and is_waiting:
            return None
        if self._phase == "unmasking":
            if any(group.is_unmasking for group in self._groups):
                return None
            has_result = any(group.result for group in self._groups)
            timeout_s = max(self._config.deadline_s, self._restart_timeout_s)
            is_finished = has_result or self._has_failed() or self._has_timed_out(timeout_s, now)
            return self._finish_round() if is_finished else None
        if viable_groups := [group for group in self._groups if group.missing_reply_count <= 0]:
            self.record_missed_deadlines()
            self._groups = viable_groups
            self._start_phase("inputs" if self._phase == "shares" else "unmasking", now)
            if self._phase == "unmasking":
                self.unsaved_aggregation = self._encode_aggregation()
        else:
            self._restart_if_due(now)
        return None

    def describe_pending(self) -> str:
        if self._phase == "keys":
            return super().describe_pending()
        awaited_ids = sorted(self.pending_ids or [name for group in self._groups for name in group.requests])
        if not awaited_ids:
            return "its sums to be unmasked"
        return f"{format_truncated_list(awaited_ids, _MAX_LISTED_CLIENTS)} to continue secure aggregation"

    def _start_attempt(self, now: float) -> None:
        self._attempt_id = hashlib.sha256(self._attempt_id.encode()).hexdigest()[:32]
        self._keys_request = encode_request(AdvertiseKeys(self._attempt_id, self._codec.broadcast.fingerprint))
        self._phase: Literal["keys", "shares", "inputs", "unmasking"] = "keys"
        self._advertisements: dict[str, Advertisement] = {}
        self._groups = []
        self._groups_by_client: dict[str, SecureGroup] = {}
        self._stalled_at = None
        self.select_clients(now)

    def _form_groups(self, now: float) -> None:
        self.record_missed_deadlines()
        min_clients, clients = self._config.min_clients, self._client_manager.clients
        # Clients that are offline are needed only in a fleet that is never online together.
        live_ids = {client_id for client_id in self.updates if clients[client_id].can_train}
        candidate_ids = live_ids if len(live_ids) >= min_clients else set(self.updates)
        for member_ids in form_groups({name: self._advertisements[name] for name in candidate_ids}, min_clients):
            group = Group({client_id: self._advertisements[client_id] for client_id in member_ids}, min_clients)
            self._groups.append(SecureGroup(self._attempt_id, MaskedSum(self._codec, group)))
        self._start_phase("shares", now)
        if excluded_ids := sorted(candidate_ids - self._groups_by_client.keys()):
            logger.warning(
                "round %d: leaving out %s, because this round repeats one of an earlier run with other devices or "
                "data, and the difference between the sums would expose a device's update",
                self.number,
                format_truncated_list(excluded_ids, _MAX_LISTED_CLIENTS),
            )

    def _start_phase(self, phase: Literal["shares", "inputs", "unmasking"], now: float) -> None:
        self._phase, self._timer_started_at, self._stalled_at = phase, now, None
        self._groups_by_client = {name: group for group in self._groups for name in group.masked_sum.group.membership}
        self.reset_pending()
        for group in self._groups:
            starters = {"shares": group.request_shares, "inputs": group.request_inputs}
            starters.get(phase, group.request_confirmations)()
            self._notify_members(group, now)

    def _start_unmasking(self, group: SecureGroup, now: float) -> None:
        self._unmask_deadlines.pop(group, None)
        group.start_unmasking(self._unmasker)
        self._notify_members(group, now)

    def _notify_members(self, group: SecureGroup, now: float) -> None:
        for client_id in group.masked_sum.group.membership:
            self.uploads.remove_upload(client_id)
            if client := self._client_manager.clients.get(client_id):
                self.update_selection(client, now)
        self.notified_ids += group.requests

    def _has_failed(self) -> bool:
        """Return whether no group can collect the replies that it still needs, even if every client returns."""
        return all(
            group.error or len(group.requests.keys() - self.rejections.keys()) < group.missing_reply_count
            for group in self._groups
        )

    def _has_timed_out(self, timeout_s: float, now: float) -> bool:
        """Return whether the phase has been stalled for `timeout_s`, and other clients could form a quorum."""
        if self.pending_ids:
            return False
        if self._stalled_at is None:
            self._stalled_at = now
        if now - self._stalled_at < timeout_s:
            return False
        other_count = sum(
            client.can_train_when_live and client.last_seen_at >= self._stalled_at and not self.get_request(client_id)
            for client_id, client in self._client_manager.clients.items()
        )
        return other_count >= self._config.min_clients

    def _restart_if_due(self, now: float) -> None:
        assert self._timer_started_at is not None
        if self._has_failed():
            if now - self._timer_started_at < get_takeover_timeout_s(self._config.silence_s):
                return
        elif self._has_timed_out(self._restart_timeout_s, now):
            # With the backoff, clients that take turns online eventually have the time to finish one attempt.
            self._restart_timeout_s = _RESTART_BACKOFF * (now - (self._stalled_at or 0))
        else:
            return
        logger.warning(
            "round %d: restarting with new keys, instead of waiting for %s", self.number, self.describe_pending()
        )
        self._start_attempt(now)
        self.notified_ids += sorted(self.pending_ids)

    def _encode_aggregation(self) -> bytes:
        sums = [group.masked_sum.to_saved() for group in self._groups]
        fingerprint = self._codec.broadcast.fingerprint
        return msgspec.msgpack.encode(_SavedAggregation(fingerprint, self._attempt_id, self.updates, sums))

    def _finish_round(self) -> GroupAverage:
        for group in self._groups:
            if group.result is None:
                member_ids = format_truncated_list(sorted(group.masked_sum.survivor_ids), 2 * _MAX_LISTED_CLIENTS)
                cause = group.error or "too few of them revealed their shares"
                logger.warning("round %d: discarding the sum of %s: %s", self.number, member_ids, cause)
        if self._is_spent:
            logger.warning("round %d: skipping it, because its updates are already part of a lost sum", self.number)
        self.has_invalid_sum = self._is_spent or (bool(self._groups) and all(group.error for group in self._groups))
        return GroupAverage(self._codec, [group.result for group in self._groups if group.result])
