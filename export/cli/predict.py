"""The `fedbn-predict` command."""

import io
import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click
from click.core import ParameterSource

from export.streaming.source import VideoSource, parse_source
from fedbn.broker.options import add_connection_options, pop_broker_settings
from fedbn.broker.settings import BrokerSettings
from fedbn.broker.topics import get_prediction_topic, is_prediction_topic
from fedbn.cli import Command, json_option, option, state_dir_option
from fedbn.errors import FedbnError, require_modules
from fedbn.formatting import escape_control_characters
from fedbn.readers.raw_audio import SAMPLE_FORMATS, RawFormat

if TYPE_CHECKING:
    from export.runtime.prediction import Prediction
    from export.runtime.predictor import Predictor
    from export.streaming.publisher import Publisher

logger = logging.getLogger(__name__)

STANDARD_INPUT = "-"
CAMERA_SENSOR_EXPIRY_S = 60
_NO_LABEL = "-"


@click.command("fedbn-predict", cls=Command)
@click.version_option(package_name="fedbn-edge")
@click.argument("model", metavar="MODEL.onnx", type=click.Path(path_type=Path))
@click.argument("inputs", metavar="[INPUT]...", nargs=-1)
@option(
    "--camera",
    metavar="SOURCE",
    help="Instead of INPUT: a camera's index or device, an RTSP or HTTP URL, a video file, or - for piped video.",
)
@option("--sample-rate", type=int, metavar="HZ", help="Standard input has raw audio samples at this rate.")
@option("--channels", type=click.IntRange(1, 1024), default=1, metavar="N", help="For --sample-rate.  [default: 1]")
@option("--sample-format", type=click.Choice(list(SAMPLE_FORMATS)), default="s16le", help="[default: s16le]")
@json_option
@option("--top", type=click.IntRange(1), default=1, metavar="N", help="Show the N most probable labels.")
@option("--min-score", type=float, metavar="X", help="Omit labels that score below X.  [default: 0, or 0.3 for boxes]")
@option(
    "--annotate",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIRECTORY",
    help="Also save each image with its detected boxes, as a JPEG file.",
)
@option("--reset", is_flag=True, help="Delete the adapted statistics of an online file. INPUT is then optional.")
@option("--threads", type=click.IntRange(1, 1024), metavar="N", help="[default: from the file's profile]")
@state_dir_option
@option(
    "--publish",
    "urls",
    multiple=True,
    metavar="BROKER_URL",
    help="Also send each prediction to this MQTT broker, and announce it to Home Assistant. Repeat for failover.",
)
@option("--topic", metavar="TOPIC", help="The topic for --publish.  [default: fedbn/RUN/predictions/ID]")
@add_connection_options
def main(
    model: Path,
    inputs: tuple[str, ...],
    camera: str | None,
    sample_rate: int | None,
    channels: int,
    sample_format: str,
    as_json: bool,
    top: int,
    min_score: float | None,
    annotate: Path | None,
    reset: bool,
    threads: int | None,
    state_dir: Path,
    topic: str | None,
    **broker_parameters: Any,
) -> None:
    """Print a prediction for each sample of each INPUT, or for the frames of --camera, using a file from fedbn-export.

    An INPUT is a file, a directory (read in file name order), or - for standard input, which takes one image path, CSV
    row or text per line, or WAV or raw audio samples, and is not buffered. A bad sample is reported at once and
    skipped, and the exit status is then 1. MODEL.onnx is reloaded when a new export replaces it. An online file adapts
    its statistics to the inputs, and resumes from them on the next invocation.
    """
    context = click.get_current_context()
    _validate_usage(context, ["topic", *broker_parameters])
    # The FEDBN_* variables that configure the other commands' connection must not start publishing.
    broker = pop_broker_settings(broker_parameters) if broker_parameters["urls"] else None
    video_source = None if camera is None else parse_source(camera)
    from export import Predictor
    from export.cli.annotated_images import AnnotatedImageWriter

    error_count = 0

    def report_error(error: FedbnError) -> None:
        nonlocal error_count
        error_count += 1
        click.echo(f"Error: {escape_control_characters(str(error))}", err=True)

    with ExitStack() as stack:
        predictor = stack.enter_context(Predictor(model, state_dir=state_dir, threads=threads))
        if min_score and predictor.target_names:
            raise FedbnError(f"{model} predicts values, which have no score: remove --min-score")
        if min_score and predictor.detects_anomalies:
            raise FedbnError(f"{model} has its own threshold, from data.false_alarm_rate: remove --min-score")
        if annotate and not predictor.detects_objects:
            raise FedbnError(f"{model} does not detect objects: remove --annotate")
        image_writer = annotate and AnnotatedImageWriter(annotate, min_score)
        if reset:
            predictor.reset()
        if video_source:
            require_modules("camera", "av")
            from export.streaming.camera import read_frames

            frames = stack.enter_context(closing(read_frames(video_source, report_error, predictor.frame_size)))
            predictions = predictor.predict_frames(frames, report_error)
        else:
            raw_format = None if sample_rate is None else RawFormat(sample_rate, channels, sample_format)
            predictions = _predict_inputs(predictor, inputs, raw_format, report_error)
        publisher = stack.enter_context(_create_publisher(predictor, broker, topic, video_source)) if broker else None
        for prediction in predictions:
            result = prediction.to_json(top, min_score)
            json_text = json.dumps(result)
            if publisher:
                publisher.publish(json_text.encode())
            # Control characters are already escaped, so `color` only skips the search for them.
            click.echo(json_text if as_json else _format_result(result), color=True)
            if image_writer:
                image_writer.write_image(prediction)
    if error_count:
        context.exit(1)


