"""Decides which blob a client offers: its plain update, or its latest secure aggregation reply."""

import logging
from dataclasses import dataclass, field

import msgspec

from edge_client.rounds.secure import SecureParticipant, Session
from edge_client.rounds.sum_ledger import SumLedger
from edge_client.rounds.update_pipeline import create_summand_codec
from edge_client.state.store import ClientStore
from fedbn.privacy.identity import Identity
from fedbn.privacy.secure_aggregation.messages import Decline, DeclineError, Reply, decode_request, encode_canonically
from fedbn.protocol import Update
from fedbn.transfer import Blob

logger = logging.getLogger(__name__)

_NO_REPLY = Blob.from_bytes(encode_canonically(Decline("lost")))


@dataclass
class Outbox:
    """Neither a summand nor its hash is ever offered. A plain update is offered only with `allow_plain_updates`."""

    client_id: str
    allow_plain_updates: bool = False
    identity: Identity | None = None
    ledger: SumLedger = field(default_factory=SumLedger)
    _answered_update: Update | None = None  # the committed update to which `_reply` belongs
    _request_key: str = ""
    _reply: Blob = _NO_REPLY

    def get_offer(self, store: ClientStore) -> tuple[Update, Blob] | tuple[None, None]:
        """Return what may be sent for the current weights. A summand is valid only with its own manifest."""
        manifest, update, blob = store.manifest, store.metadata.update, store.update_blob
        if manifest is None or update is None or blob is None or update.base_fingerprint != store.replica.fingerprint:
            return None, None
        if store.metadata.summand_manifest != (store.manifest_digest if manifest.uses_secure_aggregation else ""):
            return None, None
        if not manifest.uses_secure_aggregation:
            return (update, blob) if self.allow_plain_updates or not manifest.shared_layout else (None, None)
        if update is not self._answered_update:
            self._answered_update, self._request_key, self._reply = update, "", _NO_REPLY
        offer = msgspec.structs.replace(update, descriptor=self._reply.descriptor, request_key=self._request_key)
        return offer, self._reply

    def answer_request(self, store: ClientStore, request_key: str, payload: bytes) -> None:
        """Commit the session that results from the request in `payload`, and then make its reply the offer."""
        manifest, update, blob = store.manifest, store.metadata.update, store.update_blob
        if (
            manifest is None
            or update is None
            or blob is None
            or store.metadata.summand_manifest != store.manifest_digest
        ):
            return
        codec = create_summand_codec(manifest, store.replica)
        metadata = store.metadata
        participant = SecureParticipant(
            self.client_id,
            self.identity,
            update,
            blob,
            codec,
            metadata.training_digest,
            self.ledger,
            metadata.run_id,
            metadata.update_key,
        )
        saved_session = store.storage.read_session()
        session = msgspec.msgpack.decode(saved_session, type=Session) if saved_session else None
        reply: Reply
        try:
            next_session, reply = participant.answer_request(session, decode_request(payload))
        except DeclineError as error:
            logger.warning("declining a secure aggregation request: %s", error)
            reply = Decline(error.reason)
        else:
            if next_session != session:
                store.storage.write_session(encode_canonically(next_session))
        self._request_key, self._reply = request_key, Blob.from_bytes(encode_canonically(reply))
