from fedbn.methods.base import Method


class FedBN(Method):
    """Li et al. 2021: all BatchNorm state is local, and compensates for each client's feature shift."""

    shared_roles = ("weight",)
    needs_batch_norm = True
