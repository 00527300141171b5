import numpy as np

from fedbn.protocol import CHUNK_BYTES, Chunk
from tests.support.coordinator_harness import CLIENT_NONCE, CoordinatorHarness
from tests.support.fakes import FAKE_RUN_ID, make_fake_task


def test_update_is_aggregated_once_and_only_in_its_own_round():
    harness = CoordinatorHarness(make_fake_task(min_clients=2))
    initial_fingerprint = harness.state.metadata.fingerprint
    for _ in range(3):
        harness.send_update("a", [1, 0])
    harness.advance_time()
    assert harness.round_records == []
    harness.send_update("b", [1, 0])
    harness.send_update("stale", [0, 1], base_fingerprint=initial_fingerprint)
    assert (len(harness.round_records), len(harness.state_machine.round.updates)) == (1, 0)


def test_update_is_rejected_after_three_checksum_failures():
    harness = CoordinatorHarness(make_fake_task(), size=20_000)
    blob = harness.encode_update(np.random.default_rng(0).random(20_000))
    harness.send_blob("a", blob)
    corrupt_data = blob.data[::-1]
    for offset in [0, CHUNK_BYTES] * 3:
        data = corrupt_data[offset : offset + CHUNK_BYTES]
        chunk = Chunk(run_id=FAKE_RUN_ID, nonce=CLIENT_NONCE, key=blob.descriptor.key, offset=offset, data=data)
        harness.send_message("a", chunk)
    assert "failed the SHA-256 check 3 times" in harness.get_client_errors()["a"]
