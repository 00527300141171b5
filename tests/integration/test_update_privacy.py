"""What all the messages of a five-client run reveal about which client holds a word or a class."""

from collections import defaultdict

import numpy as np
import pytest

from coordinator.state.initial_weights import build_initial_weights
from edge_client.data.datasets import ArrayDataset, DatasetSplits
from edge_client.rounds import secure
from fedbn.broker import topics
from fedbn.codecs.linear import Broadcast
from fedbn.privacy.secure_aggregation.group import Group
from fedbn.privacy.secure_aggregation.masking import apply_mask
from fedbn.privacy.secure_aggregation.messages import Advertisement, MaskedInput, RevealedShares, decode_reply
from fedbn.privacy.secure_aggregation.summand import GroupFormat, SummandCodec
from fedbn.protocol import Chunk, Status, decode_message
from fedbn.task import parse_task
from fedbn.tensors import compute_fingerprint
from fedbn_sim import simulator

CLIENT_IDS = list("abcde")
PLANTED_COUNT = 100  # words, and as many classes
FIRST_WORD_ID = 2
# Guessing finds 20 of 100 holders on average, and more than this with a probability below 1e-6.
MAX_CHANCE_HITS = 41
WORD_HOLDERS, CLASS_HOLDERS = (np.random.default_rng(seed).permutation(PLANTED_COUNT) % 5 for seed in (1, 2))


def make_dataset(client_index):
    rng = np.random.default_rng(client_index)
    word_ids = FIRST_WORD_ID + np.flatnonzero(client_index == WORD_HOLDERS)
    labels = np.tile(np.flatnonzero(client_index == CLASS_HOLDERS), 2)
    return DatasetSplits(ArrayDataset(rng.permutation(np.tile(word_ids, 8)).reshape(-1, 4), labels))


def record_uploads(task, monkeypatch):
    """Run `task`, and return every blob that each client sent, reassembled from the messages."""
    buffers = defaultdict(bytearray)
    deliver_message = simulator._Simulator._deliver_message

    def record_message(self, topic, payload):
        client_id, message = topics.parse_client_id(topic), decode_message(payload)
        if topic == topics.get_uplink_topic(task.name, client_id):
            if isinstance(message, Status) and message.inline_payload:
                buffers[client_id, message.update.descriptor.key][:] = message.inline_payload
            elif isinstance(message, Chunk):
                buffers[client_id, message.key][message.offset : message.offset + len(message.data)] = message.data
        deliver_message(self, topic, payload)

    monkeypatch.setattr(simulator._Simulator, "_deliver_message", record_message)
    simulator.run_simulation(task, {name: make_dataset(index) for index, name in enumerate(CLIENT_IDS)})
    return [(client_id, bytes(buffer)) for (client_id, _), buffer in buffers.items()]


def decode_plain_uploads(manifest, weights, uploads):
    return {name: manifest.codec.decode_delta(manifest.shared_layout, blob, weights) for name, blob in uploads}


def decode_masked_uploads(manifest, weights, uploads):
    """Remove every mask for which shares were revealed, and decode what remains of each client's input."""
    replies = defaultdict(dict)
    for client_id, blob in uploads:
        reply = decode_reply(blob)
        replies[type(reply)][client_id] = reply
    group = Group(replies[Advertisement], manifest.task.rounds.min_clients)
    codec = SummandCodec(manifest, 1, Broadcast(manifest.shared_layout, weights, compute_fingerprint(0, weights), b""))
    group_format, tiles = GroupFormat(codec, group.membership), {}
    revealed = list(replies[RevealedShares].items())[: group.threshold]
    for client_id, masked_input in replies[MaskedInput].items():
        vectors = group_format.unpack_vectors(masked_input.masked_words)
        apply_mask(
            vectors, group.combine_shares({name: item.seed_shares[client_id] for name, item in revealed}), np.subtract
        )
        formats = group_format._vector_formats[:2]
        fine, coarse = (
            item.dequantize(words, [client_id], np.float32) for item, words in zip(formats, vectors, strict=False)
        )
        tiles[client_id] = codec.linear_codec.decode_delta(fine, coarse)
    return tiles


@pytest.mark.parametrize("mode", ["plain", "masked", "without pairwise masks"])
def test_messages_identify_holder_of_word_or_class_only_without_masks(mode, monkeypatch):
    planted_names = [f"n{index}" for index in range(PLANTED_COUNT)]
    task = parse_task(
        {
            "data": {"kind": "text", "shape": [4], "classes": planted_names},
            "model": {"name": "transformer"},
            "rounds": {"count": 1},
            "privacy": {"secure_aggregation": mode != "plain"},
        }
    )
    if mode == "without pairwise masks":  # shows that the analysis of masked uploads works
        monkeypatch.setattr(secure, "add_pairwise_masks", lambda *_: None)
    uploads = record_uploads(task, monkeypatch)
    manifest, weights = build_initial_weights(task)
    tiles_by_client = (decode_plain_uploads if mode == "plain" else decode_masked_uploads)(manifest, weights, uploads)
    embedding = next(tensor for tensor in manifest.shared_layout if tensor.name.endswith("words.weight"))
    head = next(tensor for tensor in manifest.shared_layout if tensor.in_head and len(tensor.shape) > 1)
    word_scores, class_scores = [], []
    for client_id in CLIENT_IDS:
        delta = {name: np.zeros_like(tensor) for name, tensor in weights.items()}
        for name, indices, values in tiles_by_client[client_id]:
            delta[name].reshape(-1)[indices] = values
        word_scores.append(np.linalg.norm(delta[embedding.name][FIRST_WORD_ID:][:PLANTED_COUNT], axis=1))
        class_scores.append(np.linalg.norm(delta[head.name] - np.median(delta[head.name], axis=0), axis=1))
    hit_counts = [
        int((np.argmax(scores, axis=0) == holders).sum())
        for scores, holders in ((word_scores, WORD_HOLDERS), (class_scores, CLASS_HOLDERS))
    ]
    assert max(hit_counts) <= MAX_CHANCE_HITS if mode == "masked" else min(hit_counts) >= 80
