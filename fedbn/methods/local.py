from fedbn.methods.base import Method


class Local(Method):
    """The baseline: each client trains separately, for the same number of steps as in a federated run."""

    shared_roles = ()
