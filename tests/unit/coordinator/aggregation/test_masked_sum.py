import io

import numpy as np
import pytest
from msgspec.structs import replace

from coordinator.aggregation.update_buffer import UpdateBuffer
from fedbn.codecs.base import CodecError
from fedbn.codecs.lossless import encode_snapshot
from fedbn.privacy.secure_aggregation.messages import MaskedInput
from fedbn.privacy.secure_aggregation.summand import GroupFormat
from fedbn.protocol import Update
from fedbn.tensors import TensorInfo
from fedbn.transfer import Blob
from tests.support.fakes import get_expected_delta, make_fake_task, make_server_state
from tests.support.secure_harness import SecureHarness

SAMPLE_COUNTS = {"a": 10, "b": 90, "c": 40, "d": 120, "e": 1}


def make_harness(codec="lossless", size=1000):
    updates = {name: ({"w": get_expected_delta(name, 1, size)}, count, 4) for name, count in SAMPLE_COUNTS.items()}
    return SecureHarness(make_server_state(make_fake_task(codec=codec), size), updates)


@pytest.mark.parametrize("codec", ["lossless", "compact"])
@pytest.mark.parametrize("dropped_ids", ["", "a", "bd"])
def test_unmasked_sum_equals_sum_of_quantized_updates_exactly(codec, dropped_ids, monkeypatch):
    unmasked = []
    dequantize_sum = GroupFormat.dequantize_sum

    def record_sum(self, vectors, client_ids):
        unmasked.append(self.pack_vectors(vectors))
        return dequantize_sum(self, vectors, client_ids)

    monkeypatch.setattr(GroupFormat, "dequantize_sum", record_sum)
    harness = make_harness(codec)
    harness.collect_inputs(absent_ids=dropped_ids)
    survivor_ids = list(harness.apply_sum())
    assert survivor_ids == [name for name in SAMPLE_COUNTS if name not in dropped_ids]
    group_format = GroupFormat(harness.codec, harness.membership)
    quantized = [group_format.quantize_summand(harness.summands[name], name) for name in survivor_ids]
    assert unmasked == [group_format.pack_vectors(map(sum, zip(*quantized, strict=True)))]


@pytest.mark.parametrize("dropped_ids", ["", "bd"])
def test_lossless_mean_is_weighted_by_sample_counts_of_survivors(dropped_ids):
    harness = make_harness()
    harness.collect_inputs(absent_ids=dropped_ids)
    survivor_ids = harness.apply_sum()
    deltas = [get_expected_delta(name, 1, 1000) for name in survivor_ids]
    expected = np.average(deltas, axis=0, weights=[SAMPLE_COUNTS[name] for name in survivor_ids])
    np.testing.assert_allclose(harness.state.weights["w"], expected, atol=1e-6)


@pytest.mark.parametrize("codec", ["lossless", "compact"])
def test_sum_is_discarded_when_one_input_has_random_values(codec):
    def randomize_values(client_id, reply):
        words = np.random.default_rng(0).bytes(len(reply.masked_words) - 8) + reply.masked_words[-8:]
        return replace(reply, masked_words=words) if client_id == "c" else reply

    harness = make_harness(codec, size=20_000)
    harness.collect_inputs(modify_reply=randomize_values)
    harness.run_phase()
    harness.run_phase()
    assert harness.group.result is None
    assert "the advertised norms allow at most" in harness.group.error


def test_sum_is_discarded_when_one_share_is_wrong():
    harness = make_harness()
    harness.collect_inputs()
    harness.run_phase()
    harness.run_phase("e", lambda _, reply: replace(reply, seed_shares=reply.seed_shares | {"e": bytes(32)}))
    assert (harness.group.result, harness.group.error) == (None, "the masks did not cancel")


def test_input_is_rejected_when_its_size_is_wrong():
    with pytest.raises(CodecError, match="has 3 bytes, expected 4,008"):
        make_harness().collect_inputs(modify_reply=lambda *_: MaskedInput(b"abc", b""))


@pytest.mark.parametrize(
    ("updates", "expected", "clipped_ids"),
    [
        pytest.param([([1e-4, 0], 100, 4), ([0, 1], 100, 4)], [5e-5, 0.5], [], id="norms 0.0001 and 1"),
        pytest.param([([1, 0], 8000, 1), ([0, 5], 8000, 250)], [33 / 8033, 40_000 / 8033], [], id="1 and 250 steps"),
        pytest.param([([0.1, 0], 300, 10), ([0, 3.1], 300, 10)], [0.05, 1.55], [], id="one site has the fault data"),
        pytest.param([([0.9, 0], 100, 4), ([0, 0.9 * 2**30], 100, 4)], [0.45, 0.45], ["d1"], id="one is faulty"),
    ],
)
def test_clipping_affects_only_faulty_client_in_fleet_of_two(updates, expected, clipped_ids):
    updates = {f"d{index}": ({"w": delta}, *counts) for index, (delta, *counts) in enumerate(updates)}
    harness = SecureHarness(make_server_state(make_fake_task(), 2), updates)
    harness.collect_inputs()
    assert [client_id for client_id, weights in harness.apply_sum().items() if weights.note] == clipped_ids
    np.testing.assert_allclose(harness.state.weights["w"], expected, rtol=1e-4)


@pytest.mark.parametrize("method", ["fedavg", "fbn", "fbn-robust"])
def test_statistics_match_plain_aggregation(method):
    signature = [
        TensorInfo("w", (2,), "float32", "weight"),
        TensorInfo("bn.running_mean", (3,), "float32", "norm_mean"),
        TensorInfo("bn.running_var", (3,), "float32", "norm_variance"),
    ]
    plain, secure = (make_server_state(make_fake_task(method), 2, signature) for _ in range(2))
    buffer, updates, rng = UpdateBuffer(plain.manifest, 1, plain.weights, io.BytesIO()), {}, np.random.default_rng(0)
    for client_id, sample_count in SAMPLE_COUNTS.items():
        deltas = {
            "w": rng.random(2),
            "bn.running_mean": rng.normal(size=3) * [1, 300, 0.01],
            "bn.running_var": rng.uniform(0.5, 1, 3) * [1, 1e5, -1],
            "bn.values_seen": rng.integers(100, 900, 1),
        }
        updates[client_id] = deltas, sample_count, 4
        blob = Blob.from_bytes(encode_snapshot(buffer.layout, deltas))
        update = Update(descriptor=blob.descriptor, base_fingerprint="", sample_count=sample_count, step_count=4)
        buffer.add_update(client_id, update, blob.data)
    plain.apply_aggregate(buffer)
    harness = SecureHarness(secure, updates)
    harness.collect_inputs()
    harness.apply_sum()
    for name, expected in plain.weights.items():
        np.testing.assert_allclose(secure.weights[name], expected, rtol=1e-5, atol=1e-6)
    assert any(summand.unmasked_statistics for summand in harness.summands.values()) == (method == "fbn-robust")
