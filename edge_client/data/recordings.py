"""Splits the windows of recordings so that no held-out window shares a sample with a training window."""

from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedbn.modalities.decoder import WindowOrigin

WINDOW_POSITION_DTYPE = np.dtype([("recording", np.uint64), ("start", np.int64)])
"""A hash of the content of a window's recording, and the index of the window's first sample in it."""

_MAX_FRACTION_FACTOR = 2.5  # whole recordings may exceed the requested fraction by this factor


class WindowPositionRecorder:
    """Collects the positions of decoded samples. The windows of one recording must be consecutive."""

    def __init__(self) -> None:
        self._starts, self._first_indices = array("q"), array("q")
        self._recording: Path | None = None

    def add_origin(self, origin: WindowOrigin | None) -> None:
        if origin is not None:
            if origin.recording != self._recording:
                self._first_indices.append(len(self._starts))
            self._starts.append(origin.start)
            self._recording = origin.recording

    def compute_positions(self, digests: Sequence[int]) -> np.ndarray | None:
        """Return the position of each window, given their hashes, or None if no recording has several windows."""
        if len(self._first_indices) == len(self._starts):
            return None
        recording_digests = np.add.reduceat(np.asarray(digests, np.uint64), self._first_indices)
        positions = np.empty(len(self._starts), WINDOW_POSITION_DTYPE)
        positions["recording"] = recording_digests.repeat(np.diff([*self._first_indices, len(self._starts)]))
        positions["start"] = self._starts
        return positions


def split_recordings(
    class_indices: np.ndarray, positions: np.ndarray, window_length: int, fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the training windows, and of about `fraction` of each class's windows to hold out.

    Whole recordings are held out, because windows of one recording share its background. A class whose recordings are
    too few for that gives the end of each instead, and the windows that overlap both parts are in neither.
    """
    is_train, is_held_out = np.ones(len(positions), bool), np.zeros(len(positions), bool)
    for class_index in np.unique(class_indices):
        indices = np.flatnonzero(class_indices == class_index)
        recordings, starts = positions["recording"][indices], positions["start"][indices]
        if selected_recordings := _select_recordings(recordings, fraction):
            is_held_out[indices] = np.isin(recordings, np.array(selected_recordings, np.uint64))
            continue
        for recording in np.unique(recordings) if round(fraction * len(indices)) else ():
            is_member = recordings == recording
            distinct_starts = np.unique(starts[is_member])
            held_out_starts = distinct_starts[len(distinct_starts) - round(fraction * len(distinct_starts)) :]
            if len(held_out_starts) and distinct_starts[0] + window_length <= held_out_starts[0]:
                is_held_out[indices[is_member]] = starts[is_member] >= held_out_starts[0]
                is_train[indices[is_member]] = starts[is_member] + window_length <= held_out_starts[0]
    return np.flatnonzero(is_train & ~is_held_out), np.flatnonzero(is_held_out)


def _select_recordings(recordings: np.ndarray, fraction: float) -> list[int]:
    """Return the lowest values in `recordings` that make up about `fraction` of it, and never all of it."""
    target_count = round(fraction * len(recordings))
    max_count = min(_MAX_FRACTION_FACTOR * fraction, (1 + fraction) / 2) * len(recordings)
    selected_recordings, selected_count = [], 0
    for recording, window_count in zip(*np.unique(recordings, return_counts=True), strict=True):
        if selected_count < target_count and selected_count + window_count <= max_count:
            selected_recordings.append(int(recording))
            selected_count += int(window_count)
    return selected_recordings if _MAX_FRACTION_FACTOR * selected_count >= target_count else []
