import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from fedbn.errors import FedbnError
from fedbn.storage import checkpoints
from fedbn.storage.checkpoints import CheckpointManager, CorruptCheckpointError, load_checkpoint, save_checkpoint

TENSORS = {
    "scalar": np.array(7, np.int64),
    "empty": np.zeros((0, 3), np.float32),
    "mask": np.array([True, False]),
    "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
}


def describe_tensors(tensors):
    return {name: (tensor.dtype, tensor.shape, tensor.tolist()) for name, tensor in tensors.items()}


def save_rounds(directory, round_count):
    manager = CheckpointManager(directory)
    for round_number in range(1, round_count + 1):
        manager.save({"w": np.full(100, round_number)}, {"round": round_number})
    return manager.list_files()


def test_checkpoint_is_plain_safetensors_and_preserves_shapes_and_dtypes(tmp_path):
    save_checkpoint(tmp_path / "f", TENSORS, {"round": 3})
    tensors, metadata = load_checkpoint(tmp_path / "f")
    assert describe_tensors(tensors) == describe_tensors(load_file(tmp_path / "f")) == describe_tensors(TENSORS)
    assert metadata == {"round": 3}


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(0, 255), st.sampled_from(["modify", "truncate", "zero"]))
def test_load_checkpoint_never_returns_corrupt_content(tmp_path_factory, offset, value, corruption):
    path = tmp_path_factory.getbasetemp() / "corrupt"
    save_checkpoint(path, TENSORS, {"round": 3})
    content = path.read_bytes()
    offset %= len(content)
    suffixes = {"modify": bytes([value]) + content[offset + 1 :], "truncate": b"", "zero": bytes(len(content) - offset)}
    path.write_bytes(content[:offset] + suffixes[corruption])
    try:
        tensors, metadata = load_checkpoint(path)
    except CorruptCheckpointError:
        return
    assert (describe_tensors(tensors), metadata) == (describe_tensors(TENSORS), {"round": 3})


def test_save_keeps_two_checkpoints_and_deletes_temporary_files(tmp_path):
    (tmp_path / ".state-000000001.safetensors.99.tmp").touch()
    paths = save_rounds(tmp_path, 5)
    assert sorted(tmp_path.iterdir(), reverse=True) == paths
    assert [load_checkpoint(path)[1]["round"] for path in paths] == [5, 4]


def test_save_keeps_last_valid_checkpoint_when_newest_is_corrupt(tmp_path, caplog):
    save_rounds(tmp_path, 5)[0].write_bytes(b"")
    manager = CheckpointManager(tmp_path)
    assert manager.load()[1] == {"round": 4}
    assert "previous checkpoint" in caplog.text
    manager.save({}, {"round": 5})
    assert [load_checkpoint(path)[1]["round"] for path in manager.list_files()] == [5, 4]


def test_load_raises_and_deletes_nothing_when_every_checkpoint_is_corrupt(tmp_path):
    for path in save_rounds(tmp_path, 3):
        path.write_bytes(bytes(200))
    with pytest.raises(CorruptCheckpointError, match="every checkpoint"):
        CheckpointManager(tmp_path).load()
    assert len(list(tmp_path.iterdir())) == 2


def test_load_rejects_newer_format_instead_of_falling_back(tmp_path, monkeypatch):
    save_rounds(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", checkpoints.FORMAT_VERSION + 1)
        save_checkpoint(tmp_path / "state-000000002.safetensors", {}, {})
    with pytest.raises(FedbnError, match="newer fedbn-edge"):
        CheckpointManager(tmp_path).load()
