import numpy as np

from fedbn.protocol import Pull
from tests.support.coordinator_harness import CoordinatorHarness
from tests.support.fakes import make_fake_task


def test_stalled_upload_loses_its_slot_when_another_is_queued():
    harness = CoordinatorHarness(make_fake_task(min_clients=1), size=5_000_000)
    blob = harness.encode_update(np.random.default_rng(0).random(5_000_000) ** 9)
    harness.send_blob("stalled", blob)
    replies = harness.send_blob("queued", blob)
    assert not any(isinstance(reply, Pull) for reply in replies)
    for _ in range(12):
        harness.advance_time()
    assert list(harness.state_machine.round.uploads.active) == ["queued"]
