import stat

import pytest

from export import Predictor
from export.adaptation import state_file
from tests.support.exports import apply_fog, export_digit_classifier, get_correct_mask, load_digit_splits

_, IMAGES, LABELS = load_digit_splits()


@pytest.fixture
def state_path(online_file, tmp_path):
    """The state file that a predictor saved after it adapted to fog."""
    with Predictor(online_file, state_dir=tmp_path) as predictor:
        predictor.logits(apply_fog(IMAGES))
    (path,) = (tmp_path / "online").iterdir()
    return path


def is_adapted_after_restart(model_path, state_dir):
    predictor = Predictor(model_path, state_dir=state_dir)
    return get_correct_mask(predictor, apply_fog(IMAGES[:15]), LABELS[:15]).mean() > 0.8


def test_adaptation_state_is_restored_until_reset(state_path, online_file, tmp_path):
    assert stat.S_IMODE(state_path.stat().st_mode) == 0o600
    assert is_adapted_after_restart(online_file, tmp_path)
    Predictor(online_file, state_dir=tmp_path).reset()
    assert not is_adapted_after_restart(online_file, tmp_path)


def test_adaptation_state_is_discarded_when_model_changes(state_path, online_file, tmp_path, caplog):
    export_digit_classifier(online_file, bn="online", round_number=2)
    assert not is_adapted_after_restart(online_file, tmp_path)
    assert f"{state_path} belongs to another model" in caplog.text


@pytest.mark.parametrize(
    "corrupt_content",
    [lambda content: content[: len(content) // 2], lambda content: bytes(len(content))],
    ids=["truncated", "zero-filled"],
)
def test_adaptation_state_is_discarded_when_corrupt(state_path, online_file, tmp_path, caplog, corrupt_content):
    state_path.write_bytes(corrupt_content(state_path.read_bytes()))
    assert not is_adapted_after_restart(online_file, tmp_path)
    assert "cannot be read" in caplog.text


def test_adaptation_state_is_saved_once_per_interval_without_clean_exit(online_file, tmp_path, monkeypatch):
    written_paths, atomic_write = [], state_file.atomic_write
    monkeypatch.setattr(state_file, "atomic_write", lambda path: written_paths.append(path) or atomic_write(path))
    predictor = Predictor(online_file, state_dir=tmp_path)
    for stream in (apply_fog(IMAGES), 0.2 * IMAGES, apply_fog(IMAGES)):
        get_correct_mask(predictor, stream, LABELS)
    assert len(written_paths) == 1
    assert written_paths[0].exists()
