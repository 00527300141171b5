import pytest

from tests.support.audio import make_tone, write_sound
from tests.support.data_loading import write_file
from tests.support.task_init import get_init_error, run_init


@pytest.mark.parametrize(
    ("sample_rates", "durations_s", "expected_rate", "expected_window_s"),
    [
        ((8000, 8000), (0.3, 0.9), 8000, 1),
        ((44_100, 16_000), (5, 5.001), 16_000, 5),
        ((96_000, 96_000), (0.01, 0.02), 48_000, 0.25),
        ((8000, 8000), (10, 30), 8000, 2),
    ],
)
def test_init_infers_sample_rate_and_window(sample_rates, durations_s, expected_rate, expected_window_s, tmp_path):
    for name, sample_rate, duration_s in zip(("hum/a.wav", "hiss/b.flac"), sample_rates, durations_s, strict=True):
        path = write_sound(tmp_path / "data" / name, make_tone(440, duration_s, sample_rate), sample_rate)
        write_file(path.with_suffix(".txt"), "a transcript")
    task, _ = run_init(tmp_path / "data")
    assert (task.data.kind, task.model.name, task.data.classes) == ("audio", "audio-cnn", ["hiss", "hum"])
    assert (task.data.sample_rate, task.data.shape) == (expected_rate, [expected_window_s * expected_rate])


def test_init_names_file_when_class_has_only_truncated_recordings(tmp_path):
    content = write_sound(tmp_path / "data/hum/a.wav", make_tone(440, 1)).read_bytes()
    write_file(tmp_path / "data/hiss/b.wav", content[:1000])
    assert "b.wav: it is truncated, with 956 of its 16,000 bytes" in get_init_error(tmp_path / "data")
