from torch import nn

from edge_client.training.trainer import Trainer
from tests.support.tasks import make_image_task
from tests.support.trainers import get_shared_tensors, make_stripe_dataset


def test_runner_disables_channels_last_when_model_calls_view():
    class ViewModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4)), nn.Linear(144, 3)

        def forward(self, x):
            return self.head(self.body(x).view(len(x), -1))

    trainer = Trainer(
        make_image_task(model={"name": "custom"}), make_stripe_dataset("a"), client_id="a", model=ViewModel
    )
    assert trainer.train_round(1, get_shared_tensors(trainer)).step_count > 1
