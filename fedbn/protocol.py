"""Message schemas and their encoding: one version byte followed by a MessagePack map.

A client publishes its `Status` periodically, and the coordinator replies to each with a `Directive`. Both carry the
sender's full state, so any message may be lost, duplicated or reordered. `Pull` and `Chunk` transfer blobs.
A field's key on the wire is its `field(name=...)` if it has one, and its attribute name otherwise. The fields
of almost every message have keys of one letter, since a round has about twenty messages for each client.
"""

from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, field

from fedbn.limits import MAX_MESSAGE_BYTES, MAX_MODEL_BYTES

PROTOCOL_VERSION = 2
CHUNK_BYTES = 60_000
MAX_SPANS = 32
MAX_NOTE_LENGTH = 400

Token = Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,32}\Z")]
Count = Annotated[int, Meta(ge=0, le=2**53)]
PositiveCount = Annotated[int, Meta(ge=1, le=2**53)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Metrics = Annotated[
    dict[Annotated[str, Meta(pattern=r"\A[a-z0-9_]{1,32}\Z")], Annotated[float, Meta(ge=-1e38, le=1e38)]],
    Meta(max_length=12),
]
Span = tuple[Count, Annotated[int, Meta(ge=1, le=CHUNK_BYTES)]]  # offset and length in bytes
Activity = Literal["loading", "syncing", "idle", "training", "finishing", "done", "left"]

# An exception message can contain training data, so a client sends only these codes.
ErrorCode = Literal["share_norm", "plain_updates", "privacy", "model", "data", "training", "diverged", "memory", "disk"]
ERROR_DESCRIPTIONS: dict[ErrorCode, str] = {
    "share_norm": "the task shares BatchNorm state, but the device was started without --share-norm",
    "plain_updates": "the task exposes single updates, but the device was started without --allow-plain-updates",
    "privacy": "its privacy budget is spent, or the task does not give the guarantee that it requires",
    "model": "its model is missing or differs from the coordinator's",
    "data": "its data cannot be used",
    "training": "training raised an error",
    "diverged": "training produced NaN or infinite values; lower train.lr",
    "memory": "it ran out of memory",
    "disk": "it cannot use its store; the disk may be full",
}


class _WireStruct(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    pass


class BlobDescriptor(_WireStruct, frozen=True, kw_only=True):
    """The checksum and size in bytes of a blob that the receiver can pull."""

    sha256: Annotated[bytes, Meta(min_length=32, max_length=32)]
    size: Annotated[int, Meta(ge=1, le=2 * MAX_MODEL_BYTES)]

    @property
    def key(self) -> str:
        return self.sha256[:8].hex()


class Update(_WireStruct, frozen=True, kw_only=True):
    """The result of one local round. `base_fingerprint` identifies its starting weights, and therefore its round.

    With secure aggregation, `descriptor` offers the client's reply to the request with `request_key`.
    """

    descriptor: BlobDescriptor = field(name="offer")
    base_fingerprint: Token = field(name="base")
    sample_count: PositiveCount = field(name="samples")
    step_count: PositiveCount = field(name="steps")
    metrics: Metrics = field(default_factory=dict, name="scores")
    request_key: Token = field(default="", name="request")


class DownloadDescriptor(_WireStruct, frozen=True, kw_only=True):
    """The next blob that a client needs. A delta (`kind="difference"`) applies only to `base_fingerprint`.

    A "basis" is the latest delta, for a client that already has its result. A "request" belongs to secure aggregation.
    """

    kind: Literal["manifest", "frozen", "snapshot", "difference", "basis", "request"]
    descriptor: BlobDescriptor = field(name="offer")
    version: Count = 0
    base_fingerprint: Token = field(default="", name="base")
    result_fingerprint: Token = field(default="", name="result")


class _Message(_WireStruct, frozen=True, kw_only=True, tag_field="is"):
    run_id: Token = field(name="r")
    nonce: Token = field(name="n")  # unique to the sending process


class Beacon(_Message, frozen=True, kw_only=True, tag=0):
    """A coordinator's broadcast. If two serve one run, the one with the greater `uptime_s` sets `evicted_nonce`."""

    uptime_s: Seconds
    evicted_nonce: Token = field(default="", name="evicts")


class Status(_Message, frozen=True, kw_only=True, tag=1):
    """A client's current state."""

    sequence: Count = field(name="s")
    activity: Activity = field(name="a")
    manifest_key: Token = field(default="", name="m")
    needs_frozen: bool = False  # the client has the manifest, but not the frozen tensors that it names
    needs_basis: bool = False  # it needs the delta that produced its weights, to encode its update
    weights_fingerprint: Token = field(default="", name="w")
    update: Update | None = None
    # The encoded update, in the first status that describes it, if it fits in one chunk.
    inline_payload: bytes = field(default=b"", name="b")
    progress: Annotated[float, Meta(ge=0, le=1)] = 0.0
    error: ErrorCode | None = None
    can_train: bool = True
    # The fraction of its training samples that changed since it last trained. Set only by a following client.
    changed_fraction: Annotated[float, Meta(ge=0, le=1)] | None = None
    metrics: Metrics = field(default_factory=dict, name="scores")
    board: Annotated[str, Meta(max_length=64)] = ""
    temperature_c: Annotated[float, Meta(ge=-300, le=300)] | None = None
    undervoltage: bool = False
    # Echoes `Directive.challenge_nonce`, which proves that the sending process is alive.
    challenge_nonce: Token = field(default="", name="challenger")


class Directive(_Message, frozen=True, kw_only=True, tag=2):
    """The coordinator's current state, and its instructions for one client."""

    recipient_nonce: Token = field(name="to")
    sequence: Count = field(name="s")
    acked_sequence: Count = field(name="a")  # `Status.sequence` of the latest status received
    version: Count = field(name="v")
    weights_fingerprint: Token = field(name="w")
    manifest_key: Token = field(name="m")
    liveness_timeout_s: Seconds = field(name="t")
    finished: bool = False
    # The training time limit. None unless the client is selected for the round.
    budget_s: Seconds | None = field(default=None, name="l")
    # The first round and the round count of the current retraining cycle. None in the task's own rounds.
    retraining_cycle: tuple[PositiveCount, PositiveCount] | None = field(default=None, name="cycle")
    # `Update.base_fingerprint` of this client's most recently aggregated update.
    last_aggregated_base: Token = field(default="", name="c")
    download: DownloadDescriptor | None = field(default=None, name="d")
    inline_payload: bytes = field(default=b"", name="b")
    # What the round is waiting for, or why the client's update was rejected.
    note: Annotated[str, Meta(max_length=MAX_NOTE_LENGTH)] = ""
    challenge_nonce: Token = field(default="", name="challenger")


class Refusal(_Message, frozen=True, kw_only=True, tag=3):
    """Rejects a client whose id is in use, or that exceeds `MAX_CLIENTS`."""

    recipient_nonce: Token = field(name="to")
    reason: Literal["duplicate", "full"]


class Pull(_Message, frozen=True, kw_only=True, tag=4):
    """Requests one `Chunk` for each of `spans` from the blob with `key`."""

    key: Token
    spans: Annotated[list[Span], Meta(max_length=MAX_SPANS)]


class Chunk(_Message, frozen=True, kw_only=True, tag=5):
    key: Token
    offset: Count
    data: bytes


Message = Beacon | Status | Directive | Refusal | Pull | Chunk
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class ProtocolError(ValueError):
    """A payload is not a valid message of `PROTOCOL_VERSION`."""


class Publish(NamedTuple):
    """An action returned by either state machine: publish `payload` on `topic`."""

    topic: str
    payload: bytes


def encode_message(message: Message) -> bytes:
    return bytes([PROTOCOL_VERSION]) + msgspec.msgpack.encode(message)


def decode_message(payload: bytes) -> Message:
    """Return the message in `payload`. Raises `ProtocolError` if its size, version or schema is invalid."""
    if not 0 < len(payload) <= MAX_MESSAGE_BYTES:
        raise ProtocolError(f"the payload has {len(payload):,} bytes, expected 1 to {MAX_MESSAGE_BYTES:,}")
    if payload[0] != PROTOCOL_VERSION:
        raise ProtocolError(
            f"the payload has version byte {payload[0]}, expected protocol version {PROTOCOL_VERSION}; "
            "install matching releases on the coordinator and the devices"
        )
    try:
        return _decoder.decode(memoryview(payload)[1:])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"the payload is malformed ({error!a:.160})") from error


def get_heartbeat_interval_s(liveness_timeout_s: float) -> float:
    return liveness_timeout_s / 5


def get_takeover_timeout_s(liveness_timeout_s: float) -> float:
    """Return how long a challenge must go unacknowledged before another process may take over the client id."""
    return liveness_timeout_s / 4
