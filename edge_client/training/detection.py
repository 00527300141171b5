"""The last step of a detector's personalization: a short fit to the client's own images."""

import numpy as np

from edge_client.training import schedule
from edge_client.training.local_model import LocalModel
from edge_client.training.local_training import train_tensors
from fedbn.task_types.object_detection.boxes import CLASS_INDEX, SCORE

_FIT_STEP_COUNT = 150
_FIT_LR_SCALE = 0.5


def fit_detector(model: LocalModel, rng: np.random.Generator) -> None:
    """Train all unfrozen tensors, because a small shared head underfits the scenes of any one client.

    Does nothing if BatchNorm state is global, or if the client has no object of some class, which it would forget.
    """
    if model.has_local_tensor(lambda tensor: tensor.is_norm_state) and _has_every_class(model):
        train_tensors(model, lambda tensor: True, _FIT_STEP_COUNT, _FIT_LR_SCALE, rng)


def _has_every_class(model: LocalModel) -> bool:
    class_indices: set[float] = set()
    for indices in schedule.make_sequential_batches(len(model.dataset), model.batch_size):
        boxes = np.asarray(model.dataset.get_batch(indices)[1])
        class_indices.update(boxes[boxes[..., SCORE] > 0][:, CLASS_INDEX].tolist())
    return len(class_indices) == model.task.data.output_size
