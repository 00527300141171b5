from fedbn.methods.base import Method


class FedPer(Method):
    """Arivazhagan et al. 2019: FedAvg on the body, with a local head."""

    always_local_head = True
