"""Machine monitoring by sound: long recordings from two microphones with different rates, formats and gains."""

from pathlib import Path

import numpy as np
import soundfile
from commands import enter_work_directory, train_export_predict

CONDITIONS = ("healthy", "grinding", "knocking")
# The sample rate, the channel count, the gain and the file type of each site's recorder.
RECORDERS = {"boiler-room": (16_000, 1, 0.02, "wav"), "roof": (44_100, 2, 0.2, "flac")}


def write_recording(path: Path, condition: str, site: str, duration_s: int, rng: np.random.Generator) -> None:
    sample_rate, channel_count, gain, suffix = RECORDERS[site]
    times = np.arange(duration_s * sample_rate) / sample_rate
    signal = np.sin(2 * np.pi * rng.uniform(95, 105) * times) + rng.normal(0, 0.1, len(times))
    if condition == "grinding":
        signal += 0.3 * np.sin(2 * np.pi * rng.uniform(3000, 3100) * times + 20 * np.sin(2 * np.pi * 30 * times))
    if condition == "knocking":
        signal += 2 * np.exp(-60 * (times % rng.uniform(0.2, 0.3))) * np.sin(2 * np.pi * 700 * times)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(f"{path}.{suffix}", np.tile(gain * signal[:, None], channel_count), sample_rate)


def make_data(directory: Path) -> tuple[list[str], str]:
    rng = np.random.default_rng(0)
    for condition in CONDITIONS:
        write_recording(directory / "new" / condition, condition, "boiler-room", 2, rng)
        for site in RECORDERS:
            for day in range(5):
                write_recording(directory / site / condition / f"day-{day}", condition, site, 8, rng)
    return list(RECORDERS), "new"


if __name__ == "__main__":
    train_export_predict(*make_data(enter_work_directory()), rounds=3)
