from fedbn.methods.base import Method


class FedProx(Method):
    """Li et al. 2020: FedAvg with a proximal term, which penalizes the distance from the global model."""

    default_proximal_mu = 0.01
