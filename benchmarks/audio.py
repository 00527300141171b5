"""Spoken digits, with five training clips for each digit and speaker: python -m benchmarks.audio DATA

docs/audio.md describes the DATA directory. The task is the one that `fedbn-coordinator init` drafts.
"""

import shutil
from pathlib import Path

import click
import numpy as np
import soundfile
from scipy.signal import resample_poly

from benchmarks.directories import create_temporary_directory, data_argument
from benchmarks.uses import print_metrics
from coordinator.task_init.infer import draft_task
from coordinator.task_init.options import InitOptions
from edge_client.data.load import load_data
from export import Predictor, export_model
from fedbn.task import parse_task
from fedbn_sim.simulator import run_simulation

TRAINING_TAKES, VALIDATION_TAKES, TEST_TAKES = range(5, 10), range(10, 25), range(5)
# The sample rate, the channel count, the container and the depth of each converted copy.
CONVERSIONS = ((16_000, 1, "wav", "PCM_16"), (44_100, 2, "flac", "PCM_24"), (48_000, 1, "wav", "FLOAT"))


def copy_clips(source: Path, output_directory: Path, split: str, takes: range) -> None:
    """Copy the clips of `takes` from `source` to `output_directory`/SPEAKER/`split`/DIGIT."""
    for clip in source.glob("*/*/*/*.wav"):
        if int(clip.stem.rpartition("_")[2]) in takes:
            (directory := output_directory / clip.parts[-4] / split / clip.parent.name).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copyfile(clip, directory / clip.name)


def convert_clips(clips: list[Path], output_directory: Path, conversion: tuple[int, int, str, str]) -> list[Path]:
    """Return copies of `clips` in another format. They are resampled by SciPy, which the product does not use."""
    sample_rate, channel_count, suffix, subtype = conversion
    copies = [output_directory / f"{clip.stem}.{suffix}" for clip in clips]
    for clip, copy in zip(clips, copies, strict=True):
        samples, original_rate = soundfile.read(clip)
        samples = resample_poly(samples, sample_rate, original_rate).clip(-1, 1)
        soundfile.write(copy, np.repeat(samples[:, None], channel_count, 1), sample_rate, subtype)
    return copies


def predict_clips(model_path: Path, clips: list[Path]) -> np.ndarray:
    """Return the label with the highest mean probability over the windows of each of `clips`."""
    predictor = Predictor(model_path)
    probabilities = [sum(prediction.outputs for prediction in predictor.predict_path(clip)) for clip in clips]
    return np.array(predictor.classes)[np.argmax(probabilities, axis=1)]


def score_exports(speaker: Path, state_dir: Path) -> dict[str, float]:
    """Return the accuracy of the speaker's ONNX files, and the percentage of labels that each conversion preserves."""
    clips = sorted(speaker.glob("test/*/*.wav"))
    expected = np.array([clip.parent.name for clip in clips])
    fp32_path = export_model(speaker.name, state_dir / f"{speaker.name}.onnx", state_dir=state_dir).path
    int8_path = export_model(
        speaker.name, state_dir / f"{speaker.name}-int8.onnx", state_dir=state_dir, precision="int8", data=speaker
    ).path
    labels = predict_clips(fp32_path, clips)
    matches = {"ONNX": labels == expected, "int8": predict_clips(int8_path, clips) == expected}
    for conversion in CONVERSIONS:
        copies = convert_clips(clips, state_dir, conversion)
        matches[f"same at {conversion[0]} Hz"] = predict_clips(fp32_path, copies) == labels
    return {name: 100 * float(is_match.mean()) for name, is_match in matches.items()}


@click.command(help=__doc__)
@data_argument
@click.option("--seeds", "seed_count", type=click.IntRange(1), default=3)
@click.option("--validation", "uses_validation", is_flag=True, help="Score takes 10 to 24, for tuning.")
def main(data_directory: Path, seed_count: int, uses_validation: bool) -> None:
    with create_temporary_directory() as directory:
        source, clip_directory = data_directory / "audio/fsdd", directory / "clips"
        copy_clips(source, clip_directory, "train", TRAINING_TAKES)
        draft = draft_task(clip_directory, InitOptions())
        copy_clips(source, clip_directory, "test", VALIDATION_TAKES if uses_validation else TEST_TAKES)
        task = parse_task({"data": draft.inferred.table, "model": {"name": draft.model_name}})
        speakers = sorted(clip_directory.iterdir())
        data = {speaker.name: load_data(task.data, speaker) for speaker in speakers}
        local_runs, federated_runs = [], []
        for seed in range(seed_count):
            local_runs.append(run_simulation(task.with_overrides(seed=seed, method={"name": "local"}), data).metrics)
            state_dir = directory / f"seed-{seed}"
            metrics = run_simulation(task.with_overrides(seed=seed), data, state_dir=state_dir).metrics
            federated_runs.append({path.name: metrics[path.name] | score_exports(path, state_dir) for path in speakers})
        print_metrics("fsdd, local", local_runs)
        print_metrics("fsdd, fedbn", federated_runs)


if __name__ == "__main__":
    main()
