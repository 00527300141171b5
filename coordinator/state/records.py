"""The record of a committed round, which is stored in the checkpoint and in the history."""

import msgspec
from msgspec import field


class ClientRoundRecord(msgspec.Struct, frozen=True):
    """One client's aggregated update in one round."""

    client_id: str
    sample_count: int = field(name="samples")
    weight: float
    metrics: dict[str, float] = field(name="scores")  # includes `loss`
    bytes_up: int
    bytes_down: int
    note: str | None = None  # describes the clipping, if any was applied


class RoundRecord(msgspec.Struct, frozen=True):
    """`bytes_up` and `bytes_down` total the message payloads of all clients since the previous commit."""

    round_number: int = field(name="round")
    duration_s: float
    bytes_up: int
    bytes_down: int
    client_records: list[ClientRoundRecord] = field(name="contributions")
