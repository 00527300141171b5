"""Opens and decodes video with FFmpeg, through PyAV."""

import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from export.streaming.source import VideoSource
from fedbn.errors import FedbnError
from fedbn.readers.limits import MAX_IMAGE_PIXELS

NamedFrame = tuple[str, Image.Image | np.ndarray]
ErrorHandler = Callable[[FedbnError], None]

READ_TIMEOUT_S = 10.0
# With chroma at full resolution, this filter matches the one with which Pillow resizes the training images.
_INTERPOLATION = Interpolation.BILINEAR | 0x2000  # SWS_FULL_CHR_H_INT, which PyAV 17 has no name for


class VideoError(FedbnError):
    """A source cannot be opened or read. `is_permanent` means that the server rejected the path or the credentials."""

    def __init__(self, source: VideoSource, reason: str, *, is_permanent: bool = False) -> None:
        remedy = "check --camera"
        if source.kind == "network" and not is_permanent:
            remedy = "check the camera and the network"
            if source.uses_tls:  # FFmpeg reports a rejected certificate as a generic I/O error
                remedy += ", and that its certificate is signed by a system CA or one in SSL_CERT_FILE"
        super().__init__(f"cannot read video from {source.name} ({reason}): {remedy}")
        self.is_permanent = is_permanent


@contextmanager
def open_video(source: VideoSource) -> Iterator[tuple[av.VideoCodecContext, Iterator[av.Packet]]]:
    """Yield the decoder and the packets of the main video stream of `source`. FFmpeg's errors become `VideoError`."""
    try:
        with av.open(
            source.address,
            format="v4l2" if source.kind == "device" else None,
            container_options=_get_container_options(source),
            timeout=READ_TIMEOUT_S if source.kind in ("network", "device") else None,
        ) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise VideoError(source, "it has no video stream in a supported codec", is_permanent=True)
            # Without `explode`, FFmpeg conceals a corrupt frame. Frame threading would delay each frame.
            stream.codec_context.options = {"err_detect": "explode", "max_pixels": str(MAX_IMAGE_PIXELS)}
            stream.codec_context.thread_type = "SLICE"
            yield stream.codec_context, (packet for packet in container.demux(stream) if packet.size)
    except av.FFmpegError as error:
        # `str(error)` includes `source.address`, so the error is neither formatted nor chained.
        reason = f"no data for {READ_TIMEOUT_S:g} s" if isinstance(error, av.ExitError) else str(error.strerror)
        raise VideoError(source, reason, is_permanent=isinstance(error, av.HTTPClientError)) from None


def _get_container_options(source: VideoSource) -> dict[str, str]:
    if source.kind == "file":
        return {"protocol_whitelist": "file"}  # a playlist must not open a URL
    options = {"analyzeduration": "1000000"}  # microseconds; the default delays the first frame by up to 5 s
    if source.address.startswith("rtsp"):
        options["rtsp_flags"] = "prefer_tcp"  # packet loss over UDP would corrupt frames
    if source.uses_tls:
        options["tls_verify"] = "1"
        if ca_file := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = ca_file
    return options


class FrameDecoder:
    """Decodes the packets of `source_name`, and passes each corrupt frame to `on_error`.

    An 8-bit frame is scaled to `size`, its upright width and height, unless that is None.
    """

    def __init__(self, source_name: str, on_error: ErrorHandler, size: tuple[int, int] | None) -> None:
        self.frame_number = 0
        """The number of the last frame, counted from 1. It includes corrupt frames."""
        self._source_name, self._on_error, self._size = source_name, on_error, size
        self._reformatter = VideoReformatter()  # reused, because creating one costs more than converting a small frame

    def decode_packet(self, codec: av.VideoCodecContext, packet: av.Packet | None) -> Iterator[av.VideoFrame]:
        """Yield the valid frames that `packet` completes. None drains the frames that `codec` has delayed."""
        try:
            frames = codec.decode(packet)
        except av.FFmpegError as error:
            self.frame_number += 1
            self._report_corrupt_frame(str(error.strerror))
            return
        for frame in frames:
            self.frame_number += 1
            if frame.is_corrupt:
                self._report_corrupt_frame("part of it is missing")
            else:
                yield frame

    def convert_frame(self, frame: av.VideoFrame) -> NamedFrame:
        """Return the name of the last frame, and `frame` upright: an RGBX image, or an array if it is 16-bit gray."""
        name, quarter_turn_count = self._format_frame_name(), round(frame.rotation / 90)
        if frame.format.name.startswith("gray16"):
            pixels = self._reformatter.reformat(frame, format="gray16le", threads=1).to_ndarray()
            return name, np.rot90(pixels, quarter_turn_count)
        width, height = self._size[:: -1 if quarter_turn_count % 2 else 1] if self._size else (None, None)
        # Pillow stores 4 bytes a pixel, so it uses this buffer directly. It would copy one of 3 bytes a pixel.
        scaled = self._reformatter.reformat(frame, width, height, "rgb0", interpolation=_INTERPOLATION, threads=1)
        plane: Any = scaled.planes[0]
        image = Image.frombuffer("RGBX", (scaled.width, scaled.height), plane, "raw", "RGBX", plane.line_size, 1)
        return name, image.rotate(90 * quarter_turn_count, expand=True) if quarter_turn_count else image

    def _format_frame_name(self) -> str:
        return f"{self._source_name}, frame {self.frame_number}"

    def _report_corrupt_frame(self, reason: str) -> None:
        self._on_error(FedbnError(f"{self._format_frame_name()} is corrupt ({reason}): check the source"))
