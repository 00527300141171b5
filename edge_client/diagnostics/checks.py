"""The checks of `edge-client doctor`. Each yields `CheckResult` records, with a remedy for every problem."""

import os
import platform
import queue
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec

from edge_client.diagnostics.probe import ProbeResult
from fedbn.broker import topics
from fedbn.broker.connection import Connection
from fedbn.broker.events import Connected, Disconnected, Event, Received
from fedbn.broker.settings import BrokerSettings
from fedbn.errors import FedbnError, require_modules
from firmware_profiles.detect import detect_jetpack_version, read_device_tree_property
from firmware_profiles.governor import ThermalGovernor
from firmware_profiles.profile import Profile

_CPU_PROVIDER = "CPUExecutionProvider"
_PROBE_TIMEOUT_S = 300  # importing torch from an SD card is slow
_MIN_MEMORY_MIB = 300
_MIN_DISK_MIB = 500
_ECHO_INTERVAL_S = 0.5
_CLOCK_TOLERANCE_S = 86_400
_ILLEGAL_INSTRUCTION_REMEDIES = {
    "torch": "torch 2.4.0 and 2.10.0 do not run on ARMv8.0 boards (Pi 3, Pi 4, Zero 2 W, Jetson Nano): "
    "install 2.9.1, or a CPU build of 2.11 or newer",
    "onnxruntime": "install a build for this board's CPU",
}


class CheckResult(msgspec.Struct, frozen=True):
    """One line of `edge-client doctor --json`."""

    check: str
    level: Literal["ok", "warning", "problem", "skipped"]
    message: str = msgspec.field(name="found")
    remedy: str = ""


def check_board(governor: ThermalGovernor) -> Iterator[CheckResult]:
    profile, jetpack_version = governor.profile, detect_jetpack_version()
    board_name = read_device_tree_property("model") or platform.machine()
    if jetpack_version:
        board_name += f" with JetPack {jetpack_version}"
    yield CheckResult("board", "ok", f"{board_name}, profile {profile.name}, {profile.thread_count} thread(s)")
    if sys.maxsize < 2**32:
        yield CheckResult("board", "problem", "Python is 32-bit, but torch requires 64-bit", "install a 64-bit system")
    memory_mib = governor.get_available_bytes() >> 20
    if memory_mib < _MIN_MEMORY_MIB:
        remedy = "stop other programs, or raise the profile's memory_budget_mib"
        yield CheckResult("memory", "warning", f"only {memory_mib} MiB for training", remedy)
    else:
        yield CheckResult("memory", "ok", f"{memory_mib} MiB for training")
    temperature_c = governor.read_temperature_c()
    if temperature_c is None:
        yield CheckResult("heat", "skipped", "no thermal zone of the profile is readable, so training never pauses")
    elif governor.is_hot():
        remedy = "add a heat sink or a fan"
        yield CheckResult("heat", "warning", f"{temperature_c:.0f} °C, so training would pause", remedy)
    else:
        yield CheckResult("heat", "ok", f"{temperature_c:.0f} °C")
    if governor.has_undervoltage():
        remedy = "use a power supply with a higher current rating, and a short cable"
        yield CheckResult("power", "problem", "the supply voltage is too low", remedy)


def check_torch(profile: Profile) -> Iterator[CheckResult]:
    result = _run_probe("torch", ["torch"])
    if isinstance(result, CheckResult):
        yield result
    elif result.numpy_error:
        remedy = "this build of torch requires NumPy 1: run pip install 'numpy<2'"
        yield CheckResult("torch", "problem", f"{result.version} cannot use {result.numpy_error}", remedy)
    elif profile.training_device == "cuda" and not result.has_cuda:
        remedy = "install NVIDIA's build of torch for this JetPack, and add this user to the groups video and render"
        yield CheckResult("torch", "warning", f"{result.version} detects no GPU, so training will use the CPU", remedy)
    else:
        devices = "the GPU and the CPU" if result.has_cuda else "the CPU"
        yield CheckResult("torch", "ok", f"{result.version} trains on {devices}")


def check_onnxruntime(profile: Profile) -> Iterator[CheckResult]:
    """Run a model on each provider of `profile`. Only a CPU provider that fails prevents prediction."""
    providers = list(dict.fromkeys([*profile.providers, _CPU_PROVIDER]))
    result = _run_probe("onnxruntime", ["onnxruntime", "onnx"], str(profile.opset), str(profile.ir_version), *providers)
    if isinstance(result, CheckResult):
        yield result
        return
    model_format = f"opset {profile.opset}, IR {profile.ir_version}"
    if cpu_error := result.provider_errors[_CPU_PROVIDER]:
        remedy = "upgrade onnxruntime, or lower opset and ir_version in a custom profile"
        yield CheckResult("onnxruntime", "problem", f"{result.version} cannot run {model_format}: {cpu_error}", remedy)
        return
    working_providers = [name for name, error in result.provider_errors.items() if not error]
    message = f"{result.version} runs {model_format} on {', '.join(working_providers)}"
    # A profile that does not require a GPU lists GPU providers only as a preference.
    expected_providers = providers if profile.training_device == "cuda" else result.provider_errors
    failures = [
        f"{name} ({result.provider_errors.get(name, 'not installed')})"
        for name in expected_providers
        if name not in working_providers
    ]
    if failures:
        remedy = (
            "install CUDA, cuDNN, TensorRT and an onnxruntime-gpu that match; on a Jetson, NVIDIA's for this JetPack"
        )
        yield CheckResult("onnxruntime", "warning", f"{message}, but not on {', '.join(failures)}", remedy)
    else:
        yield CheckResult("onnxruntime", "ok", message)


