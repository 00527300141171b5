import json

from tests.support.boards import write_files
from tests.support.brokers import find_free_port
from tests.support.processes import Processes

SIGILL_SOURCE = """
import resource, signal
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.raise_signal(signal.SIGILL)
"""


def run_doctor(tmp_path, *arguments, **options):
    with Processes(tmp_path) as processes:
        process = processes.start("edge-client", "doctor", "--json", *arguments, **options)
        exit_status = process.wait()
    assert "Traceback" not in process.output
    results = [json.loads(line) for line in process.output.splitlines() if line.startswith("{")]
    assert all(list(result) == ["check", "level", "found", "remedy"] for result in results)
    return exit_status, {result["check"]: result for result in results}


def test_doctor_passes_when_environment_and_broker_work(tmp_path, mosquitto):
    exit_status, results = run_doctor(tmp_path, "--broker", mosquitto.url)
    assert exit_status == 0
    assert {results[check]["level"] for check in ("board", "torch", "onnxruntime", "clock", "broker")} == {"ok"}
    assert "round trip" in results["broker"]["found"]


def test_doctor_reports_every_problem_when_torch_crashes(tmp_path):
    module_directory = tmp_path / "modules"
    write_files(module_directory, **{"torch.py": SIGILL_SOURCE, "onnxruntime.py": "raise ImportError('no libcudnn')"})
    invalid_state_dir = module_directory / "torch.py/state"
    arguments = ["--broker", f"127.0.0.1:{find_free_port()}", "--timeout", "1", "--state-dir", invalid_state_dir]
    exit_status, results = run_doctor(tmp_path, *arguments, env={"PYTHONPATH": str(module_directory)})
    assert exit_status == 1
    failed_checks = {check for check, result in results.items() if result["level"] == "problem"}
    assert failed_checks == {"torch", "onnxruntime", "disk", "broker"}
    assert "illegal instruction" in results["torch"]["found"]
    assert "install 2.9.1" in results["torch"]["remedy"]
    assert "no libcudnn" in results["onnxruntime"]["found"]
