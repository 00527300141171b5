"""Decodes sensor readings to float32 [channels, steps], from arrays of windows or from CSV recordings."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np

from fedbn.errors import FedbnError
from fedbn.modalities.decoder import ChannelOrder, Decoder, Sample
from fedbn.readers.csv_reader import CSV_SUFFIXES, CsvReader, Row
from fedbn.readers.load_report import LoadReport
from fedbn.readers.objects import convert_to_array, get_named_columns, select_columns


class SeriesDecoder(Decoder):
    suffixes = (*CSV_SUFFIXES, ".npz", ".npy")

    def _decode_lines(
        self, lines: Iterable[str], source: str, report: LoadReport, for_training: bool
    ) -> Iterator[Sample]:
        channels, recording_column = self.table["features"], self.table["recording"]
        if not channels:
            raise FedbnError(f'to read {source}, the task must name its channels: add features = ["COLUMN"] to [data]')
        reader = self._create_csv_reader(lines, source, report, for_training, channels, [recording_column], channels)
        label_encoder = self.create_label_encoder()

        def get_segment_key(row: Row) -> tuple[str, int | None, str | None]:
            # Validate the label of every row, because a misspelled one would silently start a new segment.
            label = self.task_type.parse_row_target(reader, row) if self.task_type.has_class_labels else None
            class_index = label_encoder.encode_label(label, reader.location) if isinstance(label, str) else None
            return row.get(recording_column, "").strip().casefold(), class_index, self._parse_row_split(reader, row)

        # A window never spans two recordings, two labels or two splits.
        for (_, _, split), rows in groupby(reader, get_segment_key):
            yield from self._iter_windows(reader, rows, split, report, for_training)

    def _iter_windows(
        self, reader: CsvReader, rows: Iterable[Row], split: str | None, report: LoadReport, for_training: bool
    ) -> Iterator[Sample]:
        """Yield the sliding windows over one segment's `rows`. Each has the target of its last row."""
        window_length = self.input_shape[1]
        stride = self.table["stride"] or window_length
        # An invalid row is None. It keeps its index, so that it affects only the windows that contain it.
        readings: deque[list[float] | None] = deque(maxlen=window_length)
        line_numbers: deque[int] = deque(maxlen=window_length)
        remaining_row_count, first_unused_line = window_length, None
        for row, reading in self._iter_readings(reader, rows, report):
            readings.append(reading)
            line_numbers.append(reader.line_number)
            remaining_row_count -= 1
            first_unused_line = first_unused_line or reader.line_number
            if remaining_row_count == 0:
                if None not in readings:
                    window = np.array(readings, dtype=np.float32).T
                    location = f"{reader.source}, rows {line_numbers[0]}-{line_numbers[-1]}"
                    target = self.task_type.parse_row_target(reader, row) if for_training else None
                    yield Sample(location, window, target, split)
                remaining_row_count, first_unused_line = stride, None
        if first_unused_line is not None:
            report.add_warning(
                f"trailing rows that do not fill a window of {window_length} rows were skipped",
                f"{reader.source}, rows {first_unused_line}-{line_numbers[-1]}",
            )

    def _iter_readings(
        self, reader: CsvReader, rows: Iterable[Row], report: LoadReport
    ) -> Iterator[tuple[Row, list[float] | None]]:
        """Yield each row with its channel values. They are None for an invalid row, even one that `reader` skipped."""
        rejected_count = report.rejected_count
        for row in rows:
            yield from [(row, None)] * (report.rejected_count - rejected_count)
            try:
                reading = [_parse_reading(reader, row, channel) for channel in self.table["features"]]
            except FedbnError as error:
                report.reject_sample(error)
                reading = None
            rejected_count = report.rejected_count
            yield row, reading

    def _decode_object(self, sample: Any, channel_order: ChannelOrder, for_training: bool) -> np.ndarray:
        if (columns := get_named_columns(sample)) is not None:
            channels = self.table["features"]
            if not channels and len(columns) > 1:
                raise FedbnError("the sample has named columns, but the task has no features: pass [channels, steps]")
            sample = list(map(convert_to_array, select_columns(columns, channels) if channels else columns.values()))
        return super()._decode_object(sample, channel_order, for_training)

    def _decode_array(self, array: np.ndarray, location: str) -> np.ndarray:
        lacks_channel_axis = array.ndim == 1 and self.input_shape[0] == 1
        return self._convert_to_float32(array[None] if lacks_channel_axis else array, location)


def _parse_reading(reader: CsvReader, row: Row, channel: str) -> float:
    if math.isnan(value := reader.parse_float(row, channel)):
        raise reader.make_cell_error(
            channel, row[channel], "is a missing value: fill it in, or start a new recording after it"
        )
    return value
