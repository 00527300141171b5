"""Takes real participants and one real coordinator group through secure aggregation, one request at a time."""

import numpy as np

from coordinator.aggregation.masked_sum import GroupAverage, MaskedSum
from coordinator.aggregation.unmasking import unmask_in_process
from coordinator.rounds.secure_group import SecureGroup
from edge_client.rounds.secure import SecureParticipant
from edge_client.rounds.sum_ledger import SumLedger
from fedbn.codecs.linear import Broadcast
from fedbn.privacy.secure_aggregation.group import Group
from fedbn.privacy.secure_aggregation.messages import AdvertiseKeys, decode_request
from fedbn.privacy.secure_aggregation.summand import SummandCodec
from fedbn.protocol import Update
from fedbn.transfer import Blob

ATTEMPT_ID = "a1"


def make_delta_source(deltas):
    return lambda name: np.asarray(deltas[name], np.float32).reshape(-1).__getitem__


class SecureHarness:
    """`updates` maps each client id to its deltas by tensor name, its sample count and its step count."""

    def __init__(self, state, updates, identities=None, ledgers=None):
        self.state, self.sessions, self.summands, self.participants = state, {}, {}, {}
        manifest, fingerprint = state.manifest, state.metadata.fingerprint
        self.codec = SummandCodec(manifest, 1, Broadcast(manifest.shared_layout, state.weights, fingerprint, b""))
        for client_id, (deltas, sample_count, step_count) in updates.items():
            self.summands[client_id], _ = self.codec.encode_delta(make_delta_source(deltas), {}, sample_count)
            blob = Blob.from_bytes(self.summands[client_id].to_bytes())
            update = Update(
                descriptor=blob.descriptor,
                base_fingerprint=fingerprint,
                sample_count=sample_count,
                step_count=step_count,
            )
            identity = (identities or {}).get(client_id)
            ledger = ledgers[client_id] if ledgers else SumLedger()
            self.participants[client_id] = SecureParticipant(
                client_id, identity, update, blob, self.codec, "", ledger, state.metadata.run_id, blob.descriptor.key
            )
        self.membership = {
            client_id: self.send_request(client_id, AdvertiseKeys(ATTEMPT_ID, fingerprint)) for client_id in updates
        }
        group = Group(self.membership, manifest.task.rounds.min_clients)
        self.group = SecureGroup(ATTEMPT_ID, MaskedSum(self.codec, group))

    def send_request(self, client_id, request):
        participant = self.participants[client_id]
        self.sessions[client_id], reply = participant.answer_request(self.sessions.get(client_id), request)
        return reply

    def get_request(self, client_id):
        return decode_request(self.group.requests[client_id].data)

    def run_phase(self, absent_ids=(), modify_reply=lambda client_id, reply: reply):
        """Collect the replies of the current phase from every member that is not in `absent_ids`."""
        for client_id in [client_id for client_id in self.group.requests if client_id not in absent_ids]:
            reply = self.send_request(client_id, self.get_request(client_id))
            if self.group.add_reply(client_id, modify_reply(client_id, reply)):
                return
        if self.group.can_unmask:
            self.group.start_unmasking(unmask_in_process)

    def collect_inputs(self, absent_ids=(), **options):
        self.group.request_shares()
        self.run_phase()
        self.group.request_inputs()
        self.run_phase(absent_ids, **options)
        self.group.request_confirmations()

    def apply_sum(self):
        """Unmask the collected inputs and apply their mean to `state`. Return the aggregation weights."""
        self.run_phase()
        self.run_phase()
        return self.state.apply_aggregate(GroupAverage(self.codec, [self.group.result]))
