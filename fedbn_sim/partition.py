"""Partitioning of one dataset into clients with label skew or quantity skew."""

import math
from dataclasses import dataclass

import numpy as np

from fedbn.errors import FedbnError

_MIN_ROWS_PER_CLIENT = 2
_MAX_SAMPLING_ATTEMPTS = 200


@dataclass(frozen=True)
class Partitioner:
    """A parsed `--partition` value. `parameter` is the class count for `classes`, else the Dirichlet concentration."""

    scheme: str
    parameter: float = 0.0

    @classmethod
    def from_string(cls, text: str) -> "Partitioner":
        scheme, _, argument = text.partition(":")
        if text == "even":
            return cls(scheme)
        try:
            parameter = float(int(argument) if scheme == "classes" else argument)
        except (ValueError, OverflowError):
            parameter = math.nan
        if scheme not in ("classes", "dirichlet", "quantity") or not 0 < parameter < math.inf:
            raise FedbnError(
                f"invalid --partition {text!r}: expected classes:COUNT, dirichlet:ALPHA, quantity:ALPHA or even, "
                "with COUNT and ALPHA greater than 0"
            )
        return cls(scheme, parameter)

    @property
    def has_label_skew(self) -> bool:
        return self.scheme in ("classes", "dirichlet")

    def sample_proportions(self, labels: np.ndarray, client_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return each client's fraction of each class, with shape [clients, classes].

        Resamples until every client gets at least `_MIN_ROWS_PER_CLIENT` rows, and raises `FedbnError` if that fails.
        """
        if client_count * _MIN_ROWS_PER_CLIENT <= len(labels):
            for _ in range(_MAX_SAMPLING_ATTEMPTS):
                proportions = self._sample_candidate(labels, client_count, rng)
                if min(map(len, partition_indices(labels, proportions))) >= _MIN_ROWS_PER_CLIENT:
                    return proportions
        raise FedbnError(
            f"cannot partition {len(labels)} rows so that each of {client_count} clients has at least "
            f"{_MIN_ROWS_PER_CLIENT}: use fewer --clients or a --partition with less skew"
        )

    def _sample_candidate(self, labels: np.ndarray, client_count: int, rng: np.random.Generator) -> np.ndarray:
        class_count = int(labels.max()) + 1
        if self.scheme == "dirichlet":
            return rng.dirichlet(np.full(client_count, self.parameter), class_count).T
        if self.scheme == "classes":
            return self._sample_class_subsets(np.unique(labels), client_count, rng)
        if self.scheme == "quantity":
            client_sizes = rng.dirichlet(np.full(client_count, self.parameter))
        else:
            client_sizes = np.ones(client_count)
        return np.outer(client_sizes / client_sizes.sum(), np.ones(class_count))

    def _sample_class_subsets(self, classes: np.ndarray, client_count: int, rng: np.random.Generator) -> np.ndarray:
        """Assign the least assigned `classes` to each client in turn, and split each class equally."""
        classes_per_client = int(self.parameter)
        if not classes_per_client <= len(classes) <= classes_per_client * client_count:
            raise FedbnError(
                f"cannot partition {len(classes)} classes into {client_count} clients with {classes_per_client} "
                f"classes each: choose classes:{math.ceil(len(classes) / client_count)} to classes:{len(classes)}"
            )
        assignments = np.zeros((client_count, classes.max() + 1))
        for client_mask in assignments:
            # The random term is below 1, so it only breaks ties between equal assignment counts.
            class_order = np.argsort(assignments.sum(axis=0)[classes] + rng.random(len(classes)))
            client_mask[classes[class_order[:classes_per_client]]] = 1
        return assignments / np.maximum(assignments.sum(axis=0), 1)


def partition_indices(labels: np.ndarray, proportions: np.ndarray) -> list[np.ndarray]:
    """Return each client's row indices. Each row of a class with nonzero `proportions` goes to exactly one client."""
    client_indices = np.full(len(labels), -1)
    # Shuffle, because files are often sorted by another attribute within each class.
    shuffled_indices = np.random.default_rng(0).permutation(len(labels))
    for label, class_proportions in enumerate(proportions.T):
        row_indices = shuffled_indices[labels[shuffled_indices] == label]
        if class_proportions.any():
            quantiles = (np.arange(len(row_indices)) + 0.5) / max(len(row_indices), 1)
            cumulative_proportions = np.cumsum(class_proportions) / class_proportions.sum()
            client_indices[row_indices] = np.searchsorted(cumulative_proportions, quantiles)
    return [np.flatnonzero(client_indices == client_index) for client_index in range(len(proportions))]
