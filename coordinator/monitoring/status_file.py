"""The JSON forms of `RunStatus`, and the status file through which other processes read it."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from coordinator.monitoring.schema import RunStatus
from fedbn.errors import FedbnError
from fedbn.storage.status_file import StatusFile

FORMAT_VERSION = 1


class StatusDocument(RunStatus, frozen=True, kw_only=True):
    """The body of `/status.json`."""

    version: int
    finished: bool


class _StoredStatus(StatusDocument, frozen=True, kw_only=True):
    """The content of the status file."""

    monotonic_s: float


class _CommandOutput(StatusDocument, frozen=True, kw_only=True):
    """The output of `status --json`."""

    running: bool
    age_s: float | None


class _FormatHeader(msgspec.Struct):
    version: int


Document = TypeVar("Document", bound=StatusDocument)


@dataclass(frozen=True)
class StatusReport:
    status: RunStatus
    is_running: bool
    age_s: float | None  # `None` after the coordinator exits, because a reboot resets the monotonic clock

    def to_json(self) -> str:
        document = build_document(_CommandOutput, self.status, running=self.is_running, age_s=self.age_s)
        return msgspec.json.encode(document).decode()


def get_status_file(run_directory: Path) -> StatusFile:
    return StatusFile(run_directory / "status.json")


def build_document(document_type: type[Document], status: RunStatus, **extra_fields: Any) -> Document:
    return document_type(
        **msgspec.structs.asdict(status), version=FORMAT_VERSION, finished=status.is_finished, **extra_fields
    )


def write_status(run_directory: Path, status: RunStatus) -> None:
    get_status_file(run_directory).write(build_document(_StoredStatus, status, monotonic_s=time.monotonic()))


def read_status(run_directory: Path) -> StatusReport:
    status_file = get_status_file(run_directory)
    is_running = status_file.is_running()
    try:
        if (version := status_file.read(_FormatHeader).version) != FORMAT_VERSION:
            raise FedbnError(f"{status_file.path} has format {version}, expected {FORMAT_VERSION}: upgrade fedbn-edge")
        stored_status = status_file.read(_StoredStatus)
    except (FileNotFoundError, ValueError, msgspec.DecodeError) as error:
        if is_running:
            raise FedbnError("the coordinator is running but has written no status yet: try again") from error
        raise FedbnError(
            f"the coordinator is not running, and {status_file.path} is missing or corrupt: "
            "'fedbn-coordinator serve' resumes the run"
        ) from error
    status = RunStatus(**{name: getattr(stored_status, name) for name in RunStatus.__struct_fields__})
    age_s = max(0, time.monotonic() - stored_status.monotonic_s) if is_running else None
    return StatusReport(status, is_running, age_s)
