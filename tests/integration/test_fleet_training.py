"""End-to-end training with PyTorch over a real broker."""

import copy
import json
from collections import defaultdict

import numpy as np
import psutil
import pytest
import torch

from edge_client.state.stored_model import read_stored_model
from fedbn.manifest import Manifest
from fedbn.model_factory import build_model
from fedbn.privacy.secure_aggregation.messages import decode_reply
from fedbn.protocol import Chunk, Directive, Status, decode_message
from fedbn.transfer import Blob
from tests.support.brokers import find_free_port
from tests.support.mqtt_client import MqttTestClient
from tests.support.processes import Processes
from tests.support.tasks import make_image_task, make_stripe_images, write_stripe_images, write_task
from tests.support.trainers import PLAIN_SGD

MODEL_SOURCE = """
from torch import nn

class CustomNorm(nn.BatchNorm2d):
    pass

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Sequential(nn.Conv2d(1, 5, 3), nn.BatchNorm2d(5)))
        self.subnet = nn.Conv2d(5, 7, 3)
        self.custom_norm = CustomNorm(7)
        self.downsample = nn.Sequential(nn.Conv2d(7, 200, 4), nn.BatchNorm2d(200, affine=False))
        self.head = nn.Linear(200, 3)

    def forward(self, x):
        x = self.custom_norm(self.subnet(self.features(x / 255).relu())).relu()
        return self.head(self.downsample(x).flatten(1))

def build():
    return Net()
"""


def reassemble_blobs(messages):
    """Return every blob in `messages`, reassembled from its chunks and verified against its descriptor."""
    chunks_by_key, descriptors = defaultdict(dict), set()
    for message in messages:
        transfer = message.update if isinstance(message, Status) else getattr(message, "download", None)
        if transfer:
            descriptors.add(transfer.descriptor)
        if isinstance(message, Chunk):
            chunks_by_key[message.key][message.offset] = message.data
        elif isinstance(message, Status | Directive) and message.inline_payload:
            chunks_by_key[transfer.descriptor.key][0] = message.inline_payload
    blobs = [b"".join(data for _, data in sorted(chunks.items())) for chunks in chunks_by_key.values()]
    assert {Blob.from_bytes(blob).descriptor for blob in blobs} == descriptors
    return blobs


@pytest.mark.parametrize(("codec", "is_secure"), [("compact", False), ("lossless", True)])
def test_broker_traffic_contains_all_shared_tensors_and_no_batch_norm_tensors(tmp_path, mosquitto, codec, is_secure):
    (tmp_path / "net.py").write_text(MODEL_SOURCE)
    task = make_image_task(
        model={"name": "net.py:build"}, wire={"codec": codec}, privacy={"secure_aggregation": is_secure}
    )
    with MqttTestClient(mosquitto.url, topics=["#"]) as recorder, Processes(tmp_path) as processes:
        recorder.wait_for_connect()
        coordinator = processes.serve(write_task(tmp_path, task), "--broker", mosquitto.url)
        join_arguments = ["--broker", mosquitto.url, "--model", tmp_path / "net.py:build", "--allow-plain-updates"]
        clients = [
            processes.join(client_id, write_stripe_images(tmp_path, client_id), *join_arguments) for client_id in "ab"
        ]
        for process in (*clients, coordinator):
            process.assert_success()
        recorder.publish("end", b"end")
        payloads = list(iter(recorder.wait_for_payload, b"end"))

    manifest_bytes, *blobs = reassemble_blobs(map(decode_message, payloads))
    manifest = Manifest.from_bytes(manifest_bytes)
    assert manifest.pretrained == {}
    weight_blobs = [blob for blob in blobs if blob.startswith(b"FBN1")]
    assert len(weight_blobs) == 1 + 3 * (1 if is_secure else 3)  # a snapshot, and a delta and two updates per round
    # Decoding rejects a blob that contains any value beyond this layout.
    layers = ["features.0.0", "subnet", "downsample.0", "head"]
    layout = [tensor for tensor in manifest.signature if tensor.name.rpartition(".")[0] in layers]
    assert len(layout) == 8
    masked_inputs = [decode_reply(blob) for blob in blobs if blob not in weight_blobs and len(blob) > 1000]
    masked_size = 4 * sum(tensor.size for tensor in layout) + 8  # the last word counts the clients
    assert [len(masked_input.masked_words) for masked_input in masked_inputs] == [masked_size] * 6 * is_secure
    for blob in weight_blobs:
        tensors = {tensor.name: np.zeros(tensor.shape, np.float32) for tensor in layout}
        manifest.codec.apply_delta(layout, blob, tensors)
        assert all(tensors[f"{layer}.weight"].any() for layer in layers)

    models = [read_stored_model(processes.state_dir, client_id).tensors for client_id in "ab"]
    for name in ("features.0.1.weight", "custom_norm.bias", "custom_norm.running_var", "downsample.1.running_mean"):
        assert not np.array_equal(models[0][name], models[1][name])
        assert not any(models[0][name][:2].tobytes() in payload for payload in payloads)


