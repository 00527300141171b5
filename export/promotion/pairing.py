"""Runs two exported models on the same held-out samples, although their classes or their decoding can differ."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession

from edge_client.data.datasets import hash_sample
from edge_client.data.held_out import HeldOutData, LabeledSamples
from export.adaptation.online_graph import OnlineGraph
from export.metadata import INPUT_NAME, LOGITS_NAME, ModelMetadata
from export.promotion.policy import PairedPredictions
from fedbn.errors import FedbnError
from fedbn.modalities.registry import create_decoder
from fedbn.readers.load_report import LoadReport
from fedbn.readers.names import NameIndex

MIN_SAMPLE_COUNT = 10  # a smaller split is used only if there is no larger one
_BATCH_SIZE = 8
# The [data] keys that do not affect the input array of a sample.
_NON_INPUT_KEYS = (
    "task_type",
    "classes",
    "first_class_index",
    "ranges",
    "label",
    "split",
    "test_fraction",
    "stride",
    "normal_labels",
    "false_alarm_rate",
)


class IncomparableError(FedbnError):
    """The two models cannot be scored on the same samples."""


class ExportedModel:
    """An ONNX file, and the samples held out from its model. An online file runs with its trained statistics."""

    def __init__(self, session: InferenceSession, metadata: ModelMetadata, held_out_data: HeldOutData | None) -> None:
        self.metadata, self.held_out_data = metadata, held_out_data
        self.decoder = create_decoder(metadata.data)
        self.task_type = self.decoder.task_type
        self._run_batch: Callable[[np.ndarray], np.ndarray]
        if metadata.state_shape is None:
            self._run_batch = lambda inputs: session.run([LOGITS_NAME], {INPUT_NAME: inputs})[0]
        else:
            graph = OnlineGraph(session, metadata.state_shape)
            self._run_batch = partial(graph.run_inference, frozen_state=graph.trained_state)

    def predict_samples(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictions for `inputs`, and one raw output vector for each."""
        predictions, outputs = [], []
        for start in range(0, len(inputs), _BATCH_SIZE):
            batch = np.ascontiguousarray(inputs[start : start + _BATCH_SIZE], self.decoder.input_dtype)
            logits = np.nan_to_num(self._run_batch(batch))
            predictions.append(self.task_type.get_predictions(batch, logits))
            outputs.append(logits.reshape(len(batch), -1)[:, : logits.shape[-1]].copy())
        return np.concatenate(predictions), np.concatenate(outputs)

    def is_trained_on(self, input_hashes: np.ndarray) -> np.ndarray:
        return np.isin(input_hashes, self.held_out_data.training_hashes if self.held_out_data else [])


