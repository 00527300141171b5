"""Decodes text to int64 token ids: `LINE_START`, one id for each word, then `PADDING`."""

import zlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from fedbn.errors import FedbnError
from fedbn.modalities.decoder import ChannelOrder, Decoder, Sample
from fedbn.modalities.text.tokenizer import is_unspaced, tokenize
from fedbn.readers.csv_reader import CSV_SUFFIXES, STANDARD_INPUT
from fedbn.readers.files import check_line, read_unchecked_lines
from fedbn.readers.load_report import LoadReport
from fedbn.readers.objects import convert_to_scalar, get_named_columns, select_columns
from fedbn.task_types.base import Target
from fedbn.token_ids import FIRST_WORD, LINE_START, NO_TARGET, PADDING, UNKNOWN_WORD


class _TextDecoder(Decoder):
    """Reads the `data.text` column of a CSV file. In other files and in streams, each line is one text."""

    suffixes = (*CSV_SUFFIXES, ".txt")

    @abstractmethod
    def _get_token_id(self, word: str) -> int:
        """Return the token id of a normalized `word`."""

    @abstractmethod
    def _build_input(self, token_ids: list[int], location: str, report: LoadReport) -> np.ndarray:
        """Return `token_ids`, truncated or padded to the input length."""

    def _decode_text(
        self, location: str, text: str, target: Target | None, split: str | None, report: LoadReport, for_training: bool
    ) -> Iterator[Sample]:
        if for_training and not text.strip():
            report.add_warning("empty texts were skipped", location)
            return
        yield Sample(location, self._build_input(self._encode_text(text), location, report), target, split)

    def _decode_file(self, file: Path, report: LoadReport, for_training: bool) -> Iterator[Sample]:
        if file.suffix.lower() not in CSV_SUFFIXES:
            yield from super()._decode_file(file, report, for_training)
            return
        column = self.table["text"]
        reader = self._create_csv_reader(read_unchecked_lines(file), str(file), report, for_training, [column])
        for row in reader:
            target = self.task_type.parse_row_target(reader, row) if for_training else None
            split = self._parse_row_split(reader, row)
            yield from self._decode_text(reader.location, row[column], target, split, report, for_training)

    def _decode_lines(
        self, lines: Iterable[str], source: str, report: LoadReport, for_training: bool
    ) -> Iterator[Sample]:
        for line_number, line in enumerate(lines, 1):
            try:
                check_line(line, source, line_number)
            except FedbnError as error:
                if "\0" in line.rstrip("\0\r\n") and source != STANDARD_INPUT:
                    raise  # UTF-16 or binary, unlike NUL padding: the other lines are invalid too
                report.reject_sample(error)
                continue
            if line.strip():
                yield from self._decode_text(f"{source}, line {line_number}", line, None, None, report, for_training)

    def _decode_object(self, sample: Any, channel_order: ChannelOrder, for_training: bool) -> np.ndarray:
        if (columns := get_named_columns(sample)) is not None:
            sample = convert_to_scalar(*select_columns(columns, [self.table["text"]]))
        if isinstance(sample, str):
            return self._build_input(self._encode_text(sample), "the sample", LoadReport())
        return super()._decode_object(sample, channel_order, for_training)

    def _decode_array(self, array: np.ndarray, location: str) -> np.ndarray:
        if array.shape != self.input_shape or array.dtype.kind not in "iu":
            raise FedbnError(
                f"{location} is {array.dtype}{list(array.shape)}: expected text, or {self.input_shape[0]} token ids"
            )
        return array.astype(np.int64)

    def _encode_text(self, text: str) -> list[int]:
        return [LINE_START, *map(self._get_token_id, self._split_words(text))]

    def _split_words(self, text: str) -> list[str]:
        return tokenize(text, self.version)

    def _pad_sequence(self, values: list[int], padding_value: int = PADDING) -> np.ndarray:
        return np.array(values + [padding_value] * (self.input_shape[0] - len(values)), dtype=np.int64)


class HashedTextDecoder(_TextDecoder):
    """Hashes words into `data.buckets` ids, so that clients use the same ids without sharing a vocabulary."""

    def _get_token_id(self, word: str) -> int:
        return FIRST_WORD + zlib.crc32(word.encode(errors="replace")) % (self.table["buckets"] - FIRST_WORD)

    def _build_input(self, token_ids: list[int], location: str, report: LoadReport) -> np.ndarray:
        length = self.input_shape[0]
        if len(token_ids) > length:
            report.add_warning(f"texts were truncated to their first {length - 1} words (see data.shape)", location)
        elif len(token_ids) == 1:
            report.add_warning("texts contain no words", location)
        return self._pad_sequence(token_ids[:length])


class NextWordDecoder(_TextDecoder):
    """Looks words up in `data.vocabulary`. Other words become `UNKNOWN_WORD` in inputs and `NO_TARGET` in targets."""

    @cached_property
    def _token_ids(self) -> dict[str, int]:
        return {
            "".join(tokenize(word, self.version)): FIRST_WORD + index for index, word in enumerate(self.output_names)
        }

    @cached_property
    def _max_tokens_per_word(self) -> int:
        return max(len(tokenize(word, self.version)) for word in self.output_names)

    def _split_words(self, text: str) -> list[str]:
        """Return the tokens of `text`, merged into the longest words of the vocabulary in scripts without spaces."""
        tokens, words, start = super()._split_words(text), [], 0
        while start < len(tokens):
            run = list(takewhile(is_unspaced, tokens[start : start + self._max_tokens_per_word]))
            length = next(
                (
                    token_count
                    for token_count in range(len(run), 1, -1)
                    if "".join(run[:token_count]) in self._token_ids
                ),
                1,
            )
            words.append("".join(tokens[start : start + length]))
            start += length
        return words

    def _get_token_id(self, word: str) -> int:
        return self._token_ids.get(word, UNKNOWN_WORD)

    def _build_input(self, token_ids: list[int], location: str, report: LoadReport) -> np.ndarray:
        return self._pad_sequence(token_ids[-self.input_shape[0] :])

    def _decode_text(
        self, location: str, text: str, target: Target | None, split: str | None, report: LoadReport, for_training: bool
    ) -> Iterator[Sample]:
        if not for_training:
            yield from super()._decode_text(location, text, None, None, report, for_training)
            return
        token_ids, length = self._encode_text(text), self.input_shape[0]
        if max(token_ids) < FIRST_WORD:
            report.add_warning("lines with no word of the vocabulary were skipped", location)
        for start in range(0, len(token_ids) - 1, length):
            chunk = token_ids[start : start + length + 1]
            targets = [token_id - FIRST_WORD if token_id >= FIRST_WORD else NO_TARGET for token_id in chunk[1:]]
            if max(targets) != NO_TARGET:
                yield Sample(location, self._pad_sequence(chunk[:-1]), self._pad_sequence(targets, NO_TARGET), split)
