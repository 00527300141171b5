import numpy as np
import pytest

from fedbn.task import parse_task
from fedbn_sim.compare.clients import PartitionConfig, load_clients
from fedbn_sim.partition import Partitioner
from tests.support.tasks import make_image_task, make_stripe_images, write_stripe_images

TASK = make_image_task()
FIRST_CLIENT_IMAGES = make_stripe_images("a", 60)["x_train"][:, None]


@pytest.fixture
def data_paths(tmp_path):
    """Two files with the same name, of 60 and 20 training rows."""
    (tmp_path / "x").mkdir()
    return [write_stripe_images(tmp_path, "a", 60), write_stripe_images(tmp_path / "x", "a", 20)]


def test_load_clients_validates_on_rows_after_train_row_count(data_paths):
    large_client, small_client = load_clients(TASK, data_paths, train_row_count=20).values()
    assert np.array_equal(large_client.train.inputs, FIRST_CLIENT_IMAGES[:20])
    assert np.array_equal(large_client.validation.inputs, FIRST_CLIENT_IMAGES[20:])
    assert small_client.validation is None


def test_load_clients_holds_out_validation_fraction_of_training_rows(data_paths):
    client, _ = load_clients(TASK, data_paths, validation_fraction=0.25).values()
    assert len(client.validation) == 15
    actual_images = [*client.train.inputs, *client.validation.inputs]
    assert sorted(map(bytes, actual_images)) == sorted(map(bytes, FIRST_CLIENT_IMAGES))


def test_load_clients_holds_out_no_window_that_overlaps_training_windows(tmp_path):
    data = {"kind": "series", "shape": [1, 8], "stride": 2, "features": ["level"], "classes": ["low", "high"]}
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path in paths:
        path.write_text("level,label\n" + "".join(f"{row},{data['classes'][row // 400]}\n" for row in range(800)))
    task = parse_task({"data": data, "model": {"name": "cnn-1d"}})
    client, _ = load_clients(task, paths, validation_fraction=0.25).values()
    assert len(client.validation) > 50
    assert not np.intersect1d(client.train.inputs, client.validation.inputs).size


@pytest.mark.parametrize(("partition_test_split", "expected_class_count"), [(False, 3), (True, 1)])
def test_load_clients_partitions_test_split_only_when_requested(tmp_path, partition_test_split, expected_class_count):
    config = PartitionConfig(Partitioner("classes", 1), 3, partition_test_split)
    clients = load_clients(TASK, [write_stripe_images(tmp_path, "pool", 60)], partition_config=config)
    assert len(clients) == 3
    for client in clients.values():
        train_classes, test_classes = set(client.train.targets), set(client.test.targets)
        assert len(train_classes) == 1 and train_classes <= test_classes
        assert len(test_classes) == expected_class_count
