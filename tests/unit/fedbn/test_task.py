import pytest

from fedbn.errors import FedbnError
from fedbn.task import load_task

TASK = """
[data]
kind = "image"
shape = [3, 28, 28]
classes = ["0", "1"]
[model]
name = "cnn-small"
"""


def load_task_text(tmp_path, text):
    (tmp_path / "task.toml").write_bytes(text.encode())
    return load_task(tmp_path / "task.toml")


def test_task_defaults_to_fedbn_and_compact_codec(tmp_path):
    task = load_task_text(tmp_path, TASK)
    assert (task.name, task.method.name, task.wire.codec, task.rounds.count) == ("default", "fedbn", "compact", 30)


def test_load_task_accepts_bom_and_crlf(tmp_path):
    assert load_task_text(tmp_path, "\ufeff" + TASK.replace("\n", "\r\n")) == load_task_text(tmp_path, TASK)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TASK + "[rounds]\nmin_client = 3", "rounds: unknown key 'min_client', did you mean 'min_clients'"),
        (TASK + "[round]\ncount = 3", "unknown key 'round', did you mean 'rounds'"),
        (TASK + "[rounds]\ncount = 0", "rounds.count: expected greater than or equal to 1, not 0"),
        (TASK + "[rounds]\ncount = 'many'", "rounds.count: expected a valid integer"),
        (TASK + "[rounds]\ncount = true", "rounds.count"),
        (TASK + "[rounds]\nmin_clients = 3\nclients_per_round = 2", r"at least min_clients \(3\)"),
        (TASK + "[wire]\ncodec = 'losless'", "wire.codec: 'losless' is not known, did you mean 'lossless'"),
        (TASK + "[method]\nname = 'FedBM'", "method.name: .*did you mean 'fedbn'"),
        (TASK.replace("cnn-small", "cnn_small"), "model.name: .*did you mean 'cnn-small'"),
        (TASK.replace("cnn-small", "mlp"), "mlp is for table data"),
        ("name = 'a/b'" + TASK, "name: expected 1 to 64 letters"),
        ("[model]\nname = 'mlp'", "data is missing"),
        (TASK + "[rounds", "not valid TOML.*"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=range(14),
)
def test_load_task_error_names_key_and_remedy(tmp_path, text, message):
    with pytest.raises(FedbnError, match=message):
        load_task_text(tmp_path, text)
