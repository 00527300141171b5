import random
from collections import deque

import pytest

from fedbn.transfer import Blob, BlobReceiver, CongestionControl


def simulate_transfer(size, is_delivered, *, seed=0, congestion_control=None):
    """Return the bytes sent and the simulated seconds. `is_delivered(chunk)` is false for a dropped chunk."""
    blob = Blob.from_bytes(random.Random(seed).randbytes(size))
    receiver = BlobReceiver(blob.descriptor, congestion_control or CongestionControl())
    in_transit, now, sent_bytes = deque(), 0.0, 0
    while not receiver.is_complete and now < 300:
        if pull := receiver.build_pull("", "", now):
            chunks = list(blob.iter_chunks(pull, "", ""))
            sent_bytes += sum(len(chunk.data) for chunk in chunks)
            in_transit.extend(filter(is_delivered, chunks))
        now += 0.001 if in_transit else 0.2
        if in_transit:
            chunk = in_transit.popleft()
            receiver.add_chunk(chunk.offset, chunk.data, now)
    assert receiver.get_verified_bytes() == (blob.data if receiver.is_complete else None)
    return sent_bytes, now


@pytest.mark.parametrize("size", [1, 499, 500, 60_000, 60_001, 3_000_000])
def test_transfer_sends_each_byte_once_when_link_is_reliable(size):
    sent_bytes, elapsed_s = simulate_transfer(size, lambda chunk: True)
    assert sent_bytes == size
    assert elapsed_s < 1


@pytest.mark.parametrize("seed", range(5))
def test_transfer_limits_retransmission_when_chunks_are_dropped(seed):
    rng = random.Random(seed)
    sent_bytes, elapsed_s = simulate_transfer(5_000_000, lambda chunk: rng.random() > 0.1, seed=seed)
    assert sent_bytes < 1.25 * 5_000_000
    assert elapsed_s < 60


def test_chunk_size_decreases_when_broker_has_size_limit():
    _, elapsed_s = simulate_transfer(20_000_000, lambda chunk: len(chunk.data) < 8000)
    assert elapsed_s < 60


def test_chunk_size_recovers_after_outage():
    congestion_control = CongestionControl()
    simulate_transfer(100_000, lambda chunk: False, congestion_control=congestion_control)
    assert congestion_control.is_stalled
    simulate_transfer(20_000_000, lambda chunk: True, congestion_control=congestion_control)
    assert congestion_control.chunk_blocks == CongestionControl().chunk_blocks


@pytest.mark.parametrize(("offset", "length"), [(1, 500), (0, 499), (500, 501), (10**12, 500), (0, 0)])
def test_receiver_ignores_chunk_when_misaligned_empty_or_out_of_range(offset, length):
    receiver = BlobReceiver(Blob.from_bytes(bytes(1000)).descriptor, CongestionControl())
    assert not receiver.add_chunk(offset, bytes(length), 0)
    assert receiver.progress == 0
