"""Text: int64 token ids, from `data.vocabulary` if it is set and from a hash of each word otherwise."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fedbn.errors import FedbnError
from fedbn.modalities.base import Augmentation, Modality
from fedbn.modalities.decoder import Decoder
from fedbn.modalities.text.augment import replace_random_tokens
from fedbn.modalities.text.decoder import HashedTextDecoder, NextWordDecoder
from fedbn.modalities.text.tokenizer import is_unspaced, tokenize
from fedbn.readers.limits import MAX_TOKENS
from fedbn.readers.names import validate_distinct_names
from fedbn.task_types.base import TaskType
from fedbn.token_ids import FIRST_WORD, LINE_START, PADDING

DEFAULT_TEXT_LENGTH = 64
_DEFAULT_CONTEXT_LENGTH = 16


class TextModality(Modality):
    name = "text"
    decoder_class = HashedTextDecoder
    shape_axes = ("words",)
    config_keys = ("vocabulary",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "lr": 0.01,
        "server_momentum": 0.5,
        "label_smoothing": 0.1,
        "augment": ("drop",),
    }
    augmentations: ClassVar[Mapping[str, Augmentation]] = {"drop": replace_random_tokens}
    input_dtype = "int64"
    max_sample_values = MAX_TOKENS
    supports_online_bn = False  # padding would bias the batch statistics
    accepts_string_sample = True

    @property
    def input_shape(self) -> tuple[int, ...]:
        return super().input_shape or (_DEFAULT_CONTEXT_LENGTH if self.table["vocabulary"] else DEFAULT_TEXT_LENGTH,)

    @property
    def input_columns(self) -> list[str]:
        return [self.table["text"]]

    def validate_config(self) -> None:
        split_word = partial(tokenize, version=self.table.get("decoder_version", 1))
        for word in self.table["vocabulary"]:
            tokens = split_word(word)
            if len(tokens) != 1 and not (tokens and all(map(is_unspaced, tokens))):
                raise FedbnError(f"vocabulary: {word!r} is not one word; punctuation and spaces separate words")
        validate_distinct_names("vocabulary", self.table["vocabulary"], lambda word: "".join(split_word(word)))
        super().validate_config()

    def create_decoder(self, task_type: TaskType) -> Decoder:
        if self.table["vocabulary"]:
            return NextWordDecoder(self.table, task_type, self.input_shape, self.input_dtype)
        return super().create_decoder(task_type)

    def make_dummy_inputs(self, sample_count: int) -> np.ndarray:
        rng = np.random.default_rng(sample_count)
        (max_length,) = self.input_shape
        vocabulary = self.table["vocabulary"]
        token_id_count = FIRST_WORD + len(vocabulary) if vocabulary else self.table["buckets"]
        token_ids = rng.integers(FIRST_WORD, token_id_count, (sample_count, max_length))
        token_ids[:, 0] = LINE_START
        lengths = rng.integers(1, max_length + 1, (sample_count, 1))
        return np.where(np.arange(max_length) < lengths, token_ids, PADDING)
