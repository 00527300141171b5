"""Batch indices, the number of steps per round, and the learning rate schedule."""

import math
from collections.abc import Iterator

import numpy as np

from fedbn.config.hyperparameters import Hyperparameters

_CLASS_WEIGHT_SHAPE = 2  # of a gamma distribution; a smaller value varies the class proportions more


def get_batch_count(sample_count: int, batch_size: int) -> int:
    """Return the number of batches per epoch.

    Samples are split evenly, so none is dropped and no batch has a single sample, which BatchNorm cannot train on.
    """
    batch_count = math.ceil(sample_count / batch_size)
    return batch_count if batch_size == 1 else max(1, min(batch_count, sample_count // 2))


def make_shuffled_batches(sample_count: int, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
    return np.array_split(rng.permutation(sample_count), get_batch_count(sample_count, batch_size))


def sample_batches(
    sample_count: int, batch_size: int, max_sample_count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the indices of about `max_sample_count` distinct random samples, in batches."""
    return make_shuffled_batches(sample_count, batch_size, rng)[: math.ceil(max_sample_count / batch_size)]


def repeat_shuffled_batches(sample_count: int, batch_size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield batch indices indefinitely, reshuffling after each epoch."""
    while True:
        yield from make_shuffled_batches(sample_count, batch_size, rng)


def repeat_skewed_batches(class_indices: np.ndarray, batch_size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield batch indices indefinitely, drawn with replacement and with new random class weights for each batch."""
    while True:
        weights = rng.gamma(_CLASS_WEIGHT_SHAPE, size=class_indices.max() + 1)[class_indices]
        yield rng.choice(len(class_indices), batch_size, p=weights / weights.sum())


def make_sequential_batches(sample_count: int, batch_size: int) -> list[np.ndarray]:
    return np.array_split(np.arange(sample_count), get_batch_count(sample_count, batch_size))


def get_steps_per_round(hyperparameters: Hyperparameters, sample_count: int, batch_size: int) -> int:
    step_count = max(hyperparameters.epochs * get_batch_count(sample_count, batch_size), hyperparameters.min_steps)
    return min(step_count, hyperparameters.max_steps or step_count)


def compute_learning_rate(hyperparameters: Hyperparameters, progress: float) -> float:
    """Return the learning rate at `progress`, which is 0 at the first step of a run and 1 after the last."""
    if hyperparameters.schedule == "constant":
        return hyperparameters.lr
    return hyperparameters.lr * (1 + math.cos(math.pi * progress)) / 2
