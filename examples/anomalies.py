"""Anomaly detection without labels: two machines that have recorded only healthy vibration."""

from pathlib import Path

import numpy as np
from commands import enter_work_directory, train_export_predict

WINDOW_SIZE = 128
CYCLES_PER_STEP = {"pump": 0.05, "fan": 0.11}


def simulate_vibration(machine: str, window_count: int, rng: np.random.Generator) -> np.ndarray:
    steps = np.arange(window_count * WINDOW_SIZE)
    return np.sin(2 * np.pi * CYCLES_PER_STEP[machine] * steps) + rng.normal(0, 0.3, len(steps))


def write_recording(path: Path, signal: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, np.c_[np.arange(len(signal)) / 1000, signal], "%.6g", ",", header="time,acceleration", comments="")


def make_data(directory: Path) -> tuple[list[str], str]:
    rng = np.random.default_rng(0)
    for machine in CYCLES_PER_STEP:
        write_recording(directory / f"{machine}.csv", simulate_vibration(machine, 200, rng))
    healthy = simulate_vibration("pump", 1, rng)
    impacts = 4.0 * (np.arange(WINDOW_SIZE) % 24 == 12)
    for name, signal in {"cracked_bearing": healthy + impacts, "dead_sensor": 0 * healthy, "healthy": healthy}.items():
        write_recording(directory / "new" / f"{name}.csv", signal)
    return [f"{machine}.csv" for machine in CYCLES_PER_STEP], "new"


if __name__ == "__main__":
    options = ["--task-type", "anomaly_detection", "--window", str(WINDOW_SIZE)]
    train_export_predict(*make_data(enter_work_directory()), *options)
