from fedbn.tensors import TensorInfo
from tests.support.trainers import make_sgd_task


def test_statistics_stay_frozen_when_run_is_extended():
    task = make_sgd_task("fixbn", rounds={"count": 4})
    extended = task.with_overrides(rounds={"count": 20}, method=task.create_method().get_extension_overrides())
    mean = TensorInfo("mean", (1,), "float32", "norm_mean")
    assert [number for number in range(1, 21) if extended.create_method().is_uploaded(mean, number)] == [1, 2]
