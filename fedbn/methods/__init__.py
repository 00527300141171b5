"""Federated learning methods: which tensors are shared, and how they are trained and aggregated."""
