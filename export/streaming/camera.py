"""Yields every frame of a video file, or the newest frame of a live source.

A thread receives a live source's packets without decoding them, and discards the undecoded ones at each keyframe. The
delay is therefore at most one keyframe interval, even if the decoder alone is slower than the source.
"""

import itertools
import logging
import threading
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from queue import SimpleQueue

import av

from export.streaming.source import VideoSource
from export.streaming.video import ErrorHandler, FrameDecoder, NamedFrame, VideoError, open_video
from fedbn.broker.retry import CONNECT_TIMEOUT_S

logger = logging.getLogger(__name__)

MAX_BACKLOG_BYTES = 32 << 20
_MAX_KEYFRAME_WAIT_S = 60.0
_INITIAL_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 4.0
_STOP_TIMEOUT_S = 1.0


def read_frames(
    source: VideoSource, on_error: ErrorHandler, size: tuple[int, int] | None = None
) -> Generator[NamedFrame, None, None]:
    """Yield the name and pixels of frames from `source`, and pass each corrupt frame to `on_error`.

    FFmpeg scales 8-bit frames to `size`, a width and a height, if it is set. That is much faster than a later resize.

    Raises:
        VideoError: A file or pipe is unreadable, or a camera sends nothing within `CONNECT_TIMEOUT_S` of the start.
    """
    decoder = FrameDecoder(source.name, on_error, size)
    return _read_all_frames(source, decoder) if source.kind == "file" else _read_newest_frames(source, decoder)


def _read_all_frames(source: VideoSource, decoder: FrameDecoder) -> Generator[NamedFrame, None, None]:
    with open_video(source) as (codec, packets):
        for packet in itertools.chain(packets, [None]):
            yield from map(decoder.convert_frame, decoder.decode_packet(codec, packet))
    if not decoder.frame_number:
        raise VideoError(source, "it has no frames")


def _read_newest_frames(source: VideoSource, decoder: FrameDecoder) -> Generator[NamedFrame, None, None]:
    receiver = _PacketReceiver(source)
    try:
        while backlog := receiver.take_backlog():
            if backlog.discarded_count:
                backlog.codec.flush_buffers()
                decoder.frame_number += backlog.discarded_count
            newest_frame = None
            for packet in backlog.packets:
                for frame in decoder.decode_packet(backlog.codec, packet):
                    newest_frame = frame
            if newest_frame is not None:
                yield decoder.convert_frame(newest_frame)
    finally:
        receiver.stop()


@dataclass
class _Backlog:
    """Consecutive packets that have not been decoded. `discarded_count` packets before them never will be."""

    codec: av.VideoCodecContext
    discarded_count: int = 0
    packets: list[av.Packet] = field(default_factory=list)
    byte_count: int = 0


class _PacketReceiver:
    """Receives the packets of `source` in a thread, and reopens a camera or a URL whenever it fails or ends."""

    def __init__(self, source: VideoSource) -> None:
        self._source = source
        self._lock = threading.Lock()
        # Has one item while there is a backlog, and one at the end. It is implemented in C, unlike `Condition`.
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._backlog: _Backlog | None = None
        self._error: Exception | None = None
        self._packet_count = 0
        self._last_logged_error: str | None = None
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._run_thread, name="camera", daemon=True)
        self._thread.start()

    def take_backlog(self) -> _Backlog | None:
        """Wait for at least one packet, and return all that are undecoded. Return None at the end of a pipe."""
        self._wakeups.get()
        with self._lock:
            backlog, self._backlog = self._backlog, None
        if backlog is None and self._error:
            raise self._error
        return backlog

    def stop(self) -> None:
        """End the thread. If it is blocked in FFmpeg, it ends when that call returns."""
        self._stop_requested.set()
        self._thread.join(_STOP_TIMEOUT_S)

    def _run_thread(self) -> None:
        try:
            if self._source.kind == "pipe":
                self._receive_packets()
            else:
                self._run_reconnect_loop()
        except Exception as error:  # raised again by `take_backlog`
            self._error = error
        self._wakeups.put(None)

    def _run_reconnect_loop(self) -> None:
        first_packet_deadline, backoff_s = time.monotonic() + CONNECT_TIMEOUT_S, _INITIAL_BACKOFF_S
        while True:
            previous_packet_count = self._packet_count
            try:
                self._receive_packets()
                message = f"the video from {self._source.name} has ended"
            except VideoError as error:
                if not self._packet_count and (error.is_permanent or time.monotonic() > first_packet_deadline):
                    raise
                message = str(error)
            if self._stop_requested.is_set():
                return
            if message != self._last_logged_error:
                self._last_logged_error = message
                logger.warning("%s (trying again)", message)
            has_received = self._packet_count > previous_packet_count
            backoff_s = _INITIAL_BACKOFF_S if has_received else min(2 * backoff_s, _MAX_BACKOFF_S)
            if self._stop_requested.wait(backoff_s):
                return

    def _receive_packets(self) -> None:
        """Open the source, and add its packets to the backlog from the first keyframe until it ends."""
        keyframe_deadline = time.monotonic() + _MAX_KEYFRAME_WAIT_S
        has_keyframe = is_decodable = False
        with open_video(self._source) as (codec, packets):
            for packet in packets:
                if self._stop_requested.is_set():
                    return
                if packet.is_keyframe and not has_keyframe:
                    has_keyframe = True
                    if self._last_logged_error:
                        self._last_logged_error = None
                        logger.info("receiving video from %s", self._source.name)
                if is_decodable or packet.is_keyframe:
                    is_decodable = self._append_packet(codec, packet)
                elif not has_keyframe and time.monotonic() > keyframe_deadline:
                    break
        if not has_keyframe:
            raise VideoError(self._source, "it has sent no keyframe")

    def _append_packet(self, codec: av.VideoCodecContext, packet: av.Packet) -> bool:
        """Add `packet` to the backlog. Return False if that is full, so that the next packet must be a keyframe."""
        self._packet_count += 1
        # A camera's packet refers to a driver's buffer, which is invalid after the device is closed.
        packet_copy = av.Packet(packet.size)
        packet_copy.update(memoryview(packet))
        with self._lock:
            was_empty, backlog = self._backlog is None, self._backlog or _Backlog(codec)
            if packet.is_keyframe:
                backlog = _Backlog(codec, backlog.discarded_count + len(backlog.packets))
            backlog.packets.append(packet_copy)
            backlog.byte_count += packet.size
            self._backlog = backlog
        if was_empty:
            self._wakeups.put(None)
        return backlog.byte_count < MAX_BACKLOG_BYTES
