"""The gate on exported files: changed tasks, the choice of samples, and files from the first release."""

import re
import shutil

import numpy as np
import pytest

from edge_client.state.deployments import read_deployments
from edge_client.state.model_versions import ModelVersions
from export import export_model
from fedbn.errors import FedbnError
from tests.compatibility.conftest import FIXTURE_DIRECTORY
from tests.support.versions import (
    CLASSES,
    FEATURES,
    make_table_rows,
    make_table_task,
    measure_accuracy,
    train_version,
    write_csv,
    write_table,
)


@pytest.fixture(scope="module")
def first_export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first-export")
    train_version(directory, make_table_task(), write_table(directory / "data.csv", 400))
    export_model("a", directory / "model.onnx", state_dir=directory)
    return directory


@pytest.fixture
def state_dir(first_export, tmp_path):
    """Contains version 1, its data.csv, and its export model.onnx."""
    return shutil.copytree(first_export, tmp_path / "state")


def export_to_deployed_file(state_dir, **options):
    return export_model("a", state_dir / "model.onnx", state_dir=state_dir, **options)


def get_refusal(state_dir):
    content = (state_dir / "model.onnx").read_bytes()
    with pytest.raises(FedbnError, match="Pass --force") as error:
        export_to_deployed_file(state_dir)
    assert (state_dir / "model.onnx").read_bytes() == content
    return str(error.value)


def test_added_and_reordered_classes_are_matched_by_name(state_dir, caplog):
    data_path = write_table(state_dir / "data.csv", 600, seed=1, label_names=[*CLASSES, "leak"])
    train_version(state_dir, make_table_task(data={"classes": ["leak", *CLASSES[::-1]]}), data_path)
    with caplog.at_level("INFO"):
        assert export_to_deployed_file(state_dir).metadata.model_version == 2
    scores = re.search(r"validation samples of the new model, .*? ([\d.]+) %.*? ([\d.]+) %", caplog.text).groups()
    assert 70 <= float(scores[0]) <= 75 and float(scores[1]) > 90  # the old file knows three of the four classes


def test_changed_features_are_compared_on_same_rows(state_dir):
    features, labels = make_table_rows(400)
    noise = np.random.default_rng(1).normal(size=400)
    rows = zip(*features.round(4).T, noise, np.array(CLASSES)[labels], strict=True)
    data_path = write_csv(state_dir / "data.csv", [*FEATURES, "noise", "label"], rows)
    train_version(state_dir, make_table_task(data={"features": ["noise"]}), data_path)
    assert re.search(r"clearly worse.*existing file has (100|9\d)\.\d % .* new model [1-5]\d\.", get_refusal(state_dir))


def test_other_task_type_needs_force(state_dir):
    task = make_table_task(data={"classes": [], "features": ["current"], "targets": ["pressure"]})
    train_version(state_dir, task, state_dir / "data.csv")
    assert "it is for table classification, and the new model is for table regression" in get_refusal(state_dir)
    assert export_to_deployed_file(state_dir, force=True).metadata.model_version == 2


def test_corrupt_file_is_replaced(state_dir):
    (state_dir / "model.onnx").write_bytes(b"truncated")
    export_to_deployed_file(state_dir)
    assert measure_accuracy(state_dir / "model.onnx") > 90


def test_released_file_is_protected_from_swapped_labels_and_its_version_is_retained(tmp_path):
    state_dir = shutil.copytree(FIXTURE_DIRECTORY / "state/table", tmp_path / "state")
    shutil.copyfile(FIXTURE_DIRECTORY / "onnx/table.onnx", state_dir / "model.onnx")
    versions = ModelVersions(state_dir, "a")
    task = versions.read_model().task
    first_class, second_class, *_ = task.data.classes
    text = (FIXTURE_DIRECTORY / "data/a-table.csv").read_text()
    swapped_names = {first_class: second_class, second_class: first_class}
    (tmp_path / "data.csv").write_text(re.sub("|".join(swapped_names), lambda match: swapped_names[match[0]], text))

    train_version(state_dir, task, tmp_path / "data.csv")
    assert "(version 1): the new model was trained on labels that contradict" in get_refusal(state_dir)
    assert read_deployments(versions.client_directory) == {1: [str(state_dir / "model.onnx")]}

    train_version(state_dir, task, FIXTURE_DIRECTORY / "data/a-table.csv")
    assert export_to_deployed_file(state_dir).metadata.model_version == 3
