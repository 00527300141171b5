"""Decodes table rows to float32 vectors: features in task order, NaN for a missing number, categories one-hot."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from fedbn.errors import FedbnError, suggest_choice
from fedbn.modalities.decoder import ChannelOrder, Decoder, Sample
from fedbn.readers.csv_reader import CSV_SUFFIXES, Row
from fedbn.readers.load_report import LoadReport
from fedbn.readers.names import NameIndex
from fedbn.readers.numbers import is_missing, parse_number_candidates
from fedbn.readers.objects import convert_to_scalar, get_named_columns, select_columns
from fedbn.readers.units import split_unit


class TableDecoder(Decoder):
    suffixes = (*CSV_SUFFIXES, ".npz", ".npy")

    @cached_property
    def _categories(self) -> dict[str, NameIndex]:
        return {column: NameIndex(values) for column, values in self.table["categories"].items()}

    def _decode_lines(
        self, lines: Iterable[str], source: str, report: LoadReport, for_training: bool
    ) -> Iterator[Sample]:
        features = self.table["features"]
        numeric_columns = [column for column in features if column not in self._categories]
        reader = self._create_csv_reader(lines, source, report, for_training, features, numeric_columns=numeric_columns)
        for row in reader:
            location = reader.location
            try:
                values = self._encode_row(row, partial(reader.parse_float, row), location)
            except FedbnError as error:
                report.reject_sample(error)
                continue
            if math.isnan(sum(values)):
                report.add_warning("rows have missing numbers", location)
            target = self.task_type.parse_row_target(reader, row) if for_training else None
            yield Sample(location, np.array(values, dtype=np.float32), target, self._parse_row_split(reader, row))

    def _decode_object(self, sample: Any, channel_order: ChannelOrder, for_training: bool) -> np.ndarray:
        if (columns := get_named_columns(sample)) is None:
            return super()._decode_object(sample, channel_order, for_training)
        features, units = self.table["features"], self._get_units(for_training)
        values = dict(zip(features, map(convert_to_scalar, select_columns(columns, features)), strict=True))
        row = {column: "" if value is None else str(value) for column, value in values.items()}

        def parse_float(column: str) -> float:
            cell, value = row[column], values[column]
            if is_missing(cell):
                return math.nan
            value = float(value) if isinstance(value, int | float) else parse_number_candidates(cell).get(".")
            if value is None or ("," in cell and "." not in cell):
                message: str | None = "is not a number; pass a float"
            elif not (message := units.find_conflict(column, split_unit(cell)[1], value)):
                return float(value)
            raise FedbnError(f"the sample, column {column!r}: {cell[:60]!r} {message}")

        return self._decode_array(np.array(self._encode_row(row, parse_float, "the sample")), "the sample")

    def _decode_array(self, array: np.ndarray, location: str) -> np.ndarray:
        return self._convert_to_float32(array, location, allow_nan=True)

    def _encode_row(self, row: Row, parse_float: Callable[[str], float], location: str) -> list[float]:
        """Return the input values of `row`. `parse_float` takes the name of a numeric column."""
        values = []
        for column in self.table["features"]:
            categories = self._categories.get(column)
            if categories is None:
                values.append(parse_float(column))
                continue
            one_hot = [0.0] * len(categories.names)
            if (index := categories.find_index(row[column])) is not None:
                one_hot[index] = 1.0
            elif not is_missing(row[column]):
                raise FedbnError(
                    f"{location}, column {column!r}: {row[column][:60]!r} is not one of the task's categories, "
                    + suggest_choice(row[column], categories.names)
                )
            values += one_hot
        return values
