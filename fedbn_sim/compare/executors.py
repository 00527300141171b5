"""Parallel execution of trials, in local processes or on a Ray cluster. Results are yielded in trial order."""

import logging
from collections.abc import Iterator, Sequence

from fedbn.ray_cluster import connect_to_ray
from fedbn_sim.compare.clients import ClientSplits
from fedbn_sim.compare.trial import Trial, TrialResult, run_trial


def run_trials_locally(
    trials: Sequence[Trial], clients: dict[str, ClientSplits], job_count: int
) -> Iterator[TrialResult]:
    """Run `trials` in up to `job_count` worker processes."""
    from joblib import Parallel, delayed

    parallel = Parallel(min(job_count, len(trials)), return_as="generator")
    yield from parallel(delayed(_run_trial_quietly)(trial, clients) for trial in trials)


def run_trials_on_ray(trials: Sequence[Trial], clients: dict[str, ClientSplits], address: str) -> Iterator[TrialResult]:
    """Run `trials` on the Ray cluster at `address`, sending `clients` through its object store.

    Every node needs this package installed, and a custom model's file at the same path.
    """
    with connect_to_ray(address):
        import ray

        clients_ref = ray.put(clients)
        remote_function = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_run_trial_quietly)
        for result_ref in [remote_function.remote(trial, clients_ref) for trial in trials]:
            yield ray.get(result_ref)


def _run_trial_quietly(trial: Trial, clients: dict[str, ClientSplits]) -> TrialResult:
    """Run `trial` with INFO logging disabled, so that per-round lines do not obscure the comparison's progress."""
    logging.disable(logging.INFO)
    try:
        return run_trial(trial, clients)
    finally:
        logging.disable(logging.NOTSET)
