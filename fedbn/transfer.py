"""Receiver-driven blob transfer without I/O, used for both uploads and downloads.

A broker drops messages without notice when a queue is full or a size limit is exceeded. The receiver therefore
requests a window of chunks, requests lost chunks again, and reduces the window and the chunk size after a timeout.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fedbn.protocol import CHUNK_BYTES, MAX_SPANS, BlobDescriptor, Chunk, Pull, Span

_BLOCK_BYTES = 500  # the minimum chunk size, and the granularity at which received data is tracked
_MAX_CHUNK_BLOCKS = CHUNK_BYTES // _BLOCK_BYTES
MAX_WINDOW = MAX_SPANS // 2
_INITIAL_WINDOW = 8
_MIN_TIMEOUT_S, _MAX_TIMEOUT_S = 2.0, 10.0
_REORDER_THRESHOLD = 3  # a chunk is considered lost when one requested this many requests later arrives
_MISSING, _REQUESTED, _RECEIVED = b"\0", b"\1", b"\2"

STALL_MESSAGE = (
    f"the peer is connected, but chunks of the minimum size ({_BLOCK_BYTES} bytes) do not arrive: raise the broker's "
    "message size limit (max_packet_size and message_size_limit in Mosquitto) to 65536 or more"
)


@dataclass(frozen=True)
class Blob:
    """The sending side of a transfer."""

    data: bytes
    descriptor: BlobDescriptor

    @classmethod
    def from_bytes(cls, data: bytes) -> "Blob":
        return cls(data, BlobDescriptor(sha256=hashlib.sha256(data).digest(), size=len(data)))

    @property
    def inline_payload(self) -> bytes:
        """`data` if it fits in the message that carries `descriptor`, and empty otherwise."""
        return self.data if len(self.data) <= CHUNK_BYTES else b""

    def iter_chunks(self, pull: Pull, run_id: str, nonce: str) -> Iterator[Chunk]:
        """Yield one chunk for each span of `pull` that overlaps `data`."""
        for offset, length in pull.spans:
            if data := self.data[offset : offset + length]:
                yield Chunk(run_id=run_id, nonce=nonce, key=pull.key, offset=offset, data=data)


@dataclass
class CongestionControl:
    """The window, chunk size and timeout for the link from one peer. One instance serves all its transfers."""

    chunk_blocks: int = _MAX_CHUNK_BLOCKS
    window: float = _INITIAL_WINDOW
    latency_s: float = 0.0  # a decaying maximum of the wait for a chunk
    timeout_count: int = 0  # consecutive
    _success_count: int = 0
    _growth_threshold: int = 8  # the `_success_count` at which `chunk_blocks` doubles

    @property
    def timeout_s(self) -> float:
        base_timeout_s = max(_MIN_TIMEOUT_S, 4 * self.latency_s)
        return max(base_timeout_s, min(base_timeout_s * (1 + self.timeout_count / 2), _MAX_TIMEOUT_S))

    @property
    def is_stalled(self) -> bool:
        return self.chunk_blocks == 1 and self.timeout_count >= 6

    def record_chunk(self, block_count: int, latency_s: float) -> None:
        self.timeout_count = 0
        self.latency_s = max(min(latency_s, _MAX_TIMEOUT_S), 0.9 * self.latency_s)
        self.window = min(self.window + 2 / self.window, MAX_WINDOW)
        self._success_count += 1
        if block_count == _MAX_CHUNK_BLOCKS:
            self._growth_threshold = 8
        if self._success_count >= self._growth_threshold:
            self._success_count = 0
            self.chunk_blocks = min(2 * self.chunk_blocks, _MAX_CHUNK_BLOCKS)

    def record_loss(self) -> None:
        self.window = max(self.window - 1, 2)

    def record_timeout(self) -> None:
        if self.timeout_count == 0:
            # Exponential backoff: under a broker's size limit, every increase of `chunk_blocks` causes a timeout.
            self._growth_threshold = min(4 * self._growth_threshold, 8192)
        self.chunk_blocks = max(self.chunk_blocks // (4 if self.timeout_count else 2), 1)
        self.window = max(self.window / 2, 2)
        self.timeout_count += 1
        self._success_count = 0


class _Request(NamedTuple):
    end_block: int
    number: int


@dataclass
class BlobReceiver:
    """The receiving side of a transfer: requests the chunks of `descriptor` and reassembles them."""

    descriptor: BlobDescriptor
    congestion_control: CongestionControl
    _buffer: bytearray = field(init=False)
    _block_states: bytearray = field(init=False)
    _in_flight: dict[int, _Request] = field(default_factory=dict)  # keyed by start block, oldest first
    _request_number: int = 0
    _timer_started_at: float = 0.0

    def __post_init__(self) -> None:
        self._buffer = bytearray(self.descriptor.size)
        self._block_states = bytearray(-(-self.descriptor.size // _BLOCK_BYTES))

    @property
    def progress(self) -> float:
        return self._block_states.count(_RECEIVED) / len(self._block_states)

    @property
    def is_complete(self) -> bool:
        return not self._in_flight and _MISSING not in self._block_states

    def get_verified_bytes(self) -> bytes | None:
        """Return the received bytes, or None if they do not match `descriptor.sha256`."""
        return bytes(self._buffer) if hashlib.sha256(self._buffer).digest() == self.descriptor.sha256 else None

    def build_pull(self, run_id: str, nonce: str, now: float) -> Pull | None:
        """Return the request to send at `now`, if any. Call after each `add_chunk`, and periodically."""
        control, states = self.congestion_control, self._block_states
        if self._in_flight and now - self._timer_started_at >= control.timeout_s:
            control.record_timeout()
            for start in list(self._in_flight):
                self._cancel_request(start)
        if len(self._in_flight) > control.window / 2:
            return None
        if not self._in_flight:
            self._timer_started_at = now
        spans: list[Span] = []
        while len(self._in_flight) < int(control.window) and (start := states.find(_MISSING)) >= 0:
            chunk_states = states[start : start + control.chunk_blocks]
            end = start + len(chunk_states) - len(chunk_states.lstrip(_MISSING))
            states[start:end] = _REQUESTED * (end - start)
            self._request_number += 1
            self._in_flight[start] = _Request(end, self._request_number)
            spans.append((start * _BLOCK_BYTES, (end - start) * _BLOCK_BYTES))
        return Pull(run_id=run_id, nonce=nonce, key=self.descriptor.key, spans=spans) if spans else None

    def add_chunk(self, offset: int, data: bytes, now: float) -> bool:
        """Store `data` at `offset`, even if its request has timed out. Return whether it contained a new block."""
        end_offset, size = offset + len(data), self.descriptor.size
        if offset % _BLOCK_BYTES or end_offset > size or (end_offset % _BLOCK_BYTES and end_offset != size):
            return False
        start, end = offset // _BLOCK_BYTES, -(-end_offset // _BLOCK_BYTES)
        if self._block_states.count(_RECEIVED, start, end) == end - start:
            return False
        self._buffer[offset:end_offset] = data
        self._block_states[start:end] = _RECEIVED * (end - start)
        self.congestion_control.record_chunk(end - start, now - self._timer_started_at if self._in_flight else 0.0)
        self._timer_started_at = now
        received_number = self._in_flight[start].number if start in self._in_flight else 0
        for request_start, request in list(self._in_flight.items()):
            if self._block_states.find(_REQUESTED, request_start, request.end_block) < 0:
                del self._in_flight[request_start]
            elif request.number <= received_number - _REORDER_THRESHOLD:
                self.congestion_control.record_loss()
                self._cancel_request(request_start)
        return True

    def _cancel_request(self, start: int) -> None:
        end = self._in_flight.pop(start).end_block
        self._block_states[start:end] = self._block_states[start:end].replace(_REQUESTED, _MISSING)
