from fedbn.methods.base import Method
from fedbn.tensors import TensorInfo


class PartialFed(Method):
    """PartialFed-Fix, Sun et al. 2021: upload all tensors, but retain the local values of those in `keep`."""

    option_keys = ("keep",)

    def is_downloaded(self, tensor: TensorInfo) -> bool:
        scope = "norm" if tensor.is_norm_state else "head" if tensor.in_head else "body"
        return self.is_shared(tensor) and scope not in self.config.keep
