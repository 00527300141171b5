from fedbn.methods.base import Method


class FedAvg(Method):
    """McMahan et al. 2017: one global model, including the BatchNorm running statistics."""
