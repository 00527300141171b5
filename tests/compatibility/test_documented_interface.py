"""The Python names, commands, options and keys that the documentation of release 62f07ee shows."""

import inspect
import re

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from coordinator import serve
from coordinator.embedded_broker import embedded_broker
from edge_client import join
from export import Predictor, export_model
from fedbn.broker.settings import BrokerSettings
from fedbn.errors import FedbnError
from fedbn.task import parse_task

BROKER_OPTIONS = "broker credentials ca-file cert-file key-file username password-file keepalive"
COMMAND_OPTIONS = {
    "fedbn-coordinator serve": f"{BROKER_OPTIONS} init new stay http port state-dir",
    "fedbn-coordinator init": "data output kind label target window run",
    "fedbn-coordinator inspect": "json",
    "fedbn-coordinator status": "run all json state-dir",
    "fedbn-coordinator history": "run by-device state-dir",
    "fedbn-coordinator provision": "host port out revoke",
    "edge-client join": f"{BROKER_OPTIONS} data client-id run model profile share-norm timeout follow "
    "on-finish state-dir",
    "edge-client status": "client-id run json state-dir",
    "edge-client doctor": f"{BROKER_OPTIONS} client-id run profile timeout json state-dir",
    "fedbn-export": "client-id output bn precision profile run data model state-dir",
    "fedbn-predict": "json top reset threads state-dir",
    "fedbn-sim demo": "out rounds seed",
    "fedbn-sim compare": "methods seeds train-rows validation partition clients own-test score model init jobs ray "
    "report no-report json",
}
PARAMETERS = {
    serve: "task broker model init state_dir new stay http port",
    join: "broker data client_id run model profile share_norm timeout state_dir follow on_finish",
    export_model: "client_id output state_dir run bn precision profile data model",
    Predictor: "path state_dir threads providers",
    BrokerSettings: "urls credentials ca_file cert_file key_file username password keepalive_s",
    embedded_broker: "port",
}
IMAGE_DATA = {"kind": "image", "shape": [3, 28, 28], "classes": ["cat", "dog"], "test_fraction": 0.1}
DATA_BY_MODEL = {
    **dict.fromkeys(["cnn-small", "fedbn-digits", "resnet18", "mobilenet-v2", "vgg11", "alexnet"], IMAGE_DATA),
    **dict.fromkeys(["custom", "net.py:build"], IMAGE_DATA),
    "cnn-1d": {"kind": "series", "shape": [1, 64], "features": ["x"], "classes": ["a", "b"], "stride": 8}
    | {"label": "state", "split": "part", "recording": "take"},
    "mlp": {"kind": "table", "features": ["x"], "categories": {"x": ["u"]}, "targets": ["y"], "ranges": {"y": [0, 9]}},
    "transformer": {"kind": "text", "classes": ["a", "b"], "text": "review", "buckets": 64},
    "lstm": {"kind": "text", "vocabulary": ["a", "b"]},
}
METHOD_OPTIONS = {
    **{name: {} for name in ("fedbn", "fedavg", "local", "fedprox", "silobn", "static-bn", "fedper", "fbn")},
    "fixbn": {"freeze_after": 0.3},
    "fedrep": {"head_passes": 3},
    "partialfed": {"keep": ["body"]},
    "fbn-robust": {"rule": "trimmed-mean", "nnm": False, "faulty_share": 0.1},
    "fedwon": {"clipping": 0.1},
}
COMMON_TABLES = {
    "method": {"local_head": True, "proximal_mu": 0.1, "finetune_epochs": 1, "recalibrate": True}
    | {"server_momentum": 0.1, "server_whitening": 0.1, "server_lr": 0.5},
    "rounds": {"count": 3, "min_clients": 3, "clients_per_round": 4, "deadline_s": 9, "silence_s": 5, "max_samples": 7},
    "train": {"epochs": 2, "min_steps": 3, "max_steps": 9, "batch_size": 4, "optimizer": "adam", "lr": 0.1}
    | {"norm_lr_scale": 2, "head_lr_scale": 2, "momentum": 0.5, "weight_decay": 0.1, "schedule": "constant"}
    | {"clip_norm": 1, "label_smoothing": 0.1, "balance": 0.5, "refit": 0, "precision": "mixed"}
    | {"augment": ["warp", "light", "restyle", "flip"]},
    "wire": {"codec": "lossless"},
}
PROFILE = """
extends = "raspberry-pi-4"
max_threads = 1
memory_budget_mib = 4000
training_device = "cpu"
training_precision = "fp32"
providers = ["CPUExecutionProvider"]
opset = 18
ir_version = 8
thermal_zones = ["cpu-thermal"]
pause_at_c = 95
resume_at_c = 90
"""


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_command_accepts_released_options_and_variables(processes, command):
    help_text = processes.start(*command.split(), "--help").assert_success()
    options = COMMAND_OPTIONS[command].split()
    assert set(options) <= set(re.findall(r"--([a-z-]+)", help_text))
    assert {f"FEDBN_{name.upper().replace('-', '_')}" for name in options} <= set(re.findall(r"FEDBN_\w+", help_text))


