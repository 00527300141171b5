"""The coordinator's state machine. Each `handle_*` method takes an event and the time, and returns actions.

The caller must execute the actions in order, before the next call. This ensures that each version is committed before
it is announced.
"""

import hashlib
import logging
from typing import IO, NamedTuple

from coordinator.aggregation.base import Aggregator
from coordinator.aggregation.unmasking import Unmasker, unmask_in_process
from coordinator.rounds.client_manager import ClientManager, ClientState
from coordinator.rounds.download_cache import DownloadCache
from coordinator.rounds.finished_run import FinishedRun
from coordinator.rounds.plain import PlainRound
from coordinator.rounds.round import Rejection, Round
from coordinator.rounds.secure import SecureRound
from coordinator.rounds.upload_scheduler import Upload
from coordinator.state.records import ClientRoundRecord, RoundRecord
from coordinator.state.server_state import ServerState
from fedbn.broker import topics
from fedbn.clipping import AggregationWeights
from fedbn.codecs.base import CodecError
from fedbn.errors import FedbnError
from fedbn.identifiers import is_valid_name
from fedbn.privacy.channel import Channel, MissingCertificateError
from fedbn.privacy.identity import Identity
from fedbn.protocol import (
    MAX_NOTE_LENGTH,
    Beacon,
    Chunk,
    Directive,
    Message,
    ProtocolError,
    Publish,
    Pull,
    Refusal,
    Status,
    Update,
    decode_message,
    encode_message,
    get_heartbeat_interval_s,
)
from fedbn.transfer import STALL_MESSAGE, Blob

logger = logging.getLogger(__name__)

_DISCOVERY_PERIOD_S = 1.0  # no round closes this soon after connecting, so that running clients can register
_MALFORMED_LOG_INTERVAL_S = 60.0
_MAX_CHECKSUM_FAILURES = 3
_MAX_INVALID_ROUNDS = 3  # consecutive


class SaveCheckpoint(NamedTuple):
    """An action: durably save `state`, which is the result of the round in `record`. `state` is not a copy."""

    state: ServerState
    record: RoundRecord


class SaveAggregation(NamedTuple):
    """An action: durably replace the `saved_aggregation` that the next state machine of this run receives."""

    data: bytes


Action = Publish | SaveCheckpoint | SaveAggregation


