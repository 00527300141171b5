import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbn.limits import MAX_MESSAGE_BYTES
from fedbn.protocol import (
    CHUNK_BYTES,
    PROTOCOL_VERSION,
    Message,
    ProtocolError,
    Status,
    Update,
    decode_message,
    encode_message,
)
from fedbn.transfer import Blob
from tests.support.corruption import corrupt_bytes


def make_status(payload=b"update", metrics=None, run_id="ab", **fields):
    update = Update(
        descriptor=Blob.from_bytes(payload).descriptor,
        base_fingerprint="f" * 16,
        sample_count=5,
        step_count=1,
        metrics=metrics or {"loss": 0.5},
    )
    return Status(
        run_id=run_id, nonce="cd", sequence=1, activity="idle", update=update, inline_payload=payload, **fields
    )


VERSION_BYTE = bytes([PROTOCOL_VERSION])
INVALID_PAYLOADS = {
    "empty": b"",
    "unknown_version": b"\x01" + encode_message(make_status())[1:],
    "deeply_nested": VERSION_BYTE + b"\x91" * 50_000,
    "missing_fields": VERSION_BYTE + msgspec.msgpack.encode({"is": 1, "extra": [[[]]]}),
    "oversized": encode_message(make_status(bytes(MAX_MESSAGE_BYTES))),
    "nan_metric": encode_message(make_status(metrics={"loss": float("nan")})),
    "markup_in_metric_name": encode_message(make_status(metrics={"<b>": 1.0})),
    "free_text_error": encode_message(make_status(error="row 7 contains a secret")),
    "path_in_run_id": encode_message(make_status(run_id="../../etc")),
    "newline_in_run_id": encode_message(make_status(run_id="ab\n")),
}


def test_largest_status_round_trips_within_message_limit():
    metrics = {f"{index:032}": 1.0 for index in range(12)}
    status = make_status(bytes(CHUNK_BYTES), metrics, board="é" * 64, error="training")
    assert decode_message(encode_message(status)) == status


@pytest.mark.parametrize("payload", INVALID_PAYLOADS.values(), ids=INVALID_PAYLOADS)
def test_decode_message_rejects_invalid_payload(payload):
    with pytest.raises(ProtocolError):
        decode_message(payload)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(corrupt_bytes(encode_message(make_status())) | st.binary().map(lambda body: VERSION_BYTE + body))
def test_decode_message_returns_valid_message_or_raises_when_payload_is_corrupt(payload):
    try:
        message = decode_message(payload)
    except ProtocolError:
        return
    assert isinstance(message, Message)
    assert decode_message(encode_message(message)) == message
