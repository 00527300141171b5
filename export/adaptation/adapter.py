"""The policy that decides when to adapt the BatchNorm statistics, and in how many layers.

Inference uses a frozen state. Periodically, a window of frames is replayed to fit candidate states. A candidate is
adopted only on evidence of covariate shift, as opposed to label shift:

- The drift of the probe layers exceeds the source domain's maximum for a single class or for the window's class
  distribution, or fitting those layers lowers the outlier score substantially.
- Early layers depend mostly on brightness and gain, and late layers mostly on the class. All layers are therefore
  fitted only to a window that matches the class prior, and only the early layers to any other window. This recovers a
  stream whose predictions have collapsed to one class, without normalizing away a real single-class sequence.
- The outlier score with the candidate state is acceptable.
"""

import logging
import math
import random
from collections import deque
from dataclasses import dataclass

import msgspec
import numpy as np

from export.adaptation.bn_state import MAX_WEIGHT
from export.adaptation.online_graph import WINDOW_SIZE, OnlineGraph
from export.adaptation.source_profile import SourceProfile, WindowScore

logger = logging.getLogger(__name__)

WARMUP_FRAME_COUNT = 128
# The replay budget is a token bucket: it gains `REPLAY_FRACTION` frames per input frame, up to `MAX_REPLAY_BUDGET`.
REPLAY_FRACTION = 0.04
MAX_REPLAY_BUDGET = 240
_REPLAY_RESERVE = 64  # periodic evaluations stop at this budget, which leaves the rest for a sudden shift
_MAX_STRIDE = 16


@dataclass(frozen=True)
class AdaptationThresholds:
    # Multiples of the maximum drift in the source domain.
    mixed_drift_factor: float = 2.0
    single_group_drift_factor: float = 1.5
    # Ratios of two outlier scores.
    recovery_ratio: float = 0.5
    strong_improvement_ratio: float = 0.7
    improvement_ratio: float = 0.87
    revert_ratio: float = 1.1
    degradation_ratio: float = 1.35
    # Absolute outlier scores.
    inlier_score: float = 2.0
    outlier_score: float = 3.0


_THRESHOLDS = AdaptationThresholds()


class AdaptationState(msgspec.Struct, frozen=True, eq=False):
    """The adapter's persistent state. The encoded field names are keys of the state file."""

    bn_state: np.ndarray = msgspec.field(name="state")
    depth: int = 0
    """The number of leading layers whose statistics come from the stream instead of from training."""
    frame_count: int = msgspec.field(default=0, name="weight")
    """The number of frames over which those statistics were averaged."""

    @property
    def is_warming_up(self) -> bool:
        return 0 < self.frame_count < WARMUP_FRAME_COUNT


@dataclass(frozen=True, eq=False)
class _Candidate:
    bn_state: np.ndarray
    depth: int
    score: WindowScore


