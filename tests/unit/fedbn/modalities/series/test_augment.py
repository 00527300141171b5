import torch

from fedbn.modalities.series.augment import apply_random_shift


def test_shift_rolls_all_channels_by_one_bounded_offset():
    torch.manual_seed(0)
    windows = torch.arange(64.0).expand(20, 2, 64)
    augmented = apply_random_shift(windows)
    offsets = [int(window[0, 0]) for window in augmented]
    for window, offset in zip(augmented, offsets, strict=True):
        assert torch.equal(window, windows[0].roll(-offset, 1))
    assert len(set(offsets)) > 3 and all(min(offset, 64 - offset) <= 8 for offset in offsets)
