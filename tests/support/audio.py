"""Synthetic sounds, and an exported model of audio."""

import numpy as np
import soundfile

from fedbn.model_factory import build_model
from fedbn.task import parse_task
from tests.support.exports import export_test_model, randomize_batch_norms

SAMPLE_RATE, WINDOW_LENGTH = 8000, 2000
AUDIO_TABLE = {"kind": "audio", "sample_rate": SAMPLE_RATE, "shape": [WINDOW_LENGTH], "classes": ["low", "high"]}
AUDIO_TASK = parse_task({"data": AUDIO_TABLE, "model": {"name": "audio-cnn"}})


def make_tone(frequency_hz, duration_s, sample_rate=SAMPLE_RATE):
    return 0.5 * np.sin(2 * np.pi * frequency_hz * np.arange(round(duration_s * sample_rate)) / sample_rate)


def make_noise(sample_count, seed=0):
    """Return noise that 16-bit samples represent exactly."""
    return np.random.default_rng(seed).integers(-8000, 8000, sample_count).astype(np.float32) / 2**15


def write_sound(path, samples, sample_rate=SAMPLE_RATE, subtype="PCM_16", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, sample_rate, subtype, **options)
    return path


def export_untrained_model(path, **options):
    return export_test_model(randomize_batch_norms(build_model(AUDIO_TASK)), AUDIO_TASK.data, path, **options).path
