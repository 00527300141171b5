"""Random augmentations of a batch of token ids [N, length]."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedbn.token_ids import PADDING

if TYPE_CHECKING:
    from torch import Tensor

_REPLACEMENT_PROBABILITY = 0.1


def replace_random_tokens(token_ids: Tensor) -> Tensor:
    """Replace each token, with `_REPLACEMENT_PROBABILITY`, by another token of the batch. Padding is unchanged."""
    import torch

    is_token = token_ids != PADDING
    tokens = token_ids[is_token]
    replacements = tokens[torch.randperm(len(tokens), device=token_ids.device)]
    is_replaced = torch.rand(len(tokens), device=token_ids.device) < _REPLACEMENT_PROBABILITY
    return token_ids.masked_scatter(is_token, torch.where(is_replaced, replacements, tokens))
