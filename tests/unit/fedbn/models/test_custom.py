import sys

import pytest

import export
from fedbn.errors import FedbnError
from fedbn.model_factory import build_model
from tests.support.trainers import (
    make_sgd_task,
)


def test_model_file_imports_sibling_modules_without_shadowing_packages(tmp_path):
    (tmp_path / "export.py").write_text("WIDTH = 4")
    (tmp_path / "net.py").write_text(
        "import export, torch\ndef build(task):\n    return torch.nn.Linear(export.WIDTH, len(task.data.classes))"
    )
    assert build_model(make_sgd_task(), tmp_path / "net.py").weight.shape == (3, 4)
    assert sys.modules["export"] is export
    assert str(tmp_path) not in sys.path


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def biuld(): pass", "did you mean 'biuld'"),
        ("def build():\n    return 1 / 0", r"net.py, line 3: ZeroDivisionError"),
        ("def build(): return 5", "must return a torch.nn.Module"),
        ("def build(): return nn.Linear(9, 3)", r"does not accept this task's input, float32\[2, 4\]"),
        ("def build(): return nn.Linear(4, 9)", r"returns \[2, 9\], but this task needs a tensor of shape \[2, 3\]"),
    ],
)
def test_model_file_error_names_cause(tmp_path, code, message):
    (tmp_path / "net.py").write_text(f"from torch import nn\n{code}")
    with pytest.raises(FedbnError, match=message):
        build_model(make_sgd_task(), f"{tmp_path / 'net.py'}:build")
