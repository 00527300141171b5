"""The photo suites: one directory per site, drafted and trained with the defaults for a pretrained backbone."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from edge_client.data.datasets import ArrayDataset
from fedbn.models.pretrained_draft import draft_pretrained_tables
from fedbn.task import Task, parse_task
from fedbn_sim.compare.clients import ClientSplits, load_clients


@dataclass(frozen=True)
class PhotoSuite:
    """Each site trains on `train_row_count` random photos, or on all if None. Its other photos are for validation."""

    subdirectory: str
    train_row_count: int | None = 100

    def build_task(self, data_directory: Path) -> Task:
        paths = sorted((data_directory / self.subdirectory).glob("*/train/*/*.jpg"))
        width, height = np.median([_read_size(path) for path in paths], axis=0).astype(int).tolist()
        tables = draft_pretrained_tables(height, width, 3)
        assert tables is not None, f"the images in {self.subdirectory} are too small for a pretrained model"
        tables["data"] |= {"kind": "image", "classes": sorted({path.parent.name for path in paths})}
        return parse_task(tables)

    def load_clients(self, data_directory: Path, task: Task) -> dict[str, ClientSplits]:
        sites = sorted(path for path in (data_directory / self.subdirectory).iterdir() if path.is_dir())
        rng = np.random.default_rng(task.seed)
        clients = {}
        for client_id, client in load_clients(task, sites).items():
            order = rng.permutation(len(client.train))
            train, validation = np.split(order, [self.train_row_count or len(order)])
            clients[client_id] = ClientSplits(
                ArrayDataset(*client.train.get_batch(train)),
                ArrayDataset(*client.train.get_batch(validation)) if len(validation) else None,
                client.test,
            )
        return clients


def _read_size(path: Path) -> tuple[int, int]:
    with Image.open(path) as image:
        return image.size


PHOTO_SUITES = {
    **{f"photos/{name}": PhotoSuite(f"photos/{name}") for name in ("office", "pacs", "leaves")},
    "defects": PhotoSuite("photos/magnetic_tile", None),
}
