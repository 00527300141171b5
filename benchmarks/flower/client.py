"""A Flower client with a plain PyTorch loop, and fedbn-edge's model, hyperparameters, augmentation and step count."""

import math
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.client import NumPyClient
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.perturbation import add_noise
from fedbn.modalities.image.augment import apply_color_jitter, apply_rand_conv, apply_random_affine, apply_random_flip

# `ImageModality.augmentations` is not used, because importing it would add the image decoder to Flower's memory.
AUGMENTATIONS = {
    "warp": apply_random_affine,
    "light": apply_color_jitter,
    "restyle": apply_rand_conv,
    "flip": apply_random_flip,
}


class FlowerClient(NumPyClient):
    def __init__(self, job_directory: Path, job: dict[str, Any], client_id: str) -> None:
        self.job_directory, self.job, self.client_id = job_directory, job, client_id
        self.model = torch.load(job_directory / "model.pt", weights_only=False)
        with np.load(job["data_paths"][client_id]) as arrays:
            self.train_dataset, self.test_dataset = (
                TensorDataset(
                    *map(torch.from_numpy, (arrays[f"x_{split}"].transpose(0, 3, 1, 2), arrays[f"y_{split}"]))
                )
                for split in ("train", "test")
            )

    def fit(self, parameters: list[np.ndarray], config: dict[str, Any]) -> tuple[list[np.ndarray], int, dict]:
        self._load_parameters(parameters)
        state_dict = self.model.state_dict()
        shared_arrays = [state_dict[name].numpy() for name in self.job["shared_names"]]
        if self.job["is_perturbed"]:
            add_noise(shared_arrays, self.client_id, config["round_number"])
        else:
            self._train_round(config["round_number"])
        return shared_arrays, len(self.train_dataset), {}

    @torch.no_grad()
    def evaluate(self, parameters: list[np.ndarray], config: dict[str, Any]) -> tuple[float, int, dict]:
        self._load_parameters(parameters)
        self.model.eval()
        correct_count = sum(
            int((self._compute_logits(images.float()).argmax(1) == labels).sum())
            for images, labels in DataLoader(self.test_dataset, 32)
        )
        accuracy = 100 * correct_count / len(self.test_dataset)
        (self.job_directory / f"{self.client_id}.accuracy").write_text(str(accuracy))
        return 0.0, len(self.test_dataset), {}

    def _load_parameters(self, parameters: list[np.ndarray]) -> None:
        shared_tensors = dict(zip(self.job["shared_names"], map(torch.from_numpy, parameters), strict=True))
        self.model.load_state_dict(shared_tensors, strict=False)

    def _compute_logits(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images.contiguous())

    def _train_round(self, round_number: int) -> None:
        hyperparameters = self.job["hyperparameters"]
        loader = DataLoader(self.train_dataset, hyperparameters["batch_size"], shuffle=True, drop_last=True)
        lr = hyperparameters["lr"] * (1 + math.cos(math.pi * (round_number - 0.5) / self.job["round_count"])) / 2
        lr_scales, weight_decay = self.job["lr_scales"], hyperparameters["weight_decay"]
        parameter_groups = [
            {"params": [parameter], "lr": lr * lr_scales[name], "weight_decay": weight_decay * (parameter.dim() > 1)}
            for name, parameter in self.model.named_parameters()
        ]
        optimizer = torch.optim.SGD(parameter_groups, lr, hyperparameters["momentum"])
        self.model.train()
        for images, labels in islice(chain.from_iterable(repeat(loader)), self.job["step_count"]):
            images = images.float()
            for name in hyperparameters["augment"]:
                images = AUGMENTATIONS[name](images)
            torch.nn.functional.cross_entropy(self._compute_logits(images), labels).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), hyperparameters["clip_norm"])
            optimizer.step()
            optimizer.zero_grad()
