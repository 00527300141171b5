"""The interface between a round's collected updates and the server optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from fedbn.clipping import AggregationWeights
from fedbn.manifest import Manifest
from fedbn.tensors import Tensors


class Aggregator(ABC):
    """The updates of round `round_number`, which clients have trained from `base_weights`."""

    def __init__(self, manifest: Manifest, round_number: int, base_weights: Tensors) -> None:
        self.manifest = manifest
        self.layout = manifest.get_update_layout(round_number)
        self.base_weights = base_weights

    @abstractmethod
    def compute_weights(self, max_reference_norm: float) -> tuple[dict[str, AggregationWeights], float]:
        """Return the weights of the aggregated clients, and the next `max_reference_norm` for `fedbn.clipping`."""

    @abstractmethod
    def accumulate_updates(
        self, weights_by_client: Mapping[str, AggregationWeights], accumulators: Tensors
    ) -> list[Tensors]:
        """Add the weighted mean delta to `accumulators`, except for the tensors that the method reduces itself.

        Returns the reports for `Method.reduce_statistics`, or an empty list if the method has none.
        """
