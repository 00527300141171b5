import tracemalloc

import numpy as np
import pytest
import torch

from edge_client.data.load import load_data
from fedbn.errors import FedbnError
from fedbn.task import parse_task
from tests.support.audio import AUDIO_TABLE, AUDIO_TASK, WINDOW_LENGTH, make_noise, make_tone, write_sound
from tests.support.data_loading import load_training_arrays, make_decoder

DECODER = make_decoder(AUDIO_TABLE)
NOISE = make_noise(WINDOW_LENGTH)
PCM_16 = (NOISE * 2**15).astype(np.int16)


@pytest.mark.parametrize("sample_rate", [4000, 11_025, 44_100, 192_000])
def test_read_path_resamples_to_analytic_tone_without_aliasing(sample_rate, tmp_path):
    # 5 kHz is above the task's Nyquist frequency, and would alias to 3 kHz.
    samples = make_tone(440, 2.5, sample_rate) + (sample_rate > 10_000) * make_tone(5000, 2.5, sample_rate) / 2
    windows = [window for _, window in DECODER.read_path(write_sound(tmp_path / "a.flac", samples, sample_rate))]
    np.testing.assert_allclose(np.concatenate(windows)[200:-200], make_tone(440, 2.5)[200:-200], atol=1e-3)


def test_read_path_adds_time_range_to_location_only_for_several_windows(tmp_path):
    long_path, short_path = write_sound(tmp_path / "a.wav", make_noise(4800)), write_sound(tmp_path / "b.WAV", NOISE)
    expected = [f"{long_path}, {times} s" for times in ("0.00-0.25", "0.25-0.50", "0.35-0.60")] + [str(short_path)]
    assert [location for location, _ in DECODER.read_path(tmp_path)] == expected


def test_read_path_memory_is_independent_of_recording_length(tmp_path):
    path = write_sound(tmp_path / "a.wav", np.tile(PCM_16, 2000), 16_000)  # 16 MB as float32
    next(DECODER.read_path(path))  # imports the resampler
    tracemalloc.start()
    window_count = sum(1 for _ in DECODER.read_path(path))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert window_count == 1000 and peak_bytes < 2 << 20


def test_load_data_skips_and_names_truncated_file(tmp_path, caplog):
    write_sound(tmp_path / "low/a.wav", NOISE)
    path = write_sound(tmp_path / "high/b.flac", make_noise(30_000))
    path.write_bytes(path.read_bytes()[:-500])
    assert len(load_data(AUDIO_TASK.data, tmp_path).train) == 1
    assert f"corrupt files were skipped (1): {path}: it is truncated" in caplog.text


def test_load_data_omits_digital_silence_unless_recording_has_no_sound(tmp_path):
    write_sound(tmp_path / "low/padded.wav", np.pad(NOISE, 2 * WINDOW_LENGTH))
    write_sound(tmp_path / "high/silent.wav", np.zeros(3 * WINDOW_LENGTH))
    inputs, targets = load_training_arrays(AUDIO_TABLE, tmp_path)
    np.testing.assert_array_equal(inputs, [0 * NOISE, NOISE])
    assert targets.tolist() == [1, 0]


def test_read_path_warns_when_recording_lacks_bandwidth(tmp_path, caplog):
    assert len(list(DECODER.read_path(write_sound(tmp_path / "a.wav", NOISE, 4000)))) == 2
    assert "recordings at less than 8,000 Hz lack the model's highest frequencies" in caplog.text


@pytest.mark.parametrize(
    "sample",
    [PCM_16, PCM_16.astype(np.int32) << 16, np.c_[NOISE, NOISE], torch.tensor(NOISE)[None], (NOISE.tolist(), 8000)],
    ids=["int16", "int32", "channels_last", "channels_first_tensor", "pair"],
)
def test_convert_sample_scales_and_mixes_arrays(sample):
    np.testing.assert_array_equal(DECODER.convert_sample(sample), NOISE)


def test_convert_sample_resamples_pair_of_array_and_rate():
    actual = DECODER.convert_sample((make_tone(440, 0.25, 48_000), 48_000))
    np.testing.assert_allclose(actual[200:-200], make_tone(440, 0.25)[200:-200], atol=1e-3)


@pytest.mark.parametrize(
    ("sample", "expected_message"),
    [
        (np.zeros(12_000), "12,000 samples at 8000 Hz, expected one window of up to 0.25 s"),
        (PCM_16.tolist(), r"it is int64\[2000\]"),
        (np.full(10, np.nan), "contains NaN"),
        ((NOISE, 0), "its sample rate is 0"),
    ],
)
def test_convert_sample_rejects_ambiguous_or_invalid_array(sample, expected_message):
    with pytest.raises(FedbnError, match=expected_message):
        DECODER.convert_sample(sample)


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"sample_rate": None}, "needs a sample_rate"),
        ({"sample_rate": 16}, "1,000 to 192,000 Hz, such as sample_rate = 16000, not 16"),
        ({"shape": [2]}, "shape counts samples"),
        ({"shape": [1, 8000]}, r"needs shape = \[samples\]"),
        ({"kind": "series"}, "sample_rate is for kind audio"),
    ],
)
def test_parse_task_rejects_invalid_audio_keys(keys, expected_message):
    with pytest.raises(FedbnError, match=expected_message):
        parse_task({"data": AUDIO_TABLE | keys, "model": {"name": "custom"}})
