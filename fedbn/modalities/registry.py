"""The registry of modalities."""

from fedbn.errors import FedbnError, suggest_choice
from fedbn.modalities.audio.modality import AudioModality
from fedbn.modalities.base import Modality
from fedbn.modalities.decoder import Decoder
from fedbn.modalities.image.detection_modality import DetectionImageModality
from fedbn.modalities.image.modality import ImageModality
from fedbn.modalities.series.modality import SeriesModality
from fedbn.modalities.table.modality import TableModality
from fedbn.modalities.text.modality import TextModality
from fedbn.task_types.base import DataTable
from fedbn.task_types.object_detection.task_type import ObjectDetection
from fedbn.task_types.registry import create_task_type

MODALITIES: dict[str, type[Modality]] = {
    ImageModality.name: ImageModality,
    SeriesModality.name: SeriesModality,
    TableModality.name: TableModality,
    TextModality.name: TextModality,
    AudioModality.name: AudioModality,
}


def get_modality_class(name: str) -> type[Modality]:
    """Return the modality registered as `name`, or raise `FedbnError`."""
    if name not in MODALITIES:
        raise FedbnError(f"{name!r} is not a known modality, {suggest_choice(name, MODALITIES)}")
    return MODALITIES[name]


def create_modality(table: DataTable) -> Modality:
    """Return the modality that `table` selects with `kind`."""
    if (table["kind"], table.get("task_type")) == (ImageModality.name, ObjectDetection.name):
        return DetectionImageModality(table)
    return get_modality_class(table["kind"])(table)


def create_decoder(table: DataTable) -> Decoder:
    """Return the decoder for the modality and the task type of `table`."""
    return create_modality(table).create_decoder(create_task_type(table))
