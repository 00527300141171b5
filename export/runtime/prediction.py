"""The prediction for one sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from export.runtime.detections import Detection, DetectorOutput
from fedbn.errors import FedbnError
from fedbn.task_types.anomaly_detection import ALARM_THRESHOLD
from fedbn.task_types.object_detection.boxes import DEFAULT_MIN_SCORE


@dataclass(frozen=True, eq=False)
class Prediction:
    name: str
    """The location of the sample: a file, or a line or row in a file."""
    label: str | float
    """The most probable class or next word. For regression, the value of the first target."""
    score: float | None
    """The probability of `label`. None for regression and anomaly detection."""
    outputs: np.ndarray = field(repr=False)
    """The probabilities or the target values, in the order of `output_names`."""
    output_names: Sequence[str] = field(repr=False)
    drift: float | None = None
    anomaly_score: float | None = None
    """Higher for an input that is less like the client's training data. None if the model computes no such score."""
    detector_output: DetectorOutput | None = field(default=None, repr=False)

    @property
    def is_anomaly(self) -> bool | None:
        """Whether `anomaly_score` exceeds the client's threshold, which is scaled to 1."""
        return None if self.anomaly_score is None else self.anomaly_score > ALARM_THRESHOLD

    @property
    def detections(self) -> list[Detection] | None:
        """The result of `get_detections` with its default. None unless the model is a detector."""
        return self.get_detections() if self.detector_output else None

    @property
    def values(self) -> dict[str, float]:
        return dict(zip(self.output_names, self.outputs.tolist(), strict=True))

    def top(self, count: int) -> dict[str, float]:
        """Return the `count` most probable labels and their probabilities, in descending order."""
        indices = np.argsort(-self.outputs, kind="stable")[:count]
        return {self.output_names[index]: float(self.outputs[index]) for index in indices}

    def get_detections(self, min_score: float = DEFAULT_MIN_SCORE) -> list[Detection]:
        """Return the objects that score at least `min_score`, best first, in the pixels of the original image."""
        return self._require_detector_output().get_detections(min_score)

    def draw_detections(self, min_score: float = DEFAULT_MIN_SCORE) -> Image.Image:
        """Return the original image with the result of `get_detections` drawn on it."""
        return self._require_detector_output().draw_detections(min_score)

    def _require_detector_output(self) -> DetectorOutput:
        if self.detector_output is None:
            raise FedbnError("this model does not detect objects: use label and score")
        return self.detector_output

    def to_json(self, top_count: int = 1, min_score: float | None = None) -> dict[str, Any]:
        """Return the object that `fedbn-predict --json` prints, without the labels that score below `min_score`."""
        fields: dict[str, Any] = {"input": self.name, "label": self.label, "score": self.score}
        if min_score is None:
            min_score = DEFAULT_MIN_SCORE if self.detector_output else 0
        if self.detector_output:
            fields["detections"] = self.get_detections(min_score)
        if not isinstance(self.label, str):
            fields["values"] = self.values
        elif self.score is not None:
            if self.score < min_score:
                fields["label"] = None
            if top_count > 1:
                fields["top"] = {label: score for label, score in self.top(top_count).items() if score >= min_score}
        if self.anomaly_score is not None:
            fields |= {"anomaly_score": self.anomaly_score, "is_anomaly": self.is_anomaly}
        if self.drift is not None:
            fields["drift"] = round(self.drift, 3)
        return fields