def check_disk(state_dir: Path) -> Iterator[CheckResult]:
    """Write a temporary file in `state_dir`, or in its nearest existing ancestor, and report the free space."""
    try:
        existing_directory = next(path for path in (state_dir, *state_dir.absolute().parents) if path.exists())
        with tempfile.TemporaryFile(dir=existing_directory, buffering=0) as file:
            file.write(bytes(4096))
            os.fsync(file.fileno())
    except OSError as error:
        remedy = "free some space, fix the directory's permissions, or pass another --state-dir"
        yield CheckResult("disk", "problem", f"cannot write in {state_dir}: {error.strerror}", remedy)
        return
    free_mib = shutil.disk_usage(existing_directory).free >> 20
    if free_mib < _MIN_DISK_MIB:
        yield CheckResult("disk", "warning", f"only {free_mib} MiB free for {state_dir}", "free some space")
    else:
        yield CheckResult("disk", "ok", f"{free_mib} MiB free for {state_dir}")


def check_clock(now: float) -> Iterator[CheckResult]:
    """Report a problem if the Unix time `now` precedes this file's installation, as on a board without an RTC."""
    formatted_time = f"{datetime.fromtimestamp(now).astimezone():%Y-%m-%d %H:%M %Z}"
    if now < Path(__file__).stat().st_mtime - _CLOCK_TOLERANCE_S:
        remedy = "TLS will reject certificates as not yet valid: run 'sudo timedatectl set-ntp true', or set the date"
        yield CheckResult("clock", "problem", f"{formatted_time} is before this program was installed", remedy)
    else:
        yield CheckResult("clock", "ok", formatted_time)


def check_broker(broker: BrokerSettings, run_name: str, client_id: str, timeout_s: float) -> Iterator[CheckResult]:
    if not broker.urls:
        yield CheckResult("broker", "skipped", "no broker is configured", "pass --broker or --credentials to test one")
        return
    try:
        url, latency_s = _measure_round_trip(broker, topics.get_echo_topic(run_name, client_id), client_id, timeout_s)
    except FedbnError as error:
        yield CheckResult("broker", "problem", str(error))  # the message includes the remedy
    else:
        yield CheckResult("broker", "ok", f"a round trip through {url} took {1000 * latency_s:.1f} ms")


def _measure_round_trip(broker: BrokerSettings, topic: str, client_id: str, timeout_s: float) -> tuple[str, float]:
    """Publish to `topic` until a message returns, and return the broker's URL and the latency in seconds."""
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    sent_at_by_token: dict[bytes, float] = {}
    url = ""
    error_message = f"no reply in {timeout_s:g} s: check the broker's address and the firewall"
    deadline = time.monotonic() + timeout_s
    with Connection(broker, client_id, [topic], events.put) as connection:
        while time.monotonic() < deadline:
            # Publish repeatedly, because some brokers activate a subscription only some time after granting it.
            if url:
                token = secrets.token_bytes(8)
                sent_at_by_token[token] = time.monotonic()
                connection.publish(topic, token)
            try:
                event = events.get(timeout=_ECHO_INTERVAL_S)
            except queue.Empty:
                continue
            if isinstance(event, Received) and event.payload in sent_at_by_token:
                return url, time.monotonic() - sent_at_by_token[event.payload]
            if isinstance(event, Connected):
                url = event.url
                error_message = (
                    f"{url} delivered no message on {topic}: check --client-id, --run and that its ACL allows the topic"
                )
            elif isinstance(event, Disconnected):
                url, error_message = "", event.reason
                if not event.is_transient:
                    break
    raise FedbnError(error_message)


def _run_probe(library: str, required_modules: list[str], *arguments: str) -> ProbeResult | CheckResult:
    """Probe `library` in a subprocess. Returns a `CheckResult` that describes the failure if the probe fails."""
    try:
        require_modules("train", *required_modules)
        command = [sys.executable, "-m", ProbeResult.__module__, library, *arguments]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PROBE_TIMEOUT_S)
    except FedbnError as error:
        return CheckResult(library, "problem", "not installed", str(error))
    except subprocess.TimeoutExpired:
        remedy = "check for swapping, or reinstall it"
        return CheckResult(library, "problem", f"timed out after {_PROBE_TIMEOUT_S} s", remedy)
    if process.returncode == 0:
        return msgspec.json.decode(process.stdout.splitlines()[-1], type=ProbeResult)
    if process.returncode == -signal.SIGILL:
        remedy = _ILLEGAL_INSTRUCTION_REMEDIES[library]
        return CheckResult(library, "problem", "crashed with an illegal instruction", remedy)
    if process.returncode == -signal.SIGKILL:
        return CheckResult(library, "problem", "was killed, probably out of memory", "free some memory, or add swap")
    cause = process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
    return CheckResult(library, "problem", f"failed: {cause}", "reinstall it")
