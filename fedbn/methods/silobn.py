from fedbn.methods.base import Method


class SiloBN(Method):
    """Andreux et al. 2020 and Du et al. 2022: BatchNorm affine parameters are shared, and its statistics are local."""

    shared_roles = ("weight", "norm_affine")
    needs_batch_norm = True
