"""Write the compatibility fixtures with an installed release. Existing fixtures must never be regenerated.

    python tests/compatibility/write_fixtures.py RELEASE_BIN_DIRECTORY tests/compatibility/release_COMMIT

Only documented commands are used. Their output is recorded in `expected.json`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

BIN = Path(sys.argv[1]).absolute()
PORT = "18831"
CLASSES = 'classes = ["low", "high"]'
TABLE = 'kind = "table"\nfeatures = ["x", "y", "color"]\ncategories.color = ["red", "blue"]'
# For each run: the [data] table, the model, the data file's suffix, and the export options by file name.
RUNS = {
    "table": (f"{TABLE}\n{CLASSES}", "mlp", "table.csv", {"table": [], "table-int8": ["--precision", "int8"]}),
    "regression": (f'{TABLE}\ntargets = ["sum"]\nranges.sum = [-4, 4]', "mlp", "table.csv", {"regression": []}),
    "series": (f'kind = "series"\nshape = [1, 32]\n{CLASSES}', "cnn-1d", "series.npz", {"online": ["--bn", "online"]}),
    "image": (f'kind = "image"\nshape = [3, 8, 8]\n{CLASSES}', "cnn-small", "image.npz", {"image": []}),
    "text": (f'kind = "text"\nshape = [8]\nbuckets = 64\n{CLASSES}', "transformer", "text.csv", {"text": []}),
    "words": ('kind = "text"\nshape = [4]\nvocabulary = ["is", "low", "high"]', "lstm", "text.csv", {"words": []}),
}
RUNS_WITH_STORE = ("table", "series", "image")


def write_data(name, seed, sample_count, gain=1):
    rng = np.random.default_rng(seed)
    labels = np.arange(sample_count) % 2
    class_names = np.array(["low", "high"])[labels]
    features = rng.normal(2 * labels[:, None] - 1, 0.4, (sample_count, 2))
    colors = rng.choice(["red", "blue"], sample_count)
    rows = [
        f"{x:.3f},{y:.3f},{c},{x + y:.3f},{n}\n" for (x, y), c, n in zip(features, colors, class_names, strict=True)
    ]
    Path(f"data/{name}-table.csv").write_text("".join(["x,y,color,sum,label\n", *rows]))
    subjects = rng.choice(["Pressure", "The level", "Température", "水位", "น้ำ"], sample_count)
    rows = [f"{subject} is {label},{label}\n" for subject, label in zip(subjects, class_names, strict=True)]
    Path(f"data/{name}-text.csv").write_text("".join(["text,label\n", *rows]))
    phases = np.arange(32) * (0.3 + labels[:, None, None]) + rng.uniform(0, 6, (sample_count, 1, 1))
    np.savez_compressed(f"data/{name}-series.npz", x_train=(gain * np.sin(phases)).astype(np.float16), y_train=labels)
    images = rng.integers(0, 4, (sample_count, 8, 8, 3), np.uint8) * 16
    images[labels == 0, 5:] += 150
    images[labels == 1, :3] += 150
    np.savez_compressed(f"data/{name}-image.npz", x_train=images, y_train=labels)


def run_command(program, *arguments):
    return subprocess.check_output([BIN / program, *arguments], text=True)


def run_json_command(program, *arguments):
    return [json.loads(line) for line in run_command(program, *arguments, "--json").splitlines()]


def run_fleet(name, data_table, model, suffix, round_count, kill_after_round=None):
    task = f'name = "{name}"\n[data]\n{data_table}\n[model]\nname = "{model}"\n[rounds]\ncount = {round_count}\n'
    Path(f"tasks/{name}.toml").write_text(task)
    os.environ["FEDBN_STATE_DIR"] = f"state/{name}"
    command = [BIN / "fedbn-coordinator", "serve", f"tasks/{name}.toml", "--port", PORT]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True)]
    for client_id in "ab":
        options = ["--client-id", client_id, "--run", name, "--data", f"data/{client_id}-{suffix}", "--timeout", "120"]
        processes.append(subprocess.Popen([BIN / "edge-client", "join", "--broker", f"127.0.0.1:{PORT}", *options]))
    for line in processes[0].stderr:
        if f"round {kill_after_round}/" in line:
            for process in processes:
                process.kill()
            break
    for process in processes:
        assert process.wait() == 0 or kill_after_round


def record_reports():
    return {
        "coordinator_status": run_json_command("fedbn-coordinator", "status")[0],
        "client_statuses": run_json_command("edge-client", "status"),
        "history": run_command("fedbn-coordinator", "history"),
        "history_by_device": run_command("fedbn-coordinator", "history", "--by-device"),
    }


def write_fixtures():
    for directory in ("data", "tasks", "onnx"):
        Path(directory).mkdir()
    write_data("a", 1, 80)
    write_data("b", 2, 60)
    write_data("new", 3, 6)
    write_data("shifted", 4, 200, gain=4)
    expected = {"predictions": {}, "reports": {}}
    for name, (data_table, model, suffix, exports) in RUNS.items():
        run_fleet(name, data_table, model, suffix, round_count=4)
        for file_name, options in exports.items():
            run_command("fedbn-export", "--client-id", "a", "-o", f"onnx/{file_name}.onnx", *options)
            predictions = run_json_command("fedbn-predict", f"onnx/{file_name}.onnx", f"data/new-{suffix}")
            expected["predictions"][file_name] = {"input": f"data/new-{suffix}", "outputs": predictions}
        if name == "table":
            expected["reports"][name] = record_reports()
        elif name in RUNS_WITH_STORE:
            shutil.rmtree(f"state/{name}/coordinator")
            shutil.rmtree(f"state/{name}/devices/b")
        else:
            shutil.rmtree(f"state/{name}")
    run_fleet("killed", *RUNS["table"][:3], round_count=20, kill_after_round=10)
    expected["reports"]["killed"] = record_reports()

    os.environ["FEDBN_STATE_DIR"] = "state/adapted"
    run_command("fedbn-predict", "onnx/online.onnx", "data/shifted-series.npz")
    shutil.copytree("state/adapted", "state/scratch")
    os.environ["FEDBN_STATE_DIR"] = "state/scratch"
    expected["adapted_predictions"] = run_json_command("fedbn-predict", "onnx/online.onnx", "data/shifted-series.npz")
    del expected["adapted_predictions"][6:]

    run_command("fedbn-coordinator", "provision", "--host", "127.0.0.1", "--out", "fleet", "pi-1", "pi-2", "pi-3")
    run_command("fedbn-coordinator", "provision", "--out", "fleet", "--revoke", "pi-3")
    for path in Path("fleet").rglob("*"):
        if path.suffix in (".key", ".crt", ".crl"):
            path.unlink()
    for path in (Path("fleet/mosquitto.conf"), Path("fleet/authority/ledger.json")):
        path.write_text(path.read_text().replace(str(Path("fleet").resolve()), "FLEET_DIRECTORY"))
    Path("expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    output_directory = Path(sys.argv[2]).absolute()
    with tempfile.TemporaryDirectory(prefix="fedbn-fixtures-") as working_directory:
        os.chdir(working_directory)
        write_fixtures()
        unused = ("cache", "scratch", "lock", "*.lock", "*-shm", "shifted-[it]*", "b-image.npz", "[ab]-text.csv")
        shutil.copytree(working_directory, output_directory, ignore=shutil.ignore_patterns(*unused))