def _validate_usage(context: click.Context, publish_parameter_names: list[str]) -> None:
    parameters = context.params
    if any("://" in source for source in parameters["inputs"]):  # not echoed, because it may contain a password
        raise click.UsageError("an INPUT cannot be a URL: pass it as --camera")
    if parameters["inputs"] and parameters["camera"] is not None:
        raise click.UsageError("pass either INPUT or --camera (FEDBN_CAMERA), not both")
    if not parameters["inputs"] and parameters["camera"] is None and not parameters["reset"]:
        raise click.UsageError("INPUT is missing: pass a file, a directory, - for standard input, or --camera")
    if not 0 <= (parameters["min_score"] or 0) <= 1:
        raise click.UsageError(f"--min-score is {parameters['min_score']:g}: expected 0 to 1")
    if parameters["sample_rate"] is not None and STANDARD_INPUT not in parameters["inputs"]:
        raise click.UsageError("--sample-rate describes raw samples on standard input: pass - as INPUT, or remove it")
    for parameter in context.command.params:
        is_provided = context.get_parameter_source(parameter.name or "") is ParameterSource.COMMANDLINE
        if is_provided and parameter.name in publish_parameter_names and not parameters["urls"]:
            raise click.UsageError(f"{parameter.opts[0]} has no effect without --publish BROKER_URL")
        if is_provided and parameter.name in ("channels", "sample_format") and parameters["sample_rate"] is None:
            raise click.UsageError(f"{parameter.opts[0]} has no effect without --sample-rate HZ")


def _predict_inputs(
    predictor: "Predictor",
    inputs: tuple[str, ...],
    raw_format: RawFormat | None,
    on_error: Callable[[FedbnError], None],
) -> Iterator["Prediction"]:
    for source in inputs:
        try:
            if source == STANDARD_INPUT and (raw_format or predictor.accepts_audio):
                yield from predictor.predict_audio(cast(io.BufferedIOBase, sys.stdin.buffer), raw_format, on_error)
            elif source == STANDARD_INPUT:
                if isinstance(sys.stdin, io.TextIOWrapper):  # the decoder rejects each undecodable line separately
                    sys.stdin.reconfigure(errors="surrogateescape")
                yield from predictor.predict_lines(sys.stdin, on_error)
            else:
                yield from predictor.predict_path(source, on_error)
        except FedbnError as error:
            on_error(error)


def _create_publisher(
    predictor: "Predictor", broker: BrokerSettings, topic: str | None, video_source: VideoSource | None
) -> "Publisher":
    from export.streaming.discovery import build_discovery_messages
    from export.streaming.publisher import Publisher

    # The broker's ACL uses the certificate's name, and the model may have been exported by another client.
    client_id, run_name = broker.read_client_id() or predictor.metadata.client_id, predictor.metadata.run
    topic = get_prediction_topic(run_name, client_id) if topic is None else topic
    if broker.credentials and not is_prediction_topic(topic, client_id):
        logger.warning(
            "a provisioned broker discards predictions on --topic %r without an error, unless its ACL was edited: "
            "use %s, or omit --topic",
            topic,
            get_prediction_topic("NAME", client_id),
        )
    expiry_s = CAMERA_SENSOR_EXPIRY_S if video_source else None
    discovery_messages = build_discovery_messages(
        client_id,
        run_name,
        topic,
        predictor.target_names,
        expiry_s,
        counts_objects=predictor.detects_objects,
        flags_anomalies=predictor.detects_anomalies or bool(predictor.metadata.input_monitor),
        has_score=not predictor.detects_anomalies,
    )
    return Publisher(broker, client_id, topic, discovery_messages)


def _format_result(result: dict[str, Any]) -> str:
    """Return the `result` of `Prediction.to_json` as one tab-separated line."""
    if "values" in result:
        columns = [f"{target}={value:.6g}" for target, value in result["values"].items()]
    elif "detections" in result:
        columns = [
            column
            for found in result["detections"]
            for column in (found["label"], f"{found['score']:.3f}", ",".join(f"{value:.0f}" for value in found["box"]))
        ] or [_NO_LABEL]
    elif result["score"] is None:
        columns = [result["label"], f"{result['anomaly_score']:.3f}"]
    else:
        scores = result.get("top") or {_NO_LABEL if result["label"] is None else result["label"]: result["score"]}
        columns = [column for label, score in scores.items() for column in (label, f"{score:.3f}")]
    if result["score"] is not None and result.get("is_anomaly"):
        columns.append(f"anomaly={result['anomaly_score']:.2f}")
    if "drift" in result:
        columns.append(f"drift={result['drift']:.2f}")
    return "\t".join(map(escape_control_characters, [result["input"], *columns]))
