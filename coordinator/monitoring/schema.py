"""The status records of a run. Times are durations, not timestamps, because the wall clock can jump."""

from typing import Literal

from msgspec import Struct, field

ClientPhase = Literal[
    "loading", "syncing", "idle", "training", "uploading", "answered", "failed", "finishing", "done", "silent"
]


class ClientStatus(Struct, frozen=True, kw_only=True):
    """`board` and the keys of `metrics` are untrusted client input: escape them for display."""

    client_id: str
    state: ClientPhase
    progress: float  # of the local training or the upload, from 0 to 1
    board: str
    temperature_c: float | None
    undervoltage: bool
    sample_count: int = field(name="samples")
    metrics: dict[str, float] = field(name="scores")
    bytes_up: int
    bytes_down: int
    last_error: str | None
    last_seen_age_s: float = field(name="heard_ago_s")
    outlier_warning: str | None = None  # set while the client's metric is much worse than the fleet's


class RunStatus(Struct, frozen=True, kw_only=True):
    """`run_remaining_s` is estimated from recent rounds. While `broker_error` is set, the other fields are stale."""

    name: str
    run_id: str
    method: str
    rounds_done: int
    rounds_total: int
    quorum: int
    update_count: int = field(name="answered")
    pending_ids: list[str] = field(name="awaiting")
    deadline_remaining_s: float | None = field(name="deadline_left_s")
    run_remaining_s: float | None = field(name="run_left_s")
    clients: list[ClientStatus] = field(name="devices")
    broker_error: str | None = field(name="broker_problem")

    @property
    def is_finished(self) -> bool:
        return self.rounds_done >= self.rounds_total
