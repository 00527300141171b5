"""The tensor names and the metadata of an exported file. Encoded field names are part of the file format."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from fedbn.errors import FedbnError

INPUT_NAME = "input"
LOGITS_NAME = "logits"
DETECTIONS_NAME = "detections"
STATE_INPUT_NAME = "bn_state"
STATE_OUTPUT_NAME = "bn_state_out"
_OPTIONAL_FIELDS = ("model_version", "is_finished", "input_monitor")
_FORMAT_VERSIONS = ("1", "2")

BatchNormMode = Literal["frozen", "online"]
Precision = Literal["fp32", "int8", "auto"]


class StateShape(msgspec.Struct, frozen=True):
    """Describes the `bn_state` tensor. See `export.adaptation.bn_state`."""

    channel_counts: list[int] = msgspec.field(name="channels")
    probe_variances: list[list[float]] = msgspec.field(name="probed_variances")
    """The trained variances, plus epsilon, of the layers in which drift is measured."""


class SourceStatistics(msgspec.Struct, frozen=True):
    """The model's behavior on the client's training data. See `export.adaptation.source_profile`."""

    projection: list[list[float]]
    """Shape [outputs, components]. Scaled so that the mean distance from an output to the nearest centroid is 1."""
    centroids: list[list[float]] = msgspec.field(name="centres")
    """The projected mean output of each group."""
    proportions: list[float] = msgspec.field(name="shares")
    """The fraction of the samples in each group."""
    max_mixed_drift: list[float] = msgspec.field(name="mixed_drift")
    """For each probe layer, the maximum drift of windows sampled from all groups."""
    max_single_group_drift: list[float] = msgspec.field(name="one_group_drift")
    """For each probe layer, the maximum drift of windows sampled from a single group."""


class Provenance(msgspec.Struct, frozen=True):
    """The client, run and round that produced a model."""

    client_id: str
    run: str
    run_id: str
    round: int
    model_version: int | None = None
    """The client's version number. None for an unfinished model, and in a file from release 62f07ee."""
    is_finished: bool | None = None
    """None in a file from release 62f07ee."""


class ModelMetadata(Provenance, frozen=True, kw_only=True):
    """Each field is one ONNX metadata property. Strings are stored verbatim, and other values as JSON."""

    data: dict[str, Any]
    """The task's [data] table, from which the runtime creates the decoder that training used."""
    profile: str
    providers: list[str]
    max_threads: int | None
    bn: str = "frozen"
    precision: str = "fp32"
    state_shape: StateShape | None = None
    source_statistics: SourceStatistics | None = msgspec.field(default=None, name="home")
    """Like `state_shape`, set only in an online file."""
    input_monitor: str = ""
    """A base64 ONNX model that computes a classifier's anomaly score. See `export.conversion.monitor_graph`."""

    def to_properties(self, output_names: list[str]) -> dict[str, str]:
        """Return the ONNX metadata properties. `output_names` is stored as `classes`, for other runtimes to read."""
        values = {
            # A runtime that reads only format 1 ignores `decoder_version`, and would decode inputs differently.
            "fedbn_format": 2 if "decoder_version" in self.data else 1,
            "fedbn_version": get_installed_version(),
            "classes": output_names,
            **msgspec.to_builtins(self),
        }
        return {
            key: value if isinstance(value, str) else msgspec.json.encode(value).decode()
            for key, value in values.items()
        }

    @classmethod
    def from_properties(cls, properties: Mapping[str, str], path: str) -> "ModelMetadata":
        """Decode the metadata `properties` of the file at `path`, or raise `FedbnError`."""
        version = properties.get("fedbn_format")
        if version is None:
            raise FedbnError(f"{path} has no fedbn_format metadata: use a file from fedbn-export")
        if version not in _FORMAT_VERSIONS:
            remedy = format_upgrade_remedy(properties)
            raise FedbnError(
                f"{path} has export format {version:.20}, expected {' or '.join(_FORMAT_VERSIONS)}: {remedy}"
            )
        values: dict[str, Any] = {}
        for field in msgspec.structs.fields(cls):
            if field.name in _OPTIONAL_FIELDS and field.encode_name not in properties:
                continue
            try:
                text = properties[field.encode_name]
                values[field.name] = text if field.type is str else msgspec.json.decode(text, type=field.type)
            except (KeyError, msgspec.DecodeError) as error:
                raise FedbnError(
                    f"the metadata key {field.encode_name!r} of {path} is missing or corrupt: export the model again"
                ) from error
        return cls(**values)


def get_installed_version() -> str:
    from importlib.metadata import version  # slow to import, and rarely needed for prediction

    return version("fedbn-edge")


def format_upgrade_remedy(properties: Mapping[str, str]) -> str:
    """Return the remedy for a file with metadata `properties` that needs a newer release."""
    installed_version, exporter_version = get_installed_version(), properties.get("fedbn_version")
    if exporter_version in (None, installed_version):
        return f"upgrade fedbn-edge to a release newer than {installed_version}"
    return f"upgrade fedbn-edge from {installed_version} to {exporter_version:.40}, which exported the file"
