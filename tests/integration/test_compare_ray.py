import json

import pytest

from tests.support.processes import Processes
from tests.support.ray_cluster import RayCluster
from tests.support.tasks import make_image_task, write_stripe_images, write_task

MODEL_SOURCE = """
import os, pathlib
from torch import nn

def build():
    pathlib.Path(__file__).with_name(f"node-{os.environ.get('RAY_RAYLET_PID')}").touch()
    return nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(64, 3))
"""


def test_compare_on_ray_uses_both_nodes_and_matches_local_results(tmp_path):
    (tmp_path / "net.py").write_text(MODEL_SOURCE)
    task_file = write_task(tmp_path, make_image_task(model={"name": "net.py:build"}, train={"min_steps": 2}))
    command = ["fedbn-sim", "compare", task_file, *(write_stripe_images(tmp_path, client_id) for client_id in "ab")]
    command += ["--methods", "fedbn,fedavg", "--seeds", "2", "--json", "--no-report"]
    with Processes(tmp_path) as processes:
        with RayCluster(processes, head_cpu_count=1) as cluster:
            ray_output = processes.start(*command, "--ray", cluster.address, env=cluster.env).assert_success()
        assert len(list(tmp_path.glob("node-[0-9]*"))) == 2
        local_output = processes.start(*command, "--jobs", "1").assert_success()
    actual, expected = (json.loads(output.splitlines()[-1]) for output in (ray_output, local_output))
    for method_name in ("fedbn", "fedavg"):
        assert actual[method_name]["clients"] == pytest.approx(expected[method_name]["clients"])
