"""The invariants that the fault simulator checks."""

from enum import Enum


class Invariant(Enum):
    TERMINATION = "the run finishes once faults stop"
    CONSECUTIVE_VERSIONS = "each round is committed exactly once, in order"
    QUORUM = "each round aggregates at least min_clients updates, from distinct clients"
    WEIGHTED_MEAN = "each round changes the weights by the weighted mean of its updates"
    VERSION_COMMITTED_FIRST = "a version is committed before it is announced"
    UPDATE_COMMITTED_FIRST = "an update is committed before it is offered"
    SINGLE_UPDATE_PER_VERSION = "a client commits at most one update for each version"
    LOCAL_STATE_CONTINUITY = "a client's local state includes every round that it has committed"
    FINAL_WEIGHTS = "each client ends with the coordinator's final weights"
    ERROR_FEEDBACK = "a client's aggregated updates plus its residual equal its deltas in those rounds"
    SESSION_COMMITTED_FIRST = "a client commits its secrets and decisions before it offers the reply"
    SURVIVORS_COMMITTED_FIRST = "the coordinator commits the survivors before it announces them"
    SINGLE_USE_MASK = "a mask hides only one input"
    SINGLE_SHARE_KIND = "shares of a client's self-mask seed and of its mask key are never both revealed"
    SINGLE_SUM = "a client's update is part of only one sum for which shares are revealed"
    SUMMAND_NEVER_OFFERED = "with secure aggregation, a client never offers its update unmasked"


class InvariantError(AssertionError):
    def __init__(self, invariant):
        super().__init__(f"invariant {invariant.name} violated: {invariant.value}")
        self.invariant = invariant


def check_invariant(invariant, holds):
    if not holds:
        raise InvariantError(invariant)
