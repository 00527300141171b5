"""Video files, and HTTP and RTSP cameras on loopback."""

import base64
import contextlib
import io
import queue
import re
import socket
import struct
import threading

import av
import numpy as np
from PIL import Image

from tests.support.waiting import wait_until


def write_video(path, frames, codec="libx264", pixel_format="yuv420p", rotation=0, **options):
    """Encode `frames`, which are uint8 RGB or uint16 gray arrays, at 25 frames a second. Return `path`."""
    with av.open(str(path), "w") as container:
        stream = None
        for pixels in frames:
            if stream is None:
                stream = container.add_stream(codec, 25, options)
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
                stream.codec_context.pix_fmt = pixel_format
                if rotation:
                    stream.set_display_rotation(rotation)
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24" if pixels.ndim == 3 else "gray16le")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def make_gray_frame(level):
    return np.full((32, 48, 3), level, np.uint8)


def encode_jpeg(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=95)
    return buffer.getvalue()


class CameraServer:
    """Serves one client at a time. `send_frame` queues a frame, and `disconnect` closes the current connection."""

    scheme = None
    delayed_frame_count = 0

    def __init__(self, password=None, tls_context=None):
        self._authorization = password and b"Basic " + base64.b64encode(f"admin:{password}".encode())
        self._listener = socket.create_server(("127.0.0.1", 0))
        if tls_context:
            self._listener = tls_context.wrap_socket(self._listener, server_side=True, do_handshake_on_connect=False)
        self.name = f"{self.scheme}{'s' if tls_context else ''}://127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = self.name.replace("//", f"//admin:{password}@" if password else "//") + "/video"
        self.stream_count = 0
        self._queue = queue.SimpleQueue()

    def __enter__(self):
        threading.Thread(target=self._serve, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.disconnect()

    def disconnect(self):
        self._queue.put(None)

    def wait_for_stream(self, stream_count=1):
        wait_until(lambda: self.stream_count >= stream_count)

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                with connection, connection.makefile("rb") as reader, contextlib.suppress(OSError):
                    while request := _read_request(reader):
                        if self._handle_request(connection, request):
                            self.stream_count += 1
                            while (data := self._queue.get()) is not None:
                                connection.sendall(data)
                            break

    def _is_authorized(self, request):
        return not self._authorization or self._authorization in request


class MjpegCamera(CameraServer):
    """Motion JPEG over HTTP."""

    scheme = "http"

    def send_frame(self, pixels):
        self.send_jpeg(encode_jpeg(pixels))

    def send_jpeg(self, jpeg):
        self._queue.put(b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg))

    def _handle_request(self, connection, request):
        if not self._is_authorized(request):
            connection.sendall(b'HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic realm="camera"\r\n\r\n')
            return False
        connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n")
        return True


class RtspCamera(CameraServer):
    """H.264 over RTSP (RFC 2326), with RTP packets interleaved on the TCP connection (RFC 6184, single NAL units)."""

    scheme = "rtsp"
    delayed_frame_count = 1  # FFmpeg's parser ends a frame when the next one starts
    _SDP = b"v=0\r\ns=camera\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:track\r\n"
    _encoder = None
    _frame_count = _packet_count = 0

    def send_frame(self, pixels):
        if self._encoder is None:
            self._encoder = av.CodecContext.create("libx264", "w")
            self._encoder.height, self._encoder.width = pixels.shape[:2]
            self._encoder.pix_fmt, self._encoder.framerate = "yuv420p", 25
            self._encoder.options = {"tune": "zerolatency", "x264-params": "keyint=10:scenecut=0:threads=1"}
        frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
        frame.pts = self._frame_count = self._frame_count + 1
        (packet,) = self._encoder.encode(frame)
        units = re.split(b"\0?\0\0\1", bytes(packet))[1:]
        for index, unit in enumerate(units, 1):
            self._packet_count += 1
            marker_and_type = 96 | (index == len(units)) << 7
            header = struct.pack("!BBHII", 0x80, marker_and_type, self._packet_count, 3600 * self._frame_count, 1)
            self._queue.put(struct.pack("!cBH", b"$", 0, len(header + unit)) + header + unit)

    def _handle_request(self, connection, request):
        method, status, header, body = request.split()[0], b"200 OK", b"Session: 1", b""
        if not self._is_authorized(request):
            status, header = b"401 Unauthorized", b'WWW-Authenticate: Basic realm="camera"'
        elif method == b"DESCRIBE":
            header, body = b"Content-Type: application/sdp", self._SDP
        elif method == b"SETUP":
            header += b"\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1"
        sequence_line = re.search(rb"CSeq: \d+", request)[0]
        lines = [b"RTSP/1.0 " + status, sequence_line, header, b"Content-Length: %d" % len(body), b"", body]
        connection.sendall(b"\r\n".join(lines))
        return method == b"PLAY" and status == b"200 OK"


def _read_request(reader):
    request = b""
    while (line := reader.readline()).strip():
        request += line
    return request
