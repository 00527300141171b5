import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

from edge_client.cli.main import main
from edge_client.data.datasets import ArrayDataset, DatasetSplits
from edge_client.data.held_out import MAX_SAMPLE_COUNT, collect_held_out_data
from edge_client.state import model_versions
from edge_client.state.model_versions import MAX_STORE_COUNT, MAX_VERSION_COUNT, ModelVersions
from edge_client.state.paths import list_store_directories
from fedbn.errors import FedbnError
from tests.compatibility.conftest import FIXTURE_DIRECTORY
from tests.support.versions import make_table_task, open_latest_store, train_version, write_table

DATA = DatasetSplits(ArrayDataset(np.eye(4, dtype=np.float32), np.arange(4) % 2))


@pytest.fixture
def state_dir(tmp_path):
    """A released state directory, in which the clients "a" and "b" each have one finished model."""
    return shutil.copytree(FIXTURE_DIRECTORY / "state/table", tmp_path / "state")


def add_versions(state_dir, count):
    """Replace the final model of "a" `count` times, with tensors that are filled with the new version's number."""
    versions, store = ModelVersions(state_dir, "a"), open_latest_store(state_dir)
    versions.preserve_final_model(store)
    for _ in range(count):
        number = versions.list_versions()[-1].number + 1
        tensors = {name: np.full_like(tensor, number) for name, tensor in versions.read_model().tensors.items()}
        local_tensors, metadata = store.storage.load()
        store.storage.save(local_tensors, metadata | {"final": store.storage.write_part("final", tensors)})
        store = open_latest_store(state_dir)
        versions.record_version(store, DATA, None)
    return versions


def list_numbers(versions):
    return [version.number for version in versions.list_versions()]


def run_models(state_dir, *arguments):
    return CliRunner().invoke(main, ["models", "--state-dir", str(state_dir), *arguments]).output


def test_models_command_lists_released_stores_without_writing(state_dir):
    paths = sorted(state_dir.rglob("*"))
    records = map(json.loads, run_models(state_dir, "--json").splitlines())
    assert [(record["client_id"], record["version"], record["round"]) for record in records] == [
        ("a", 1, 4),
        ("b", 1, 4),
    ]
    assert sorted(state_dir.rglob("*")) == paths
    assert "no finished model of 'c'" in run_models(state_dir, "--client-id", "c")


def test_each_version_keeps_its_own_tensors_and_task(state_dir):
    released = ModelVersions(state_dir, "a").read_model(version_number=1)
    versions = add_versions(state_dir, 2)
    preserved = versions.read_model(version_number=1)
    np.testing.assert_equal(preserved.tensors, released.tensors)
    assert preserved.task == released.task
    assert all((tensor == 2).all() for tensor in versions.read_model(version_number=2).tensors.values())
    assert versions.read_model().version_number == 3
    with pytest.raises(FedbnError, match=r"no model version 4 \(available: 1, 2, 3\)"):
        versions.read_model(version_number=4)


def test_old_versions_are_deleted_unless_deployed(state_dir, tmp_path):
    versions = add_versions(state_dir, 1)
    (model_path := tmp_path / "model.onnx").touch()
    versions.record_deployment(model_path, 2)
    add_versions(state_dir, MAX_VERSION_COUNT + 1)
    assert list_numbers(versions) == [2, *range(4, 4 + MAX_VERSION_COUNT)]
    assert len(list(state_dir.glob("devices/a/models/part-model-*"))) == MAX_VERSION_COUNT + 1
    assert [row.split()[:2] for row in run_models(state_dir).splitlines() if str(model_path) in row] == [["a", "2"]]

    model_path.unlink()
    assert list_numbers(add_versions(state_dir, 1)) == list(range(5, 5 + MAX_VERSION_COUNT))


def test_byte_limit_retains_two_newest_and_released_model_that_may_be_deployed(state_dir, monkeypatch):
    monkeypatch.setattr(model_versions, "MAX_TOTAL_BYTES", 1)
    assert list_numbers(add_versions(state_dir, 4)) == [1, 4, 5]


def test_corrupt_index_loses_no_version(state_dir):
    versions = add_versions(state_dir, 2)
    max(state_dir.glob("devices/a/models/state-*")).write_bytes(b"corrupt")
    assert list_numbers(versions) == [1, 2, 3]


def test_held_out_copy_is_bounded_and_keeps_rare_class():
    inputs, targets = np.arange(10_000, dtype=np.float32).reshape(-1, 2), (np.arange(5000) < 7).astype(np.int64)
    data = DatasetSplits(ArrayDataset(-1 - inputs, targets), ArrayDataset(inputs, targets))
    samples = collect_held_out_data(make_table_task().data, data, None).splits["test"]
    assert np.bincount(samples.targets).tolist() == [MAX_SAMPLE_COUNT - 7, 7]
    np.testing.assert_array_equal(samples.targets, samples.inputs[:, 0] < 14)


def test_old_stores_are_deleted_unless_they_hold_only_copy_of_version(state_dir):
    (released_store,) = list_store_directories(state_dir, "a", None)
    data_path, run_name = write_table(state_dir / "data.csv", 30), released_store.name.split(".")[1]
    for name in ["other", *[run_name] * (MAX_STORE_COUNT + 1)]:
        train_version(state_dir, make_table_task(name=name, rounds={"count": 1}), data_path)
    directories = list_store_directories(state_dir, "a", None)
    assert [directory.name.split(".")[1] for directory in directories[MAX_STORE_COUNT:]] == ["other", run_name]
    assert directories[-1] == released_store
    versions = ModelVersions(state_dir, "a")
    assert [versions.read_model(version_number=number).round_number for number in range(1, 7)] == [4, 1, 1, 1, 1, 1]
