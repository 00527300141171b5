"""Replaces BatchNorm layers with a per-sample normalization or with the identity."""

import math

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from fedbn.config.model import Norm
from fedbn.errors import FedbnError

_MAX_GROUP_COUNT = 4


class SafeGroupNorm(nn.GroupNorm):
    """GroupNorm that uses a single group if each group would contain one value.

    That is the case for InstanceNorm after a linear layer or on a 1 x 1 feature map, where its output is constant.
    """

    def forward(self, x: Tensor) -> Tensor:
        is_degenerate = self.num_groups == self.num_channels and all(size == 1 for size in x.shape[2:])
        return functional.group_norm(x, 1 if is_degenerate else self.num_groups, self.weight, self.bias, self.eps)


def replace_batch_norms(model: nn.Module, norm: Norm) -> None:
    """Replace each BatchNorm layer of `model` with `norm` in place, keeping its name and affine parameters."""
    if norm == "batch":
        return
    replacements: dict[nn.Module, nn.Module] = {}
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if isinstance(layer, _BatchNorm):
            if type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
                raise FedbnError(
                    f"cannot replace {name} for norm = '{norm}': {type(layer).__name__} overrides forward, "
                    "which the replacement would discard; make the change in the model's code"
                )
            parent_name, _, attribute = name.rpartition(".")
            replacement = replacements.setdefault(layer, _make_replacement(layer, norm))
            setattr(model.get_submodule(parent_name), attribute, replacement)


def _make_replacement(layer: _BatchNorm, norm: Norm) -> nn.Module:
    if norm == "none":
        return nn.Identity()
    channel_count = layer.num_features
    group_count = {"layer": 1, "group": math.gcd(_MAX_GROUP_COUNT, channel_count), "instance": channel_count}[norm]
    replacement = SafeGroupNorm(group_count, channel_count, layer.eps, affine=layer.affine)
    replacement.weight, replacement.bias = layer.weight, layer.bias
    return replacement
