"""Fault classification from vibration: CSV recordings from two sensors with different gains, split by window."""

from pathlib import Path

import numpy as np
from commands import enter_work_directory, train_export_predict

WINDOW_SIZE = 128
CYCLES_PER_STEP = {"healthy": 0.0, "imbalance": 0.03, "bearing": 0.31}
GAINS = {"pump": 0.002, "fan": 40.0}


def write_recording(path: Path, label: str, gain: float, window_count: int, rng: np.random.Generator) -> None:
    steps = np.arange(window_count * WINDOW_SIZE)
    signal = gain * (np.sin(2 * np.pi * CYCLES_PER_STEP[label] * steps) + rng.normal(0, 0.5, len(steps)))
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, np.c_[steps / 1000, signal], "%.6g", ",", header="time,acceleration", comments="")


def make_data(directory: Path) -> tuple[list[str], str]:
    rng = np.random.default_rng(0)
    for label in CYCLES_PER_STEP:
        write_recording(directory / "new" / f"{label}.csv", label, GAINS["pump"], 1, rng)
        for machine, gain in GAINS.items():
            write_recording(directory / machine / label / "monday.csv", label, gain, 30, rng)
    return list(GAINS), "new"


if __name__ == "__main__":
    train_export_predict(*make_data(enter_work_directory()), "--window", str(WINDOW_SIZE))
