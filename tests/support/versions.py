"""A small table task, and in-process runs that leave model versions in a state directory."""

import csv

import numpy as np

from edge_client.data.load import load_data
from edge_client.state.backends import FileStorage
from edge_client.state.model_versions import ModelVersions
from edge_client.state.paths import list_store_directories
from edge_client.state.store import ClientStore
from fedbn.task import parse_task
from fedbn_sim.simulator import limit_to_one_thread, run_simulation

CLASSES = ["idle", "normal", "fault"]
FEATURES = ["current", "pressure"]
_CENTROIDS = np.array([[0, 0], [4, 0], [0, 4], [4, 4]])


def make_table_task(**overrides):
    tables = {
        "data": {"kind": "table", "features": FEATURES, "classes": CLASSES},
        "model": {"name": "mlp"},
        "rounds": {"count": 3, "min_clients": 1},
    }
    return parse_task(tables).with_overrides(**overrides)


def make_table_rows(row_count, seed=0, class_count=3):
    """Return the features and the class indices of separate clusters. A larger `row_count` only appends rows."""
    labels = np.arange(row_count) % class_count
    return _CENTROIDS[labels] + np.random.default_rng(seed).normal(0, 0.7, (row_count, 2)), labels


def write_csv(path, header, rows):
    """Replace `path` atomically, because a running client may be reading it."""
    temporary_path = path.with_suffix(".tmp")
    with temporary_path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return temporary_path.replace(path)


def write_table(path, row_count, *, seed=0, label_names=CLASSES):
    """Write rows in which cluster i is labeled `label_names[i]`."""
    features, labels = make_table_rows(row_count, seed, len(label_names))
    rows = [[*row, label_names[label]] for row, label in zip(features.round(4), labels, strict=True)]
    return write_csv(path, [*FEATURES, "label"], rows)


def measure_accuracy(model_path):
    """Return the accuracy of an exported file on new, correctly labeled rows, in percent."""
    from export import Predictor

    predictor = Predictor(model_path)
    rows = zip(*make_table_rows(150, seed=99), strict=True)
    return 100 * np.mean([predictor.predict(row).label == CLASSES[label] for row, label in rows])


def open_latest_store(state_dir):
    store = ClientStore(FileStorage(list_store_directories(state_dir, "a", None)[0]))
    store.resume()
    return store


def train_version(state_dir, task, data_path):
    """Run `task` with the one client "a", and record its final model as `join` does."""
    data = load_data(task.data, data_path)
    result = run_simulation(task, {"a": data}, state_dir=state_dir, trainer_factory=limit_to_one_thread())
    storage = open_latest_store(state_dir).storage
    tensors, metadata = storage.load()
    storage.save(tensors, metadata | {"sources": {"data_path": str(data_path)}})
    ModelVersions(state_dir, "a").record_version(open_latest_store(state_dir), data, result.trainers["a"].validation)