@dataclass(frozen=True)
class ModelPair:
    """Raises `IncomparableError` if the models predict different things. `data_path` is the client's data, if any."""

    candidate: ExportedModel
    deployed: ExportedModel
    data_path: Path | None

    def __post_init__(self) -> None:
        new_type, old_type = self.candidate.task_type, self.deployed.task_type
        new_task, old_task = (
            f"{model.metadata.data['kind']} {model.task_type.name}" for model in (self.candidate, self.deployed)
        )
        if new_task != old_task:
            raise IncomparableError(f"it is for {old_task}, and the new model is for {new_task}")
        if not new_type.has_class_labels and new_type.output_names != old_type.output_names:
            raise IncomparableError(f"the two models differ in data.{new_type.output_key}")
        new_shape, old_shape = self.candidate.decoder.input_shape, self.deployed.decoder.input_shape
        # Boxes are fractions of the padded input.
        if new_type.has_box_targets and new_shape[1] * old_shape[2] != new_shape[2] * old_shape[1]:
            raise IncomparableError("the two models differ in the aspect ratio of data.shape")
        if new_type.has_class_labels and (self._get_class_mapping() >= len(new_type.output_names)).all():
            raise IncomparableError("the two models have no class in common")

    def predict_held_out(self, owner: ExportedModel, *, skip_validation: bool = False) -> PairedPredictions | None:
        """Return both models' predictions on samples that were held out from `owner`, or None if there are none.

        Prefers validation to test samples, and samples that the other model was not trained on either.
        """
        other_model = self.deployed if owner is self.candidate else self.candidate
        fallbacks = []
        for split_name, samples in (owner.held_out_data.splits if owner.held_out_data else {}).items():
            own_samples, other_samples = self._convert_samples(samples, owner, other_model)
            is_unseen = ~other_model.is_trained_on(other_samples.input_hashes)
            if is_unseen.sum() >= MIN_SAMPLE_COUNT and not (skip_validation and split_name == "validation"):
                fallbacks = [(split_name, own_samples.select_rows(is_unseen), other_samples.select_rows(is_unseen))]
                break
            fallbacks.append((split_name, own_samples, other_samples))
        if not fallbacks:
            return None
        split_name, own_samples, other_samples = max(fallbacks, key=lambda fallback: len(fallback[1]))
        if owner is self.candidate:
            return self._predict_pair(split_name, own_samples.targets, own_samples, other_samples)
        targets = self._translate_classes(own_samples.targets)
        if owner.task_type.has_class_labels:  # a class that the new task has removed does not count against it
            is_known = targets < len(self.candidate.task_type.output_names)
            targets, own_samples, other_samples = (
                targets[is_known],
                own_samples.select_rows(is_known),
                other_samples.select_rows(is_known),
            )
        return self._predict_pair(split_name, targets, other_samples, own_samples)

    def _predict_pair(
        self, split_name: str, targets: np.ndarray, candidate_samples: LabeledSamples, deployed_samples: LabeledSamples
    ) -> PairedPredictions | None:
        if len(targets) == 0:
            return None
        deployed_predictions, deployed_outputs = self.deployed.predict_samples(deployed_samples.inputs)
        return PairedPredictions(
            split_name=split_name,
            input_hashes=candidate_samples.input_hashes,
            targets=targets,
            candidate=self.candidate.predict_samples(candidate_samples.inputs)[0],
            deployed=self._translate_classes(deployed_predictions),
            deployed_outputs=deployed_outputs,
        )

    def _get_class_mapping(self) -> np.ndarray:
        """Return the candidate's index of each deployed class, or an index past its classes if it lacks the class."""
        new_classes = NameIndex(self.candidate.task_type.output_names)
        indices = [new_classes.find_index(name) for name in self.deployed.task_type.output_names]
        return np.array([len(new_classes.names) if index is None else index for index in indices])

    def _translate_classes(self, values: np.ndarray) -> np.ndarray:
        """Return the deployed model's predictions or targets `values` with the candidate's class indices."""
        return self._get_class_mapping()[values] if self.deployed.task_type.has_class_labels else values

    def _convert_samples(
        self, samples: LabeledSamples, owner: ExportedModel, other_model: ExportedModel
    ) -> tuple[LabeledSamples, LabeledSamples]:
        """Return those of `samples` that `other_model` can take too, as `owner` and as `other_model` decode them."""
        own_table, other_table = (
            {key: value for key, value in model.metadata.data.items() if key not in _NON_INPUT_KEYS}
            for model in (owner, other_model)
        )
        if own_table == other_table:
            return samples, samples
        if self.data_path is None:
            if owner.decoder.input_shape != other_model.decoder.input_shape:
                raise IncomparableError("the two models differ in data.shape, and the data is not available as files")
            return samples, samples
        requested_hashes = set(samples.input_hashes.tolist())
        hashes_by_location = {
            location: input_hash
            for location, input_array in _iter_inputs(owner, self.data_path)
            if (input_hash := hash_sample(input_array, None)) in requested_hashes
        }
        inputs_by_hash = {
            hashes_by_location[location]: input_array
            for location, input_array in _iter_inputs(other_model, self.data_path)
            if location in hashes_by_location
        }
        samples = samples.select_rows(np.isin(samples.input_hashes, np.fromiter(inputs_by_hash, np.uint64)))
        inputs = [inputs_by_hash[input_hash] for input_hash in samples.input_hashes.tolist()]
        input_hashes = np.fromiter((hash_sample(input_array, None) for input_array in inputs), np.uint64)
        return samples, LabeledSamples(np.array(inputs), samples.targets, input_hashes)


def _iter_inputs(model: ExportedModel, data_path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the location and the input of each sample at `data_path`, decoded for `model`."""
    report = LoadReport()
    try:
        files = model.decoder.list_training_files(data_path, report)
        for sample in model.decoder.read_training_samples(data_path, files, report):
            yield sample.location, sample.input
    except FedbnError as error:
        raise IncomparableError(f"the data does not fit both models ({error})") from error
