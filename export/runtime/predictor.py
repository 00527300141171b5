"""The public inference API for exported files."""

import io
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from export.files import get_file_fingerprint
from export.metadata import ModelMetadata
from export.runtime.detections import DetectorOutput
from export.runtime.model_file import ModelFile
from export.runtime.prediction import Prediction
from export.runtime.session import MAX_BATCH_SIZE, summarize_error
from fedbn.errors import FedbnError
from fedbn.modalities.audio.decoder import AudioDecoder
from fedbn.modalities.decoder import ChannelOrder
from fedbn.modalities.image.decoder import ImageDecoder
from fedbn.modalities.image.letterbox import LetterboxedImage
from fedbn.readers.raw_audio import RawFormat

logger = logging.getLogger(__name__)

_TARGET_VALUES_PER_BATCH = 1 << 13
_NamedSample = tuple[str, np.ndarray]
ErrorHandler = Callable[[FedbnError], None]


class Predictor:
    """Runs the exported file at `path`, and reloads it when a new export replaces it.

    An online file adapts to the samples in input order, so use one predictor for each stream and thread. The adapted
    statistics and TensorRT's engines persist under `state_dir`, if it is set. `threads` and `providers` override the
    profile that the file was exported for.

    A bad sample never stops a method that yields predictions. Its `FedbnError` is passed to `on_error` at once.
    Without `on_error`, one error is raised after the last prediction.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        state_dir: str | Path | None = None,
        threads: int | None = None,
        providers: Sequence[str] | None = None,
    ) -> None:
        self.path = Path(path).absolute()
        self._state_dir = None if state_dir is None else Path(state_dir)
        self._thread_count, self._providers = threads, providers
        self._model_file = self._load_model_file()
        self._model_file.start_adaptation()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.save()

    @property
    def metadata(self) -> ModelMetadata:
        return self._model_file.metadata

    @property
    def classes(self) -> list[str]:
        """The name of each output: a class, a word or a regression target."""
        return self._model_file.decoder.output_names

    @property
    def target_names(self) -> list[str]:
        """The names of the predicted values. Empty if the model predicts labels."""
        return self.classes if self._model_file.decoder.task_type.has_continuous_targets else []

    @property
    def detects_anomalies(self) -> bool:
        """Whether the model predicts only an anomaly score."""
        return self._model_file.decoder.task_type.detects_anomalies

    @property
    def detects_objects(self) -> bool:
        return self._model_file.decoder.task_type.has_box_targets

    @property
    def frame_size(self) -> tuple[int, int] | None:
        """The width and height to which images are resized. None for other inputs, and for a detector's letterbox."""
        decoder = self._model_file.decoder
        is_resized = isinstance(decoder, ImageDecoder) and not self.detects_objects
        return (decoder.input_shape[2], decoder.input_shape[1]) if is_resized else None

    @property
    def accepts_audio(self) -> bool:
        """Whether a stream is passed to `predict_audio` rather than to `predict_lines`."""
        return isinstance(self._model_file.decoder, AudioDecoder)

    @property
    def drift(self) -> float | None:
        """The last measured distance from the trained statistics, in standard deviations. None for a frozen file."""
        adapter = self._model_file.adapter
        return adapter.drift if adapter else None

    def predict(self, sample: Any, *, channel_order: ChannelOrder = "rgb") -> Prediction:
        """Predict one `sample`: a Pillow image, an array, a mapping of columns, a text, or a path to one sample.

        An image array is read as RGB. For a frame from OpenCV, pass `channel_order="bgr"`.
        """
        decoder, modality = self._model_file.decoder, self._model_file.modality
        if isinstance(sample, Path) or (isinstance(sample, str) and not modality.accepts_string_sample):
            samples = decoder.read_path(sample)
            named_sample = next(samples)
            if next(samples, None):
                raise FedbnError(f"{sample} contains more than one sample: use predict_path")
        else:
            named_sample = ("the sample", decoder.convert_sample(sample, channel_order=channel_order))
        (prediction,) = self._predict_samples(lambda _: [named_sample], None)
        return prediction

    def predict_path(self, path: str | Path, on_error: ErrorHandler | None = None) -> Iterator[Prediction]:
        """Yield a prediction for each sample in `path`: a file, or a directory that is read in file name order."""
        decoder = self._model_file.decoder
        batch_size = min(MAX_BATCH_SIZE, math.ceil(_TARGET_VALUES_PER_BATCH / math.prod(decoder.input_shape)))
        # Image decoding releases the GIL, so it can overlap with inference.
        is_pipelined = isinstance(decoder, ImageDecoder) and self._model_file.thread_count > 1 and Path(path).is_dir()
        return self._predict_samples(partial(decoder.read_path, path), on_error, batch_size, is_pipelined=is_pipelined)

    def predict_lines(self, lines: Iterable[str], on_error: ErrorHandler | None = None) -> Iterator[Prediction]:
        """Yield predictions for `lines` without buffering: image paths, CSV rows after a header, or texts."""
        return self._predict_samples(partial(self._model_file.decoder.read_lines, lines), on_error)

    def predict_audio(
        self, stream: io.BufferedIOBase, raw_format: RawFormat | None = None, on_error: ErrorHandler | None = None
    ) -> Iterator[Prediction]:
        """Yield a prediction as each window of `stream` arrives. It has a WAV header, or samples in `raw_format`."""
        decoder = self._model_file.decoder
        if not isinstance(decoder, AudioDecoder):
            raise FedbnError(f"{self.path} has kind {self.metadata.data['kind']!r}: samples require a model of audio")
        return self._predict_samples(partial(decoder.read_stream, stream, raw_format), on_error)

    def predict_frames(
        self, frames: Iterable[tuple[str, Any]], on_error: ErrorHandler | None = None
    ) -> Iterator[Prediction]:
        """Yield predictions for `frames` without buffering. Each is a name, and an RGB array or a Pillow image."""
        decoder = self._model_file.decoder
        if not isinstance(decoder, ImageDecoder):
            raise FedbnError(f"{self.path} has kind {self.metadata.data['kind']!r}: video requires a model of images")

        def convert_frames(handle_error: ErrorHandler) -> Iterator[_NamedSample]:
            for name, frame in frames:
                try:
                    yield name, decoder.convert_sample(frame)
                except FedbnError as error:
                    handle_error(FedbnError(f"{name}: {error}"))

        return self._predict_samples(convert_frames, on_error)

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        """Return the graph's output for a batch of raw `inputs`. Images are [N, channels, height, width], 0 to 255."""
        decoder = self._model_file.decoder
        if inputs.shape[1:] != decoder.input_shape or not len(inputs):
            raise FedbnError(
                f"inputs has shape {list(inputs.shape)}, but the model expects one or more samples of shape "
                f"{list(decoder.input_shape)}: reshape it, or use predict, which converts a sample"
            )
        self._reload_if_changed()
        try:
            return self._model_file.run_inference(np.asarray(inputs, decoder.input_dtype))
        except Exception as error:  # onnxruntime's exceptions have no common base class
            raise FedbnError(f"{self.path} fails on this input ({summarize_error(error)}): check its values") from error

    def reset(self) -> None:
        """Revert to the trained statistics, and delete the saved ones."""
        self._model_file.start_adaptation(reset=True)

    def save(self) -> None:
        """Save the adapted statistics, if `state_dir` is set. This is also called on exit from a `with` block."""
        self._model_file.save_state()

    def _predict_samples(
        self,
        read_samples: Callable[[ErrorHandler], Iterable[_NamedSample]],
        on_error: ErrorHandler | None,
        batch_size: int = 1,
        *,
        is_pipelined: bool = False,
    ) -> Iterator[Prediction]:
        """Yield the predictions for `read_samples`, which takes the handler for the samples that it cannot decode."""
        first_error: FedbnError | None = None
        error_count = 0

        def defer_error(error: FedbnError) -> None:
            nonlocal first_error, error_count
            first_error, error_count = first_error or error, error_count + 1

        handle_error = on_error or defer_error
        batches = _iter_batches(read_samples(handle_error), batch_size)
        if is_pipelined:
            yield from self._predict_pipelined(batches, handle_error)
        else:
            for batch in batches:
                yield from self._predict_batch(batch, handle_error)
        if first_error:
            raise FedbnError(f"{error_count:,} samples failed, first {first_error}") if error_count > 1 else first_error

    def _predict_pipelined(self, batches: Iterator[list[_NamedSample]], on_error: ErrorHandler) -> Iterator[Prediction]:
        """Predict each batch in a worker thread while the next is decoded. The worker is idle during each `yield`."""
        with ThreadPoolExecutor(1, "inference") as executor:
            batch = next(batches, None)
            while batch:
                errors: list[FedbnError] = []
                future: Future[list[Prediction]] = executor.submit(list, self._predict_batch(batch, errors.append))
                batch = next(batches, None)
                yield from future.result()
                for error in errors:
                    on_error(error)

    def _predict_batch(self, batch: list[_NamedSample], on_error: ErrorHandler) -> Iterator[Prediction]:
        inputs = np.array([sample for _, sample in batch])
        try:
            batch_logits = self.logits(inputs)
        except FedbnError as error:
            if len(batch) == 1:
                on_error(FedbnError(f"{batch[0][0]}: {error}"))
            else:
                for named_sample in batch:
                    yield from self._predict_batch([named_sample], on_error)
            return
        decoder, drift = self._model_file.decoder, self.drift
        anomaly_scores = self._model_file.compute_anomaly_scores(inputs, batch_logits)
        for (name, sample), sample_logits, anomaly_score in zip(batch, batch_logits, anomaly_scores, strict=True):
            logits = decoder.task_type.select_output(sample, sample_logits)
            if np.isfinite(logits).all():
                label, score, outputs = decoder.task_type.decode_output(logits)
                detector_output = None
                if isinstance(sample, LetterboxedImage):
                    detector_output = DetectorOutput(logits, decoder.output_names, sample.source, sample.shape)
                yield Prediction(
                    name, label, score, outputs, decoder.output_names, drift, anomaly_score, detector_output
                )
            else:
                on_error(FedbnError(f"the model's output for {name} is not finite: check it for extreme values"))

    def _load_model_file(self) -> ModelFile:
        """Load `path`. Retry if it changed during loading, so that the session, checksum and fingerprint agree."""
        while True:
            self._fingerprint = get_file_fingerprint(self.path)
            model_file = ModelFile(self.path, self._state_dir, self._thread_count, self._providers)
            if get_file_fingerprint(self.path) == self._fingerprint:
                return model_file

    def _reload_if_changed(self) -> None:
        if get_file_fingerprint(self.path) == self._fingerprint:
            return
        try:
            new_model_file = self._load_model_file()
        except (FedbnError, OSError) as error:
            logger.warning("%s; continuing with round %d", error, self.metadata.round)
            return
        if new_model_file.metadata.data != self.metadata.data:
            logger.warning("the new %s has different inputs, decoding or classes: restart to use it", self.path)
            return
        self._model_file.save_state()  # the new file resumes from this state if its content is identical
        new_model_file.start_adaptation()
        self._model_file = new_model_file
        logger.info("reloaded %s: now using round %d of run %s", self.path, self.metadata.round, self.metadata.run)


def _iter_batches(samples: Iterable[_NamedSample], batch_size: int) -> Iterator[list[_NamedSample]]:
    """Group `samples` into batches. If `samples` raises `FedbnError`, yield the partial batch before re-raising."""
    batch: list[_NamedSample] = []
    try:
        for sample in samples:
            batch.append(sample)
            if len(batch) == batch_size:
                yield batch
                batch = []
    except FedbnError:
        if batch:
            yield batch
        raise
    if batch:
        yield batch