def test_lossless_run_matches_reference_fedbn_loop(tmp_path, mosquitto):
    method = {"server_momentum": 0, "server_whitening": 0, "server_lr": 1, "recalibrate": False, "finetune_epochs": 0}
    (tmp_path / "net.py").write_text(MODEL_SOURCE)
    train = PLAIN_SGD | {"epochs": 2, "lr": 0.05}
    task = make_image_task(model={"name": "net.py:build"}, wire={"codec": "lossless"}, train=train, method=method)
    row_counts = {"a": 12, "b": 36}
    with Processes(tmp_path) as processes:
        coordinator = processes.serve(write_task(tmp_path, task), "--broker", mosquitto.url)
        join_arguments = ["--broker", mosquitto.url, "--model", tmp_path / "net.py:build"]
        for process in [
            processes.join(client_id, write_stripe_images(tmp_path, client_id, row_counts[client_id]), *join_arguments)
            for client_id in row_counts
        ]:
            process.assert_success()
        coordinator.assert_success()

    initial_model = build_model(task, tmp_path / "net.py:build")
    models = {client_id: copy.deepcopy(initial_model) for client_id in row_counts}
    for _ in range(3):
        for client_id, model in models.items():
            data = make_stripe_images(client_id, row_counts[client_id])
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
            for _ in range(2):
                optimizer.zero_grad()
                logits = model(torch.tensor(data["x_train"][:, None], dtype=torch.float32))
                torch.nn.functional.cross_entropy(logits, torch.tensor(data["y_train"])).backward()
                optimizer.step()
        for module_a, module_b in zip(models["a"].modules(), models["b"].modules(), strict=True):
            if isinstance(module_a, torch.nn.Conv2d | torch.nn.Linear):
                for parameter_a, parameter_b in zip(module_a.parameters(), module_b.parameters(), strict=True):
                    parameter_a.data[:] = parameter_b.data[:] = 0.25 * parameter_a.data + 0.75 * parameter_b.data
    for client_id, model in models.items():
        stored_tensors = read_stored_model(processes.state_dir, client_id).tensors
        assert stored_tensors.keys() == model.state_dict().keys()
        for name, expected in model.state_dict().items():
            np.testing.assert_allclose(stored_tensors[name], expected, atol=2e-5, rtol=1e-4, err_msg=name)


