"""The report of `edge-client status`: the latest checkpoint's metadata, and the status file of the process."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from edge_client.state.metadata import ClientMetadata
from edge_client.state.paths import get_status_file, list_client_ids, list_run_names, list_store_directories
from fedbn.errors import FedbnError, suggest_choice
from fedbn.formatting import escape_control_characters, format_bytes
from fedbn.storage.checkpoints import CheckpointManager


class ProcessStatus(msgspec.Struct, kw_only=True):
    """The content of the status file, which a running client rewrites periodically."""

    format_version: Literal[1] = msgspec.field(name="version", default=1)
    state: str = "starting"
    waiting_for: str | None = None
    progress: float = 0
    board: str = ""
    temperature_c: float | None = None
    undervoltage: bool = False
    bytes_up: int = 0
    bytes_down: int = 0
    last_error: str | None = None


class ClientStatusReport(ProcessStatus, kw_only=True):
    """One line of `edge-client status --json`. The defaults describe a client that has no checkpoint."""

    client_id: str
    run_name: str = msgspec.field(name="run")
    is_running: bool = msgspec.field(name="running")
    store_directory: str | None = msgspec.field(name="store", default=None)
    run_id: str | None = None
    round_number: int = msgspec.field(name="round", default=0)
    round_count: int | None = msgspec.field(name="rounds_total", default=None)
    rounds_trained: int = 0
    new_sample_count: int = msgspec.field(name="new_samples", default=0)
    is_finished: bool = msgspec.field(name="finished", default=False)
    weights_fingerprint: str | None = msgspec.field(name="weights", default=None)
    metrics: dict[str, float] = msgspec.field(name="scores", default_factory=dict)
    uncovered_classes: list[str] = msgspec.field(default_factory=list)


def read_status_reports(state_dir: Path, client_id: str | None, run_name: str | None) -> list[ClientStatusReport]:
    """Return a report for each client and run in `state_dir`, filtered by `client_id` and `run_name` unless None."""
    client_ids = list_client_ids(state_dir)
    if client_ids and client_id is not None and client_id not in client_ids:
        raise FedbnError(f"{state_dir} contains no device named {client_id!r}: {suggest_choice(client_id, client_ids)}")
    reports = [
        _read_status_report(state_dir, stored_client_id, stored_run_name)
        for stored_client_id in client_ids
        for stored_run_name in list_run_names(state_dir, stored_client_id)
        if client_id in (None, stored_client_id) and run_name in (None, stored_run_name)
    ]
    if not reports:
        raise FedbnError(f"{state_dir} contains no matching run: run `edge-client join`, or pass --state-dir")
    return reports


def format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(
        f"{name.replace('_', ' ')} {value:.2f}%" if name.endswith("accuracy") else f"{name} {value:.4g}"
        for name, value in metrics.items()
    )


def format_status_lines(report: ClientStatusReport) -> Iterator[str]:
    round_text = f"{report.round_number} of {report.round_count}, {report.rounds_trained} trained here"
    temperature_text = "" if report.temperature_c is None else f", {report.temperature_c:.0f} °C"
    state_text = report.state + (f" {report.progress:.0%}" if report.progress else "")
    rows = {
        "state": state_text if report.is_running else "not running",
        "waiting for": report.waiting_for,
        "round": report.store_directory and ("finished, " if report.is_finished else "") + round_text,
        "metrics": format_metrics(report.metrics),
        "not scored": ", ".join(report.uncovered_classes),
        "new data": f"{report.new_sample_count:,} samples not learned by the fleet" * bool(report.new_sample_count),
        "board": f"{report.board}{temperature_text}{', undervoltage' * report.undervoltage}",
        "traffic": f"{format_bytes(report.bytes_up)} up, {format_bytes(report.bytes_down)} down since it last started",
        "last error": report.last_error,
        "store": report.store_directory or "nothing saved yet",
    }
    yield f"{report.client_id} in the run {report.run_name}"
    yield from (f"  {label:<12}{escape_control_characters(text)}" for label, text in rows.items() if text)


def _read_status_report(state_dir: Path, client_id: str, run_name: str) -> ClientStatusReport:
    status_file = get_status_file(state_dir, client_id, run_name)
    is_running = status_file.is_running()
    try:
        process_status = status_file.read(ProcessStatus)
    except (FileNotFoundError, ValueError):
        process_status = ProcessStatus()  # the status file is never fsynced, so a power failure can corrupt it
    if not is_running:
        process_status = msgspec.structs.replace(process_status, state="stopped", waiting_for=None, progress=0)
    report = ClientStatusReport(
        client_id=client_id, run_name=run_name, is_running=is_running, **msgspec.structs.asdict(process_status)
    )
    store_directories = list_store_directories(state_dir, client_id, run_name)
    checkpoint = CheckpointManager(store_directories[0]).load() if store_directories else None
    if checkpoint is None:
        return report
    metadata = msgspec.convert(checkpoint[1], ClientMetadata)
    return msgspec.structs.replace(
        report,
        store_directory=str(store_directories[0]),
        run_id=metadata.run_id,
        round_number=metadata.version,
        round_count=metadata.round_count,
        rounds_trained=metadata.rounds_trained,
        new_sample_count=metadata.new_sample_count,
        is_finished=bool(metadata.final_part),
        weights_fingerprint=metadata.weights_fingerprint,
        metrics=metadata.metrics,
        uncovered_classes=metadata.uncovered_classes,
    )
