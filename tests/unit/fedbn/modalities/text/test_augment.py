import torch

from fedbn.modalities.text.augment import replace_random_tokens


def test_drop_replaces_small_fraction_of_tokens_and_preserves_padding():
    torch.manual_seed(0)
    token_ids = torch.randint(2, 1000, (50, 20)) * (torch.arange(20) < torch.randint(1, 20, (50, 1)))
    augmented = replace_random_tokens(token_ids)
    assert torch.equal(augmented == 0, token_ids == 0)
    assert 0.03 < (augmented != token_ids).sum() / (token_ids != 0).sum() < 0.2
