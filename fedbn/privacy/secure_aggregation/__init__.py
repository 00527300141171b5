"""Secure aggregation, Bonawitz et al. 2017. docs/secure-aggregation.md describes the protocol."""