@pytest.mark.parametrize("function", PARAMETERS, ids=lambda function: function.__name__)
def test_function_accepts_released_parameters(function):
    parameter_names = PARAMETERS[function].split()
    actual = list(inspect.signature(function).parameters)
    assert actual[0] == parameter_names[0]
    assert set(parameter_names) <= set(actual)


@pytest.mark.parametrize("model_name", DATA_BY_MODEL)
def test_parse_task_keeps_released_data_keys(model_name):
    task = parse_task({"name": "run", "seed": 1, "data": DATA_BY_MODEL[model_name], "model": {"name": model_name}})
    for key, value in DATA_BY_MODEL[model_name].items():
        assert getattr(task.data, key) == ({"y": (0, 9)} if key == "ranges" else value)


@pytest.mark.parametrize("method_name", METHOD_OPTIONS)
def test_parse_task_keeps_released_method_and_training_keys(method_name):
    tables = COMMON_TABLES | {"data": IMAGE_DATA, "model": {"name": "cnn-small", "norm": "group"}}
    tables["method"] = COMMON_TABLES["method"] | METHOD_OPTIONS[method_name] | {"name": method_name}
    actual = parse_task(tables).model_dump(mode="json")
    assert {name: {key: actual[name][key] for key in table} for name, table in tables.items()} == tables


def test_parse_task_raises_fedbn_error_when_key_is_unknown():
    with pytest.raises(FedbnError, match="shap"):
        parse_task({"data": IMAGE_DATA | {"shap": []}, "model": {"name": "cnn-small"}})


def test_predictor_has_released_methods_and_attributes(release_directory):
    image = np.load("data/new-image.npz")["x_train"][1]
    Image.fromarray(image).save("frame.png")
    with Predictor("onnx/image.onnx", state_dir="state") as predictor:
        predictions = [predictor.predict(sample) for sample in (image, Image.fromarray(image), "frame.png")]
        predictions += [*predictor.predict_path("frame.png"), *predictor.predict_lines(["frame.png\n"])]
        logits = predictor.logits(image.transpose(2, 0, 1)[None].astype(np.float32))
        predictor.reset()
    expected_score = pytest.approx(torch.tensor(logits).softmax(1)[0, 1].item())
    actual = [(prediction.label, prediction.score, prediction.top(1), prediction.drift) for prediction in predictions]
    assert actual == [("high", expected_score, {"high": expected_score}, None)] * 5
    assert Predictor("onnx/table.onnx").predict({"x": -1, "y": None, "color": "red"}).label == "low"
    assert Predictor("onnx/text.onnx").predict("Pressure is high").label == "high"


class ModelWithHooks(nn.Sequential):
    def __init__(self, task):
        super().__init__(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, len(task.data.classes)))
        self.register_buffer("sample_count", torch.zeros(()))

    def fit_local(self, batches):
        self.sample_count.fill_(sum(map(len, batches)))

    def loss(self, outputs, targets):
        return nn.functional.cross_entropy(outputs, targets)

    def metric(self, outputs, targets):
        return self.sample_count


def test_python_api_runs_custom_model_with_hooks_and_profile(release_directory, processes, mosquitto):
    (release_directory / "box.toml").write_text(PROFILE)
    (release_directory / "net.py").write_text(
        f"import torch\nfrom torch import nn\n{inspect.getsource(ModelWithHooks)}\nbuild = ModelWithHooks\n"
    )
    task_file = release_directory / "tasks/table.toml"
    task_file.write_text(task_file.read_text().replace('"mlp"', '"../net.py:build"'))
    coordinator = processes.serve(task_file, "--broker", mosquitto.url)
    processes.join("b", "data/b-table.csv", "--broker", mosquitto.url, "--run", "table", "--model", "net.py:build")
    options = {"model": "net.py:build", "profile": "box.toml", "state_dir": "new-state", "run": "table"}
    metrics = join(BrokerSettings(urls=(mosquitto.url,)), "data/a-table.csv", client_id="a", timeout=120, **options)
    coordinator.assert_success()
    assert (metrics["accuracy"], metrics["metric"]) == (100, 64)
    assert Predictor(export_model("a", **options).path).predict({"x": 1, "y": 1, "color": "red"}).label == "high"
