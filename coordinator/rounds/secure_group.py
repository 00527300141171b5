"""The coordinator's side of secure aggregation for one group: builds the requests and validates the replies."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from coordinator.aggregation.masked_sum import GroupSum, MaskedSum
from coordinator.aggregation.unmasking import Unmasker
from fedbn.codecs.base import CodecError
from fedbn.privacy.secure_aggregation.messages import (
    Confirmation,
    ConfirmSurvivors,
    EncryptedShares,
    MaskedInput,
    MaskInput,
    Reply,
    RevealedShares,
    ShareKeys,
    Unmask,
    encode_request,
)
from fedbn.transfer import Blob


class SecureGroup:
    """`requests` has the request of each member that has not replied in the current phase.

    The caller starts the first three phases. The group starts the fourth as soon as it has `threshold` confirmations.
    After `start_unmasking`, it eventually has either a `result` or an `error`.
    """

    def __init__(self, attempt_id: str, masked_sum: MaskedSum) -> None:
        self.masked_sum = masked_sum
        self.requests: dict[str, Blob] = {}
        self._attempt_id, self._group = attempt_id, masked_sum.group
        self._reply_type: type[Reply] = EncryptedShares
        self._replies: dict[str, Any] = {}
        self._future: Future[GroupSum | str] | None = None

    @property
    def can_unmask(self) -> bool:
        return self._reply_type is RevealedShares and self.missing_reply_count <= 0 and self._future is None

    @property
    def is_unmasking(self) -> bool:
        return self._future is not None and not self._future.done()

    @property
    def result(self) -> GroupSum | None:
        return outcome if isinstance(outcome := self._get_outcome(), GroupSum) else None

    @property
    def error(self) -> str | None:
        return outcome if isinstance(outcome := self._get_outcome(), str) else None

    @property
    def missing_reply_count(self) -> int:
        """The number of further replies that the current phase needs. Not positive if it has enough."""
        return self._group.threshold - len(self._replies)

    def request_shares(self) -> None:
        membership = self._group.membership
        self._start_phase(
            EncryptedShares, dict.fromkeys(membership, encode_request(ShareKeys(self._attempt_id, membership)))
        )

    def request_inputs(self) -> None:
        shares: Mapping[str, EncryptedShares] = self._replies
        self.masked_sum.sharer_ids = frozenset(shares)
        requests = {}
        for recipient in shares:
            ciphertexts = {sender: shares[sender].ciphertexts[recipient] for sender in shares if sender != recipient}
            requests[recipient] = encode_request(MaskInput(self._attempt_id, ciphertexts))
        self._start_phase(MaskedInput, requests)

    def request_confirmations(self) -> None:
        survivor_ids = self.masked_sum.survivor_ids
        request = ConfirmSurvivors(self._attempt_id, survivor_ids)
        self._start_phase(Confirmation, dict.fromkeys(sorted(survivor_ids), encode_request(request)))

    def add_reply(self, client_id: str, reply: Reply) -> bool:
        """Store `reply`, and return whether it started the next phase. Raises `CodecError` if it is invalid."""
        if not isinstance(reply, self._reply_type):
            raise CodecError(f"it replied with {type(reply).__name__}, expected {self._reply_type.__name__}")
        group, masked_sum, survivor_ids = self._group, self.masked_sum, self.masked_sum.survivor_ids
        match reply:
            case EncryptedShares() if reply.ciphertexts.keys() != group.membership.keys() - {client_id}:
                raise CodecError("it did not send one share for each other member of its group")
            case Confirmation() if not group.is_confirmation_valid(client_id, reply.signature, survivor_ids):
                raise CodecError("its confirmation has an invalid signature")
            case RevealedShares() if (
                reply.seed_shares.keys() != survivor_ids
                or reply.key_shares.keys() != masked_sum.sharer_ids - survivor_ids
            ):
                raise CodecError("it did not reveal one share for each member of its group")
            case MaskedInput():
                masked_sum.add_input(client_id, reply)
        self._replies[client_id] = None if isinstance(reply, MaskedInput) else reply
        del self.requests[client_id]
        if self.missing_reply_count or not isinstance(reply, Confirmation):
            return False
        signatures = {signer_id: confirmation.signature for signer_id, confirmation in self._replies.items()}
        request = Unmask(self._attempt_id, survivor_ids, signatures)
        self._start_phase(RevealedShares, dict.fromkeys(sorted(survivor_ids), encode_request(request)))
        return True

    def start_unmasking(self, unmasker: Unmasker) -> None:
        """Stop collecting shares and remove the masks. Requires `can_unmask`."""
        self.requests, self._future = {}, unmasker(self.masked_sum, self._replies)

    def _get_outcome(self) -> GroupSum | str | None:
        return self._future.result() if self._future is not None and self._future.done() else None

    def _start_phase(self, reply_type: type[Reply], requests: dict[str, Blob]) -> None:
        self._reply_type, self._replies, self.requests = reply_type, {}, requests