class CoordinatorStateMachine:
    """Exactly one of `round` and `finished_run` is set. `spool` stores the open round's encoded updates."""

    def __init__(
        self,
        state: ServerState,
        spool: IO[bytes],
        nonce: str,
        now: float,
        saved_aggregation: bytes = b"",
        identity: Identity | None = None,
        unmasker: Unmasker = unmask_in_process,
    ) -> None:
        self.state = state
        self._task = state.manifest.task
        self.client_manager = ClientManager(state.metadata.live_client_ids, self._task.rounds.silence_s, now)
        self.has_received_own_beacon = False
        self._download_cache = DownloadCache(state)
        self._spool, self._unmasker = spool, unmasker
        self._channel = Channel(identity, is_coordinator=True)
        self._sender_fields = {"run_id": state.metadata.run_id, "nonce": nonce}
        self._sequence = 0
        self._started_at = self._next_beacon_at = self._next_malformed_log_at = now
        self._discovery_deadline = now + _DISCOVERY_PERIOD_S
        self._actions: list[Action] = []
        self._notified_ids: list[str] = []  # the clients that get a directive at the end of the current event
        self._invalid_round_count = 0
        self.round: Round | None = None
        self.finished_run: FinishedRun | None = None
        # A checkpoint does not record which clients have saved the final model, so a finished run awaits none.
        self._open_round_or_finish(set(), now)
        if saved_aggregation and isinstance(self.round, SecureRound):
            self.round.restore_aggregation(saved_aggregation, now)

    @property
    def manifest_bytes(self) -> bytes:
        return self._download_cache.manifest_blob.data

    def start_retraining_if_due(self, now: float) -> bool:
        """Reopen a finished run if enough data has changed. If so, the caller must commit `state` before any call."""
        round_count = self.finished_run.get_retraining_round_count() if self.finished_run else 0
        if not round_count:
            return False
        logger.info("training %d further rounds, because the devices' data has changed", round_count)
        self.state.reset_schedule(round_count)
        self._open_round_or_finish(set(), now)
        return True

    def handle_connect(self, now: float) -> list[Action]:
        self.client_manager.reset_liveness_timers(now)
        self._next_beacon_at, self._discovery_deadline = now, now + _DISCOVERY_PERIOD_S
        return self.handle_tick(now)

    def handle_tick(self, now: float) -> list[Action]:
        """Process timers. Call several times a second while connected, after handling any received messages."""
        if now >= self._next_beacon_at:
            self._next_beacon_at = now + get_heartbeat_interval_s(self._task.rounds.silence_s)
            self._send_beacon(now)
        expired_clients = self.client_manager.expire_clients(now)
        if self.round is not None:
            for client in expired_clients:
                self.round.update_selection(client, now)
            self.round.uploads.expire_stalled_uploads()
            for upload in list(self.round.uploads.active.values()):
                self._request_chunks(upload, now)
        return self._flush_actions(now)

    def handle_message(self, topic: str, payload: bytes, now: float) -> list[Action]:
        """Process one MQTT message. Raises `FedbnError` if another coordinator evicts this one."""
        is_broadcast, client_id = topic == topics.get_broadcast_topic(self._task.name), topics.parse_client_id(topic)
        try:
            message = (
                decode_message(payload) if is_broadcast else self._channel.decode_message(topic, payload, client_id)
            )
        except MissingCertificateError:
            return []
        except ProtocolError as error:
            if now >= self._next_malformed_log_at:
                self._next_malformed_log_at = now + _MALFORMED_LOG_INTERVAL_S
                logger.warning("ignoring a message on %s: %s", ascii(topic[:160]), error)
            return []
        if is_broadcast:
            if isinstance(message, Beacon):
                self._handle_beacon(message, now)
        elif is_valid_name(client_id):
            self._handle_client_message(client_id, message, now)
            if client := self.client_manager.clients.get(client_id):
                client.bytes_up += len(payload)
        return self._flush_actions(now)

    def _handle_beacon(self, beacon: Beacon, now: float) -> None:
        nonce = self._sender_fields["nonce"]
        if beacon.nonce == nonce:
            self.has_received_own_beacon = True
        elif beacon.evicted_nonce == nonce:
            raise FedbnError(
                f"another coordinator already serves the run '{self._task.name}' on this broker: "
                "stop it, or change this task's name"
            )
        elif beacon.uptime_s < now - self._started_at:
            logger.warning("evicting a second coordinator that started on the run '%s'", self._task.name)
            self._send_beacon(now, evicted_nonce=beacon.nonce)

    def _handle_client_message(self, client_id: str, message: Message, now: float) -> None:
        if isinstance(message, Status):
            self._handle_status(client_id, message, now)
            return
        client = self.client_manager.clients.get(client_id)
        if client is None or client.status is None or client.status.nonce != message.nonce:
            return
        client.last_seen_at = now
        if isinstance(message, Pull) and (blob := self._find_blob(client_id, message.key)):
            for chunk in blob.iter_chunks(message, **self._sender_fields):
                self._send_message(client, chunk)
        elif isinstance(message, Chunk) and self.round and (upload := self.round.uploads.active.get(client_id)):
            self._handle_chunk(self.round, upload, message, now)

    def _find_blob(self, client_id: str, key: str) -> Blob | None:
        request = self.round.get_request(client_id) if self.round else None
        return request if request and request.descriptor.key == key else self._download_cache.get_blob(key)

    def _handle_status(self, client_id: str, status: Status, now: float) -> None:
        result = self.client_manager.register_status(client_id, status, now)
        if result == "duplicate" or result == "full":
            refusal = Refusal(**self._sender_fields, recipient_nonce=status.nonce, reason=result)
            topic = topics.get_downlink_topic(self._task.name, client_id)
            self._actions.append(self._channel.encode_message(topic, refusal, client_id))
        elif result != "stale":
            client = self.client_manager.clients[client_id]
            if result == "accepted" and self.round is not None:
                self._handle_update_offer(self.round, client, status, now)
            self._notified_ids.append(client_id)

    def _handle_update_offer(self, current_round: Round, client: ClientState, status: Status, now: float) -> None:
        client_id, update, metadata = client.client_id, status.update, self.state.metadata
        if update is None or status.run_id != metadata.run_id or update.base_fingerprint != metadata.fingerprint:
            current_round.uploads.remove_upload(client_id)
            current_round.rejections.pop(client_id, None)
            current_round.update_selection(client, now)
            return
        descriptor, payload = update.descriptor, status.inline_payload
        rejection = current_round.rejections.get(client_id)
        if rejection and rejection.blob_key == descriptor.key:
            return
        current_round.rejections.pop(client_id, None)
        current_round.update_selection(client, now, has_update=True)
        if not current_round.expects_blob(client_id, update):
            current_round.uploads.remove_upload(client_id)
        elif descriptor.size > (max_size := current_round.max_blob_size):
            reason = f"its size of {descriptor.size:,} bytes exceeds the maximum of {max_size:,} for this model"
            self._reject_update(current_round, client, update, reason, now)
        elif len(payload) == descriptor.size and hashlib.sha256(payload).digest() == descriptor.sha256:
            self._add_update(current_round, client, update, payload, now)
        else:
            current_round.uploads.enqueue_upload(client, update)

    def _handle_chunk(self, current_round: Round, upload: Upload, chunk: Chunk, now: float) -> None:
        receiver = upload.receiver
        if receiver is None or chunk.key != receiver.descriptor.key:
            return
        receiver.add_chunk(chunk.offset, chunk.data, now)
        if receiver.is_complete:
            if (blob := receiver.get_verified_bytes()) is not None:
                self._add_update(current_round, upload.client, upload.update, blob, now)
                return
            upload.checksum_failure_count += 1
            if upload.checksum_failure_count >= _MAX_CHECKSUM_FAILURES:
                reason = f"it failed the SHA-256 check {upload.checksum_failure_count} times"
                self._reject_update(current_round, upload.client, upload.update, reason, now)
                return
            upload.reset_receiver()
        self._request_chunks(upload, now)

    def _request_chunks(self, upload: Upload, now: float) -> None:
        client = upload.client
        if client.is_live and upload.receiver and (pull := upload.receiver.build_pull(**self._sender_fields, now=now)):
            self._send_message(client, pull)
            if client.congestion_control.is_stalled:
                client.record_error(STALL_MESSAGE)

    def _add_update(self, current_round: Round, client: ClientState, update: Update, blob: bytes, now: float) -> None:
        current_round.uploads.remove_upload(client.client_id)
        try:
            current_round.add_blob(client.client_id, update, blob, now)
        except CodecError as error:
            self._reject_update(current_round, client, update, str(error), now)
        else:
            client.sample_count, client.metrics = update.sample_count, update.metrics
            current_round.update_selection(client, now)

    def _reject_update(
        self, current_round: Round, client: ClientState, update: Update, reason: str, now: float
    ) -> None:
        message = f"its update for round {current_round.number} was rejected: {reason}"
        current_round.uploads.remove_upload(client.client_id)
        current_round.rejections[client.client_id] = Rejection(update.descriptor.key, message)
        current_round.update_selection(client, now)
        client.record_error(message)

    def _flush_actions(self, now: float) -> list[Action]:
        """Advance the round, send the due directives, and start queued uploads. Return and clear the actions."""
        if (
            self.round is not None
            and now >= self._discovery_deadline
            and (updates := self.round.advance(now)) is not None
        ):
            self._close_round(self.round, updates, now)
        if self.round is not None:
            if self.round.unsaved_aggregation:
                self._actions.append(SaveAggregation(self.round.unsaved_aggregation))
            self._notified_ids += self.round.notified_ids
            self.round.unsaved_aggregation, self.round.notified_ids = b"", []
            for upload in self.round.uploads.start_queued_uploads():
                self._request_chunks(upload, now)
        for client_id in dict.fromkeys(self._notified_ids):
            if client := self.client_manager.clients.get(client_id):
                self._send_directive(client, now)
        actions, self._actions, self._notified_ids = self._actions, [], []
        return actions

    def _open_round_or_finish(self, awaited_ids: set[str], now: float) -> None:
        self.round = self.finished_run = None
        if not self.state.is_finished:
            if self.state.manifest.uses_secure_aggregation:
                nonce = self._sender_fields["nonce"]
                self.round = SecureRound(self.state, self.client_manager, self._unmasker, nonce, now)
            else:
                self.round = PlainRound(self.state, self.client_manager, self._spool, now)
            return
        for client in self.client_manager.clients.values():
            client.is_done = False  # a client can have reported an earlier final model
        self.finished_run = FinishedRun(self.state, self.client_manager, awaited_ids, now)

    def _close_round(self, current_round: Round, updates: Aggregator, now: float) -> None:
        clients, live_clients = self.client_manager.clients, self.client_manager.get_live_clients()
        self._invalid_round_count = self._invalid_round_count + 1 if current_round.has_invalid_sum else 0
        if self._invalid_round_count >= _MAX_INVALID_ROUNDS:
            raise FedbnError(
                f"the sums of {_MAX_INVALID_ROUNDS} consecutive rounds were invalid, so one of the devices named in "
                "the log is faulty or runs another release: stop it, and run serve again"
            )
        weights_by_client = self.state.apply_aggregate(updates)
        for client_id, weights in weights_by_client.items():
            # A survivor of a restored aggregation may not have contacted this process.
            clients.setdefault(client_id, ClientState(client_id, self._started_at, is_live=False))
            if weights.note:
                clients[client_id].record_error(f"in round {current_round.number} {weights.note}")
            else:
                clients[client_id].record_success()
        record = self._build_round_record(current_round, weights_by_client, now)
        self.state.record_round(record)
        self.state.metadata.live_client_ids = [client.client_id for client in live_clients]
        self._actions.append(SaveCheckpoint(self.state, record))
        self._download_cache.add_latest_delta()
        self._open_round_or_finish(set(self.state.metadata.last_aggregated_base), now)
        self._notified_ids += self.state.metadata.live_client_ids

    def _build_round_record(
        self, current_round: Round, weights_by_client: dict[str, AggregationWeights], now: float
    ) -> RoundRecord:
        byte_counts = {client_id: client.pop_byte_counts() for client_id, client in self.client_manager.clients.items()}
        client_records = [
            ClientRoundRecord(
                client_id,
                weights.sample_count,
                weights.weight,
                current_round.updates[client_id].metrics,
                *byte_counts[client_id],
                weights.note,
            )
            for client_id, weights in weights_by_client.items()
        ]
        bytes_up, bytes_down = map(sum, zip((0, 0), *byte_counts.values(), strict=True))
        return RoundRecord(current_round.number, now - current_round.opened_at, bytes_up, bytes_down, client_records)

    def _send_directive(self, client: ClientState, now: float) -> None:
        status, metadata, current_round = client.status, self.state.metadata, self.round
        if status is None or not client.is_live:
            return
        budget_s = current_round.get_training_budget_s(client.client_id, now) if current_round else None
        needs_weights = current_round is None or budget_s is not None
        request = current_round.get_request(client.client_id) if current_round else None
        entry = self._download_cache.get_next_download(status, needs_weights, request)
        inline_payload = b""
        if entry and entry.blob.descriptor.key != client.last_inlined_key:
            # Each blob is inlined once, so that the next directive arrives even if the broker drops large messages.
            client.last_inlined_key, inline_payload = entry.blob.descriptor.key, entry.blob.inline_payload
        note = ""
        if current_round and client.client_id in current_round.rejections:
            note = current_round.rejections[client.client_id].message[:MAX_NOTE_LENGTH]
        elif current_round and budget_s is None:
            note = f"round {current_round.number} is waiting for {current_round.describe_pending()}"
        self._sequence += 1
        directive = Directive(
            **self._sender_fields,
            recipient_nonce=status.nonce,
            sequence=self._sequence,
            acked_sequence=status.sequence,
            version=metadata.version,
            weights_fingerprint=metadata.fingerprint,
            manifest_key=self._download_cache.manifest_blob.descriptor.key,
            liveness_timeout_s=self._task.rounds.silence_s,
            finished=current_round is None,
            budget_s=budget_s,
            retraining_cycle=metadata.retraining_cycle,
            last_aggregated_base=metadata.last_aggregated_base.get(client.client_id, ""),
            download=entry.download if entry else None,
            inline_payload=inline_payload,
            note=note,
            challenge_nonce=next(reversed(client.conflicting_nonces), ""),
        )
        self._send_message(client, directive)

    def _send_beacon(self, now: float, evicted_nonce: str = "") -> None:
        beacon = Beacon(**self._sender_fields, uptime_s=now - self._started_at, evicted_nonce=evicted_nonce)
        self._actions.append(Publish(topics.get_broadcast_topic(self._task.name), encode_message(beacon)))

    def _send_message(self, client: ClientState, message: Message) -> None:
        topic = topics.get_downlink_topic(self._task.name, client.client_id)
        publish = self._channel.encode_message(topic, message, client.client_id)
        client.bytes_down += len(publish.payload)
        self._actions.append(publish)