def test_client_uploads_nothing_until_it_allows_shared_norm_and_plain_updates(tmp_path):
    port, task = find_free_port(), make_image_task(method={"name": "fedavg"}, rounds={"min_clients": 1, "count": 1})
    with Processes(tmp_path) as processes:
        coordinator = processes.serve(write_task(tmp_path, task), "--port", port)  # on the built-in broker
        coordinator.wait_for_output("connected to")
        join_arguments = ["a", write_stripe_images(tmp_path, "a"), "--broker", f"127.0.0.1:{port}"]
        assert "pass --share-norm" in processes.join(*join_arguments).assert_failure()
        coordinator.wait_for_output("a: the task shares BatchNorm state")
        assert processes.get_client_status("a")["bytes_up"] < 1000
        assert "pass --allow-plain-updates" in processes.join(*join_arguments, "--share-norm").assert_failure()
        coordinator.wait_for_output("a: the task exposes single updates")
        assert processes.get_client_status("a")["rounds_trained"] == 0
        processes.join(*join_arguments, "--share-norm", "--allow-plain-updates").assert_success()
        coordinator.assert_success()


def test_client_error_names_model_or_data_mismatch(tmp_path, mosquitto):
    (tmp_path / "net.py").write_text(MODEL_SOURCE)
    (tmp_path / "other.py").write_text(MODEL_SOURCE.replace("200", "100"))
    np.savez(tmp_path / "invalid.npz", **make_stripe_images("a") | {"y_train": np.full(40, 7)})
    valid_data = write_stripe_images(tmp_path, "a")
    with Processes(tmp_path) as processes:
        processes.serve(
            write_task(tmp_path, make_image_task(model={"name": "net.py:build"})), "--broker", mosquitto.url
        )
        for expected_error, data, model_arguments in [
            ("--model FILE.py:FUNCTION", valid_data, []),
            ("downsample.0.weight is float32[100, 7, 4, 4]", valid_data, ["--model", tmp_path / "other.py:build"]),
            ("does not exist", tmp_path / "missing", []),
            ("7", tmp_path / "invalid.npz", ["--model", tmp_path / "net.py:build"]),
        ]:
            client = processes.join("a", data, "--broker", mosquitto.url, *model_arguments)
            assert expected_error in client.assert_failure()
        assert "first run `edge-client join" in processes.start("fedbn-export", "--client-id", "a").assert_failure()


def test_serve_rejects_fedbn_when_model_has_no_batch_norm(tmp_path, mosquitto):
    with Processes(tmp_path) as processes:
        task_file = write_task(tmp_path, make_image_task(model={"norm": "group"}))
        assert "or choose fedavg" in processes.serve(task_file, "--broker", mosquitto.url).assert_failure()


def test_inspect_lists_shared_and_local_tensors(tmp_path):
    (tmp_path / "net.py").write_text(MODEL_SOURCE)
    task_file = write_task(tmp_path, make_image_task(model={"name": "net.py:build"}, method={"local_head": True}))
    with Processes(tmp_path) as processes:
        rows = json.loads(processes.start("fedbn-coordinator", "inspect", task_file, "--json").assert_success())
        assert sum(row["bytes"] for row in rows if row["shared"]) == 4 * (50 + 322 + 22_600)
        output = processes.start("fedbn-coordinator", "inspect", task_file).assert_success()
        assert "Shared: 6 tensors, 22,972 values" in output


def test_serve_help_and_status_do_not_import_torch(tmp_path, mosquitto):
    trace_options = {"env": {"PYTHONPROFILEIMPORTTIME": "1"}}
    with Processes(tmp_path) as processes:
        coordinator = processes.serve(write_task(tmp_path, make_image_task()), "--broker", mosquitto.url)
        coordinator.wait_for_output("connected to")
        assert "libtorch" not in str(psutil.Process(coordinator.child.pid).memory_maps())
        for program in ("fedbn-coordinator", "edge-client", "fedbn-export", "fedbn-predict", "fedbn-sim"):
            imports = processes.start(program, "--help", **trace_options).assert_success()
            assert "click" in imports
            assert not any(f" {module}\n" in imports for module in ("torch", "numpy", "pydantic"))
        for program, unexpected_modules in (("fedbn-coordinator", ["torch"]), ("edge-client", ["torch", "pydantic"])):
            status = processes.start(program, "status", **trace_options)
            status.wait()
            assert not any(f" {module}\n" in status.output for module in unexpected_modules)
