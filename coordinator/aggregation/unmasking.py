"""Runs `MaskedSum.unmask` for one group, in this process or as a task on a Ray cluster."""

import copy
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager

from coordinator.aggregation.masked_sum import GroupSum, MaskedSum
from fedbn.codecs.base import CodecError
from fedbn.errors import FedbnError
from fedbn.privacy.secure_aggregation.messages import RevealedShares
from fedbn.ray_cluster import connect_to_ray

Unmasker = Callable[[MaskedSum, Mapping[str, RevealedShares]], Future[GroupSum | str]]
"""Starts unmasking one group. The future's result is the sum, or the reason why it is invalid."""


def unmask_in_process(masked_sum: MaskedSum, revealed: Mapping[str, RevealedShares]) -> Future[GroupSum | str]:
    future: Future[GroupSum | str] = Future()
    future.set_result(_unmask_group(masked_sum, revealed))
    return future


@contextmanager
def open_unmasker(ray_address: str | None) -> Iterator[Unmasker]:
    """Yield an `Unmasker` for the cluster at `ray_address`, or for this process if it is None."""
    if ray_address is None:
        yield unmask_in_process
        return
    if ray_address in ("", "local"):  # Ray would start a cluster, which queries cloud metadata services
        raise FedbnError(f"--ray expects the address of a running cluster, not {ray_address!r}: run 'ray start' first")
    with connect_to_ray(ray_address):
        import ray

        # Ray repeats a task whose node dies. Its arguments are read-only, and unmasking works in place.
        task = ray.remote(num_cpus=1, max_retries=-1)(lambda *arguments: _unmask_group(*copy.deepcopy(arguments)))
        yield lambda masked_sum, revealed: task.remote(masked_sum, revealed).future()


def _unmask_group(masked_sum: MaskedSum, revealed: Mapping[str, RevealedShares]) -> GroupSum | str:
    try:
        return masked_sum.unmask(revealed)
    except CodecError as error:
        return str(error)
