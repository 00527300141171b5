import pytest

from tests.support.tasks import make_image_task
from tests.support.trainers import make_sgd_task


def test_precision_defaults_to_profile_only_for_images():
    assert make_image_task().hyperparameters.precision == "profile"
    assert make_sgd_task().hyperparameters.precision == "fp32"
    assert make_sgd_task(train={"precision": "mixed"}).hyperparameters.precision == "mixed"


def test_image_weight_decay_falls_with_step_count_unless_overridden():
    default, overridden = make_image_task().hyperparameters, make_image_task(train={"weight_decay": 0}).hyperparameters
    assert [default.scale_for_client(steps, 1).weight_decay for steps in (1, 20, 40, 4000)] == [
        0.012,
        0.012,
        6e-3,
        5e-4,
    ]
    assert overridden.scale_for_client(20, 1).weight_decay == 0


@pytest.mark.parametrize(
    ("train", "max_fan_in", "head_lr"),
    [
        ({}, 864, 0.015),
        ({}, 2048, 0.015),
        ({}, 4096, 0.0125),
        ({"head_lr_scale": 0.3}, 4096, 0.00375),
        ({"head_lr_scale": 2}, 864, 0.1),
    ],
)
def test_head_lr_is_reduced_once_for_large_fan_in_unless_overridden(train, max_fan_in, head_lr):
    task = make_image_task().with_overrides(train={"lr": None, "head_lr_scale": None} | train)
    hyperparameters = task.hyperparameters.scale_for_client(20, max_fan_in)
    assert hyperparameters.lr * hyperparameters.head_lr_scale == pytest.approx(head_lr)
