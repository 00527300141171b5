"""Masks: ChaCha20 keystreams that are added to vectors of words. Only the low bits of each word are transmitted."""

from collections.abc import Iterable, Mapping

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

from fedbn.privacy.secure_aggregation.keys import derive_shared_keys

_BLOCK_SIZE = 1 << 16  # words
_NONCE = bytes(16)  # each seed is used for one mask


def apply_mask(vectors: Iterable[np.ndarray], seed: bytes, operation: np.ufunc) -> None:
    """Apply `operation`, which is `np.add` or `np.subtract`, in place to `vectors` and the keystream of `seed`."""
    encryptor = Cipher(algorithms.ChaCha20(seed, _NONCE), None).encryptor()
    for words in vectors:
        for start in range(0, len(words), _BLOCK_SIZE):
            block = words[start : start + _BLOCK_SIZE]
            operation(block, np.frombuffer(encryptor.update(bytes(block.nbytes)), words.dtype), out=block)


def add_pairwise_masks(
    vectors: list[np.ndarray], client_id: str, private_key: bytes, peer_keys: Mapping[str, bytes]
) -> None:
    """Add the mask that `client_id` has with each peer in `peer_keys`. The peer adds its negative."""
    for peer_id, seed in derive_shared_keys(private_key, dict(peer_keys), b"fedbn-edge pairwise mask").items():
        apply_mask(vectors, seed, np.add if client_id < peer_id else np.subtract)
