"""Converts a sample's input array to a form that the HTML report can show."""

import base64
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from fedbn.config.data import DataConfig
from fedbn.modalities.image.modality import ImageModality
from fedbn.modalities.table.modality import TableModality
from fedbn.modalities.text.modality import TextModality
from fedbn.readers.csv_reader import CSV_SUFFIXES, CsvReader
from fedbn.readers.files import list_data_files, read_lines
from fedbn.readers.load_report import LoadReport
from fedbn.token_ids import FIRST_WORD, LINE_START

PLOT_WIDTH, PLOT_HEIGHT = 240, 36
_MAX_IMAGE_SIZE = 320
_MAX_CHANNEL_COUNT = 8
_MAX_COLUMN_COUNT = 40
_MAX_TEXT_LENGTH = 600


@dataclass(frozen=True)
class Preview:
    image_uri: str = ""
    plots: list[tuple[str, str]] = field(default_factory=list)
    """The caption and the SVG points of each channel."""
    cells: list[tuple[str, str]] = field(default_factory=list)
    text: str = ""
    omitted_count: int = 0
    """The number of channels or columns that are not shown."""


def build_previews(config: DataConfig, inputs: list[np.ndarray], data_path: Path | None) -> list[Preview]:
    """Return a preview of each of `inputs`, which were decoded from `data_path`."""
    match config.get_modality():
        case ImageModality():
            return [_render_image(input_array) for input_array in inputs]
        case TableModality():
            return [_decode_row(config, input_array) for input_array in inputs]
        case TextModality() if config.vocabulary:
            return [_decode_words(config.vocabulary, input_array) for input_array in inputs]
        case TextModality():
            return _find_texts(config, inputs, data_path)
        case _:
            return [_plot_channels(config.features, input_array) for input_array in inputs]


def _render_image(input_array: np.ndarray) -> Preview:
    pixels = input_array.clip(0, 255).astype(np.uint8)
    image = Image.fromarray(np.moveaxis(pixels[:3], 0, -1) if len(pixels) >= 3 else pixels[0])
    image.thumbnail((_MAX_IMAGE_SIZE, _MAX_IMAGE_SIZE))
    image.save(buffer := io.BytesIO(), "PNG")
    return Preview(image_uri="data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode())


def _plot_channels(channel_names: list[str], input_array: np.ndarray) -> Preview:
    """Plot the minimum and the maximum of each pixel column, so that a short spike in a long window stays visible."""
    channels, plots = input_array.reshape(-1, input_array.shape[-1]).astype(np.float64), []
    for index, values in enumerate(channels[:_MAX_CHANNEL_COUNT]):
        low, high = values.min(), values.max()
        heights = PLOT_HEIGHT * ((high - values) / (high - low) if high > low else np.full(len(values), 0.5))
        buckets = np.array_split(heights, min(len(heights), PLOT_WIDTH))
        points = " ".join(
            f"{x:.1f},{bucket.min():.1f} {x:.1f},{bucket.max():.1f}"
            for x, bucket in zip(np.linspace(0, PLOT_WIDTH, len(buckets)), buckets, strict=True)
        )
        name = channel_names[index] if len(channel_names) == len(channels) else f"channel {index + 1}"
        plots.append((f"{name}: {low:.3g} to {high:.3g}", points))
    return Preview(plots=plots, omitted_count=len(channels) - len(plots))


def _decode_row(config: DataConfig, input_array: np.ndarray) -> Preview:
    cells, offset = [], 0
    for column in config.features[:_MAX_COLUMN_COUNT]:
        if categories := config.categories.get(column):
            one_hot = input_array[offset : offset + len(categories)]
            cells.append((column, categories[one_hot.argmax()] if one_hot.any() else "-"))
        else:
            cells.append((column, "-" if math.isnan(input_array[offset]) else f"{input_array[offset]:.7g}"))
        offset += len(categories) if categories else 1
    return Preview(cells=cells, omitted_count=len(config.features) - len(cells))


def _decode_words(vocabulary: list[str], token_ids: np.ndarray) -> Preview:
    words = [
        vocabulary[token - FIRST_WORD] if token >= FIRST_WORD else "[?]" for token in token_ids if token > LINE_START
    ]
    return Preview(text=" ".join([*words, "____"])[-_MAX_TEXT_LENGTH:])


def _find_texts(config: DataConfig, inputs: list[np.ndarray], data_path: Path | None) -> list[Preview]:
    """Token ids are hashes, so search the data for a text that encodes to each input."""
    decoder = config.create_decoder()
    keys = [input_array.tobytes() for input_array in inputs]
    texts: dict[bytes, str] = {}
    if data_path and keys:
        for text in _iter_texts(list_data_files(data_path, decoder.suffixes, LoadReport()), config.text):
            if (key := decoder.convert_sample(text).tobytes()) in keys:
                texts.setdefault(key, text if len(text) <= _MAX_TEXT_LENGTH else text[:_MAX_TEXT_LENGTH] + "…")
    return [Preview(text=texts.get(key, "(the text is not available)")) for key in keys]


def _iter_texts(files: list[Path], column: str) -> Iterator[str]:
    for file in files:
        if file.suffix.lower() in CSV_SUFFIXES:
            yield from (row[column] for row in CsvReader(read_lines(file), str(file), LoadReport(), [column]))
        elif file.suffix.lower() == ".txt":
            yield from read_lines(file)
