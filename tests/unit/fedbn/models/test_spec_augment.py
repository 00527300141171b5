import torch

from fedbn.models.spec_augment import SpecAugment


def test_spec_augment_is_identity_in_evaluation_mode():
    spectrograms = torch.randn(4, 40, 60)
    assert torch.equal(SpecAugment().eval()(spectrograms), spectrograms)


def test_spec_augment_masks_bounded_ranges_and_keeps_each_band_at_its_frequency():
    torch.manual_seed(0)
    spectrograms = (10 * torch.arange(1.0, 51))[:, None].expand(200, 50, 100)
    outputs = SpecAugment()(spectrograms)
    is_masked = outputs == 0
    assert is_masked.all(2).sum(1).max() == 8 and is_masked.all(1).sum(1).max() == 10
    assert (outputs - spectrograms)[~is_masked].abs().max() < 1
