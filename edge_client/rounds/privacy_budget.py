"""Chooses the noise of each private round, and enforces the task's epsilon and the device's `--max-epsilon`.

A round's `PrivacyCharge` is committed in the same checkpoint as its update. `authorize_release` copies it to the ledger
before the update is offered. A crash therefore neither omits a released update nor counts one twice.
"""

import math
import secrets
from collections.abc import Mapping
from typing import Any

from edge_client.state.metadata import ClientMetadata
from edge_client.state.privacy_ledger import PrivacyCharge, PrivacyLedger
from fedbn.config.differential_privacy import DEFAULT_DELTA
from fedbn.errors import FedbnError, PrivacyError
from fedbn.privacy.accountant import Steps, calibrate_mechanism, compute_epsilon
from fedbn.privacy.mechanisms import SampledGaussian
from fedbn.task import Task

_MAX_NOISE_INCREASE = 3  # within a run; steps with more noise than this would only damage the model


class PrivacyBudget:
    def __init__(self, ledger: PrivacyLedger | None = None, max_epsilon: float | None = None) -> None:
        """`max_epsilon` limits all charges together, at `DEFAULT_DELTA`, so that a task's delta cannot weaken it."""
        if max_epsilon is not None and not 0 < max_epsilon < math.inf:
            raise FedbnError(f"--max-epsilon must be a positive finite number, not {max_epsilon}")
        self._ledger = ledger or PrivacyLedger()
        self._max_epsilon = max_epsilon
        self._last_recorded_charge: PrivacyCharge | None = None

    def authorize_release(self, task: Task, metadata: ClientMetadata) -> None:
        """Record the charge of the update in `metadata`. Raises `PrivacyError` if the update must not be offered."""
        charge = metadata.privacy_charge
        if not task.privacy.is_differentially_private and self._max_epsilon is not None:
            raise PrivacyError(
                "the task has no differential privacy, so it would exceed --max-epsilon: "
                "set privacy.epsilon in the task, or omit --max-epsilon"
            )
        if task.privacy.is_differentially_private and metadata.rounds_trained and charge is None:
            raise PrivacyError("this device has trained in this run without differential privacy: start a new run")
        if not task.privacy.is_differentially_private and charge is not None:
            raise PrivacyError("the task of this run no longer has differential privacy: start a new run")
        if charge is not None and charge != self._last_recorded_charge:
            self._ledger.add_charge(charge, self._enforce_max_epsilon)
            self._last_recorded_charge = charge

    def plan_round(self, task: Task, run_id: str, round_number: int) -> PrivacyCharge:
        """Return the charge for `round_number`, without recording it. Raises `PrivacyError` if a budget is spent."""
        charges = self._ledger.read_charges()
        mechanism = _select_mechanism(task, _get_steps(charges, run_id), round_number)
        charge = PrivacyCharge(secrets.token_hex(8), run_id, mechanism, task.hyperparameters.min_steps)
        self._enforce_max_epsilon([*charges, charge])
        return charge

    def compute_run_epsilon(self, task: Task, run_id: str, *pending_charges: PrivacyCharge) -> float:
        """Return the epsilon spent in the run, at the task's delta, including the unrecorded `pending_charges`."""
        return compute_epsilon(_get_steps([*self._ledger.read_charges(), *pending_charges], run_id), task.privacy.delta)

    def compute_total_epsilon(self) -> float:
        """Return the epsilon spent in all runs, at `DEFAULT_DELTA`."""
        return compute_epsilon(_get_steps(self._ledger.read_charges()), DEFAULT_DELTA)

    def _enforce_max_epsilon(self, charges: list[PrivacyCharge]) -> None:
        if self._max_epsilon is None:
            return
        if not (epsilon := compute_epsilon(_get_steps(charges), DEFAULT_DELTA)) <= self._max_epsilon:
            raise PrivacyError(
                f"this device has spent epsilon {self.compute_total_epsilon():.3f}, and another round would make that "
                f"{epsilon:.3f}, above --max-epsilon {self._max_epsilon:g}: raise the limit, or join again after the "
                "run has finished to get the final model"
            )


def check_measured_keys(task: Task, measured_keys: Mapping[str, Any]) -> None:
    """Raise `PrivacyError` if a private task would scale each image by a range that was measured on all of them."""
    if task.privacy.is_differentially_private and "pixel_range" in measured_keys:
        raise PrivacyError(
            "privacy.epsilon does not cover a pixel range that is measured on this device's images, which are not "
            "8-bit: set pixel_range = [BLACK, WHITE] in [data]"
        )


def _select_mechanism(task: Task, previous: list[Steps], round_number: int) -> SampledGaussian:
    """Return a mechanism that keeps the run within its epsilon until its last round: the previous one if it does."""
    epsilon, delta, hyperparameters = task.privacy.epsilon, task.privacy.delta, task.hyperparameters
    assert epsilon is not None
    sampling_rate = min(hyperparameters.epochs / hyperparameters.min_steps, 1.0)
    step_count = max(task.rounds.count - round_number + 1, 1) * hyperparameters.min_steps
    max_noise_multiplier = math.inf
    if previous:
        last_mechanism, _ = previous[-1]
        if compute_epsilon([*previous, (last_mechanism, step_count)], delta) <= epsilon:
            return last_mechanism
        max_noise_multiplier = _MAX_NOISE_INCREASE * last_mechanism.noise_multiplier
    mechanism = calibrate_mechanism(sampling_rate, step_count, epsilon, delta, previous)
    if mechanism is None or mechanism.noise_multiplier > max_noise_multiplier:
        raise PrivacyError(
            f"this device has spent epsilon {compute_epsilon(previous, delta):.3f} of the run's {epsilon:g}, which "
            f"leaves too little to train from round {round_number} to {task.rounds.count}: raise privacy.epsilon"
        )
    return mechanism


def _get_steps(charges: list[PrivacyCharge], run_id: str | None = None) -> list[Steps]:
    """Return the steps of the `charges` of `run_id`, or of all runs if it is None."""
    return [(charge.mechanism, charge.step_count) for charge in charges if run_id in (None, charge.run_id)]
