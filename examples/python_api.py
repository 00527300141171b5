"""A custom module and Dataset through the Python API. The coordinator and both clients run as threads."""

from concurrent.futures import ThreadPoolExecutor

import torch
from commands import enter_work_directory
from torch import nn
from torch.utils.data import TensorDataset

from coordinator import serve
from coordinator.embedded_broker import embedded_broker
from edge_client import join
from export import Predictor, export_model
from fedbn.task import parse_task

state_dir = enter_work_directory() / "state"
torch.manual_seed(0)
points = torch.randn(2, 200, 2)
datasets = {
    "a": TensorDataset(points[0], points[0, :, 0] > 0),
    "b": TensorDataset(points[1] * 9 + 50, points[1, :, 0] > 0),
}

model = nn.Sequential(nn.Linear(2, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
data_table = {"kind": "table", "features": ["x", "y"], "classes": ["left", "right"]}
task = parse_task({"data": data_table, "model": {"name": "custom"}, "rounds": {"count": 5}})
with ThreadPoolExecutor() as pool, embedded_broker(0) as url:
    futures = [
        pool.submit(join, url, dataset, client_id=client_id, model=model, state_dir=state_dir)
        for client_id, dataset in datasets.items()
    ]
    serve(task, broker=url, model=model, state_dir=state_dir, new=True)
    print([future.result() for future in futures])
result = export_model("b", model=model, state_dir=state_dir)
print(Predictor(result.path).predict({"x": 35, "y": 50}))
