"""The last layer of a built-in regression model, which maps outputs of about unit scale to the targets' units."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedbn.config.data import DataConfig
from fedbn.errors import DataError
from fedbn.outliers import find_extreme_values

_STATISTICS_GAIN = 0.05  # gives the shared statistics about the magnitude of a weight update, for clipping and codecs
_MAX_MEAN_MISMATCH, _MISMATCH_CAP = 0.5, 2.0


class TargetScaler(nn.Module):
    """Computes `outputs * scale + center`, with both constants from `data.ranges`."""

    center: Tensor
    scale: Tensor

    def __init__(self, data: DataConfig) -> None:
        super().__init__()
        low, high = torch.tensor([data.ranges.get(target, (-2.0, 2.0)) for target in data.targets]).T
        self.register_buffer("center", (low + high) / 2, persistent=False)
        self.register_buffer("scale", (high - low) / 4, persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.float() * self.scale + self.center

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # The Huber loss bounds the gradient, so that an extreme target cannot dominate a step.
        return functional.huber_loss((outputs - self.center) / self.scale, (targets - self.center) / self.scale)


class LocalTargetScaler(TargetScaler):
    """A `TargetScaler` that each client fits to its own targets, as it fits the input scaler to its own inputs.

    The shared layers then learn one function for clients whose targets have different ranges. A client without labels
    takes its constants from `fleet_statistics`, which aggregation averages like any weight. For each target it holds
    the center and the scale, relative to `data.ranges`, and the clients' mean distance from those two.
    """

    range_center: Tensor
    range_scale: Tensor

    def __init__(self, data: DataConfig) -> None:
        super().__init__(data)
        self._target_names = data.targets
        for name, buffer in list(self.named_buffers()):
            self.register_buffer(name, buffer, persistent=True)
            self.register_buffer(f"range_{name}", buffer.clone(), persistent=False)
        self.fleet_statistics = nn.Parameter(torch.zeros(3 * len(data.targets)))

    def fit_targets(self, targets: np.ndarray) -> None:
        """Set `center` and `scale` to the mean and standard deviation of `targets`, [N, T], without extreme values."""
        for index, column in enumerate(targets.astype(np.float64).T):
            values = column[~find_extreme_values(column)]
            self.center[index] = values.mean()
            self.scale[index] = values.std() if np.ptp(values) else self.range_scale[index]

    @torch.no_grad()
    def write_fleet_statistics(self) -> None:
        """Replace the global `fleet_statistics` with this client's contribution to their next value."""
        fleet_center, fleet_scale, _ = self._decode_fleet_statistics()
        mismatch = (self.center - fleet_center).abs() / self.scale + (self.scale / fleet_scale).log().abs()
        statistics = [
            ((self.center - self.range_center) / self.range_scale).asinh(),
            (self.scale / self.range_scale).log(),
            mismatch.clamp(max=_MISMATCH_CAP) * self.fleet_statistics.any(),  # all zero before the first aggregation
        ]
        self.fleet_statistics.copy_(_STATISTICS_GAIN * torch.cat(statistics))

    @torch.no_grad()
    def adopt_fleet_statistics(self) -> None:
        """Set `center` and `scale` to the labeled clients' mean, or raise `DataError` if those clients disagree."""
        center, scale, mismatch = self._decode_fleet_statistics()
        if mismatch.max() > _MAX_MEAN_MISMATCH:
            raise DataError(
                f"the target {self._target_names[int(mismatch.argmax())]!r} has a different range on each device, and "
                "this device's data has no targets from which to measure its own: provide labeled data"
            )
        self.center.copy_(center)
        self.scale.copy_(scale)

    def _decode_fleet_statistics(self) -> tuple[Tensor, Tensor, Tensor]:
        center, scale, mismatch = (self.fleet_statistics / _STATISTICS_GAIN).chunk(3)
        return self.range_center + center.sinh() * self.range_scale, scale.exp() * self.range_scale, mismatch


def create_target_scaler(data: DataConfig) -> TargetScaler:
    """Return the scaler for `data`. A stored run with `decoder_version` 1 keeps the tensors that it started with."""
    return TargetScaler(data) if data.decoder_version == 1 else LocalTargetScaler(data)
