"""Infers the input length of a task that classifies or scores texts."""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from fedbn.modalities.text.modality import DEFAULT_TEXT_LENGTH
from fedbn.modalities.text.tokenizer import tokenize
from fedbn.readers.limits import MAX_TOKENS

_MAX_MEASURED_TEXTS = 5000
_LENGTH_QUANTILE = 0.99


def infer_text_shape(texts: Iterable[str]) -> dict[str, list[int]]:
    """Return a `shape` key that fits nearly all `texts` whole, or nothing if the default length does."""
    token_counts = [1 + len(tokenize(text)) for text in islice(texts, _MAX_MEASURED_TEXTS)]
    length = DEFAULT_TEXT_LENGTH * int(
        np.ceil(np.quantile(token_counts or [0], _LENGTH_QUANTILE) / DEFAULT_TEXT_LENGTH)
    )
    return {"shape": [min(length, MAX_TOKENS)]} if length > DEFAULT_TEXT_LENGTH else {}