class BatchNormAdapter:
    """Runs `graph` on one stream and adapts its statistics, starting from `initial_state` or the trained ones."""

    def __init__(
        self, graph: OnlineGraph, source_profile: SourceProfile, initial_state: AdaptationState | None = None
    ) -> None:
        self._graph, self._source_profile = graph, source_profile
        # Inference uses `state`. It lags behind `_averaged_state`, which changes with every refinement.
        self.state = self._averaged_state = initial_state or AdaptationState(graph.trained_state)
        self.drift = float(graph.measure_drift(self.state.bn_state, graph.trained_state).max())
        self._rng = random.Random(0)
        self._window_batches: list[tuple[np.ndarray, np.ndarray]] = []
        self._skip_window = False
        self._frames_left_in_window = WINDOW_SIZE
        self._subsample: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=WINDOW_SIZE)
        self._stride = 1
        self._reference_score = WindowScore(outlier_score=1.0, matches_class_prior=False)
        self._shift_detected = False
        self._replay_budget = float(MAX_REPLAY_BUDGET)

    def run_inference(self, frames: np.ndarray) -> np.ndarray:
        """Return the logits of the stream's next `frames`. The result does not depend on how the stream is batched."""
        if len(frames) > self._frames_left_in_window:
            batches = np.split(frames, range(self._frames_left_in_window, len(frames), WINDOW_SIZE))
            return np.concatenate([self.run_inference(batch) for batch in batches])
        logits = self._graph.run_inference(frames, self.state.bn_state)
        if not self._skip_window:
            self._window_batches.append((frames.copy(), logits.copy()))  # the caller may reuse its buffer
        self._frames_left_in_window -= len(frames)
        if not self._frames_left_in_window:
            self._finish_window()
        return logits

    def _finish_window(self) -> None:
        batches, self._window_batches, self._frames_left_in_window = self._window_batches, [], WINDOW_SIZE
        self._replay_budget = min(self._replay_budget + REPLAY_FRACTION * WINDOW_SIZE, MAX_REPLAY_BUDGET)
        if batches:
            self._monitor_window(*(np.concatenate(column) for column in zip(*batches, strict=True)))
        # On a stationary stream, skip every second window: monitoring is a large part of a small model's latency.
        monitor_every_window = self._shift_detected or (self._stride == 1 and self._replay_budget > _REPLAY_RESERVE)
        self._skip_window = bool(batches) and not monitor_every_window

    def _monitor_window(self, frames: np.ndarray, logits: np.ndarray) -> None:
        """Evaluate candidates immediately if `logits` indicate a shift. Otherwise, subsample `frames` for later."""
        score = self._source_profile.score_window(logits)
        if not math.isfinite(score.outlier_score):
            return
        reference = self._reference_score
        has_degraded = score.outlier_score > _THRESHOLDS.degradation_ratio * max(1, reference.outlier_score)
        # A state in warm-up whose predictions match the class prior needs more frames, not a replacement.
        has_degraded &= not (self._averaged_state.is_warming_up and score.matches_class_prior)
        has_collapsed = reference.matches_class_prior and not score.matches_class_prior
        # Require two consecutive detections, because the first window probably includes frames from before the shift.
        previously_detected, self._shift_detected = self._shift_detected, has_degraded or has_collapsed
        is_shift_confirmed = previously_detected and self._shift_detected
        if is_shift_confirmed and self._replay_budget > 0 and self._try_replace_state(frames, score):
            return
        # The random offset prevents aliasing with a stream whose classes are periodic.
        for index in range(self._rng.randrange(self._stride), WINDOW_SIZE, self._stride):
            self._subsample.append((frames[index].copy(), logits[index].copy()))
        if len(self._subsample) == WINDOW_SIZE and self._replay_budget > _REPLAY_RESERVE:
            frames, logits = (np.array(column) for column in zip(*self._subsample, strict=True))
            self._subsample.clear()
            self._process_subsample(frames, self._source_profile.score_window(logits))

    def _process_subsample(self, frames: np.ndarray, score: WindowScore) -> None:
        is_warming_up = self._averaged_state.is_warming_up
        if (is_warming_up and self._try_refine_state(frames, score)) or self._try_replace_state(frames, score):
            return
        # A high outlier score without an acceptable candidate means that `frames` was too imbalanced to fit, so retry
        # with the next window. Otherwise, back off exponentially.
        self._stride = 1 if score.outlier_score > _THRESHOLDS.outlier_score else min(2 * self._stride, _MAX_STRIDE)
        if not is_warming_up:
            self._try_refine_state(frames, score)

    def _try_replace_state(self, frames: np.ndarray, score: WindowScore) -> bool:
        """Return whether a candidate was adopted. `score` is the score of `frames` with the current state."""
        self._reference_score = score
        candidate = self._select_candidate(frames, score)
        if candidate:
            self._adopt_candidate(candidate)
        return candidate is not None

    def _select_candidate(self, frames: np.ndarray, score: WindowScore) -> _Candidate | None:
        """Return the candidate that should replace the current state, or None to keep that state."""
        graph = self._graph
        probe = self._fit_candidate(frames, graph.probe_layer_count)
        trained_drift = graph.measure_drift(probe.bn_state, graph.trained_state)
        current_drift = graph.measure_drift(probe.bn_state, self.state.bn_state)
        self.drift = float(trained_drift.max())
        mixed_bound = _THRESHOLDS.mixed_drift_factor * self._source_profile.max_mixed_drift
        single_group_bound = _THRESHOLDS.single_group_drift_factor * self._source_profile.max_single_group_drift
        overall_bound = np.maximum(mixed_bound, single_group_bound)
        max_outlier_score = _get_max_outlier_score(score)
        if self.state.depth and (trained_drift / overall_bound).max() < min(1, (current_drift / overall_bound).max()):
            trained = self._fit_candidate(frames, 0)
            revert_threshold = _THRESHOLDS.revert_ratio * min(max_outlier_score, probe.score.outlier_score)
            if trained.score.outlier_score < revert_threshold:
                return trained
        is_within_bounds = (current_drift < (mixed_bound if score.matches_class_prior else overall_bound)).all()
        # `probe.score.outlier_score` is biased low because it is measured on the window that `probe` was fitted to.
        # Keep an adapted state whose predictions match the class prior, whatever that score is.
        is_adapted = self.state.depth > 0 and score.matches_class_prior
        improvement_threshold = _THRESHOLDS.strong_improvement_ratio * score.outlier_score
        if is_within_bounds and (is_adapted or probe.score.outlier_score > improvement_threshold):
            return None
        candidates = (self._select_depth(frames, probe), probe)
        return next((candidate for candidate in candidates if candidate.score.outlier_score < max_outlier_score), None)

    def _select_depth(self, frames: np.ndarray, probe: _Candidate) -> _Candidate:
        """Return the full-depth candidate for `frames` if evidence supports it, or else the best shallow one."""
        layer_count = self._graph.layer_count
        full = probe if probe.depth == layer_count else self._fit_candidate(frames, layer_count)
        # The predictions of a full-depth fit always match the class prior, so only a shallower fit is evidence.
        if probe is not full and _supports_full_depth(probe.score, full):
            return full
        depths = sorted({1, probe.depth, (layer_count + 1) // 2} - {layer_count})
        shallow_candidates = [probe if depth == probe.depth else self._fit_candidate(frames, depth) for depth in depths]
        best = min(shallow_candidates, key=lambda candidate: candidate.score.outlier_score, default=full)
        # A real single-class sequence is an inlier once the early layers are fitted. If `best` is not an inlier, the
        # early layers may be insufficient, so `full` needs a smaller improvement.
        is_inlier = best.score.outlier_score < _THRESHOLDS.inlier_score
        required_ratio = _THRESHOLDS.strong_improvement_ratio if is_inlier else _THRESHOLDS.improvement_ratio
        is_full_better = full.score.outlier_score < required_ratio * best.score.outlier_score
        return full if is_full_better or _supports_full_depth(best.score, full) else best

    def _try_refine_state(self, frames: np.ndarray, score: WindowScore) -> bool:
        """Average `frames` into the state, or extend a shallow state to all layers. Return whether either was done."""
        averaged, layer_count = self._averaged_state, self._graph.layer_count
        is_full_depth = averaged.depth == layer_count
        if not 0 < averaged.frame_count < MAX_WEIGHT or (is_full_depth and not score.matches_class_prior):
            return False
        if not is_full_depth and score.matches_class_prior:
            full = self._fit_candidate(frames, layer_count)
            if _supports_full_depth(score, full):
                self._adopt_candidate(full)
                return True
        # Average independent fits, as training does. The graph's running mean would measure each layer with the stale
        # statistics of the preceding layers, and retain their error.
        frame_count = averaged.frame_count + WINDOW_SIZE
        fitted_state = self._fit_candidate(frames, averaged.depth).bn_state
        bn_state = averaged.bn_state + (fitted_state - averaged.bn_state) * (WINDOW_SIZE / frame_count)
        self._averaged_state = AdaptationState(bn_state, averaged.depth, frame_count)
        # After warm-up, update `state` only when `frame_count` doubles: each update may trigger folding and a save.
        if self._averaged_state.is_warming_up or frame_count.bit_count() == 1:
            self.state = self._averaged_state
        return True

    def _adopt_candidate(self, candidate: _Candidate) -> None:
        depth = candidate.depth
        self.state = self._averaged_state = AdaptationState(candidate.bn_state, depth, WINDOW_SIZE if depth else 0)
        self._reference_score, self._shift_detected = candidate.score, False
        self._subsample.clear()
        self._stride = 1
        if depth:
            logger.info("drift %.2f: adapting %d of %d BatchNorm layers", self.drift, depth, self._graph.layer_count)
        else:
            logger.info("drift %.2f: reverting to the trained statistics", self.drift)

    def _fit_candidate(self, frames: np.ndarray, depth: int) -> _Candidate:
        self._replay_budget -= WINDOW_SIZE
        bn_state, logits = self._graph.fit_state(frames, depth)
        return _Candidate(bn_state, depth, self._source_profile.score_window(logits))


def _supports_full_depth(shallow_score: WindowScore, full: _Candidate) -> bool:
    """Return whether `shallow_score` matches the class prior and `full` does not degrade its outlier score."""
    return (
        shallow_score.matches_class_prior
        and full.score.outlier_score < _THRESHOLDS.degradation_ratio * shallow_score.outlier_score
    )


def _get_max_outlier_score(current: WindowScore) -> float:
    """Return the outlier score below which a candidate may replace a state whose score is `current`.

    The limit is at least `inlier_score`, because a shift can collapse all outputs onto one centroid, which makes
    `current` misleadingly low. If `current` is very high, any candidate that reaches `recovery_ratio` is accepted.
    """
    limit = max(_THRESHOLDS.degradation_ratio * current.outlier_score, _THRESHOLDS.inlier_score)
    return max(min(limit, _THRESHOLDS.outlier_score), _THRESHOLDS.recovery_ratio * current.outlier_score)
