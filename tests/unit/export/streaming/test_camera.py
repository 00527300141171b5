import os
import ssl
import threading
import traceback
from contextlib import closing, contextmanager

import numpy as np
import pytest

from coordinator.provisioning.fleet import provision_fleet
from export.streaming import camera, video
from export.streaming.camera import read_frames
from export.streaming.source import parse_source
from fedbn.errors import FedbnError
from tests.support.brokers import find_free_port
from tests.support.data_loading import make_decoder
from tests.support.video import MjpegCamera, RtspCamera, encode_jpeg, make_gray_frame, write_video
from tests.support.waiting import wait_until

LEVELS = range(20, 220, 5)
NOISE_JPEG = encode_jpeg(np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8))


def open_frames(source, on_error=pytest.fail):
    return closing(read_frames(parse_source(str(source)), on_error))


def read_all_frames(source, on_error=pytest.fail):
    with open_frames(source, on_error) as frames:
        return dict(frames)


def get_levels(frames):
    return pytest.approx([np.asarray(frame)[:, :, :3].mean() for frame in frames], abs=2)


@contextmanager
def open_started_stream(server, on_error=pytest.fail):
    """Yield the frames of `server`, after consuming the 80 that it sends first. FFmpeg probes the first 25 or more."""
    for _ in range(80):
        server.send_frame(make_gray_frame(0))
    with open_frames(server.url, on_error) as frames:
        next(name for name, _ in frames if name.endswith(f"frame {80 - server.delayed_frame_count}"))
        yield frames


@pytest.mark.parametrize(("file_name", "codec"), [("a.mp4", "libx264"), ("tcp:%d.avi", "ffv1"), ("a.ts", "libx264")])
def test_file_yields_every_frame_in_order(tmp_path, file_name, codec):
    path = write_video(tmp_path / file_name, map(make_gray_frame, LEVELS), codec)
    frames = read_all_frames(path)
    assert list(frames) == [f"{path}, frame {number}" for number in range(1, len(LEVELS) + 1)]
    assert get_levels(frames.values()) == list(LEVELS)


def test_file_frames_are_upright_rgb(tmp_path):
    pixels = make_gray_frame(0)
    pixels[:16, :16, 0] = 255
    (frame,) = read_all_frames(write_video(tmp_path / "a.mp4", [pixels], rotation=90)).values()
    assert frame.size == (32, 48)
    assert list(frame.getpixel((8, 40))[:3]) == pytest.approx([255, 0, 0], abs=8)  # top left, turned counterclockwise


@pytest.mark.parametrize(
    "options",
    [{}, {"rotation": 90}, {"rotation": 180}, {"codec": "mjpeg", "pixel_format": "yuvj420p"}],
    ids=["limited_range", "quarter_turn", "half_turn", "full_range"],
)
def test_scaled_frame_matches_decoder_resize(tmp_path, options):
    pixels = np.random.default_rng(0).integers(40, 216, (12, 16, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    path = write_video(tmp_path / "a.mp4", [pixels], **options)
    (full_frame,) = read_all_frames(path).values()
    ((_, frame),) = read_frames(parse_source(str(path)), pytest.fail, (21, 13))
    decoder = make_decoder({"kind": "image", "shape": [3, 13, 21], "classes": ["a", "b"]})
    # The remaining difference is in the position of the chroma samples.
    assert np.abs(decoder.convert_sample(frame) - decoder.convert_sample(full_frame)).mean() < 3


def test_file_keeps_16_bit_levels(tmp_path):
    pixels = np.arange(32 * 48, dtype=np.uint16).reshape(32, 48)
    (frame,) = read_all_frames(write_video(tmp_path / "a.mkv", [pixels], "ffv1", "gray16le")).values()
    assert np.array_equal(frame, pixels)


@pytest.mark.parametrize(
    "corrupt_jpeg", [NOISE_JPEG[: len(NOISE_JPEG) // 2] + b"\xff\xd9", b"\xff\xd8\xff\xd9"], ids=len
)
def test_file_reports_corrupt_frame_and_yields_others(tmp_path, corrupt_jpeg):
    jpegs = [encode_jpeg(make_gray_frame(level)) for level in LEVELS]
    (path := tmp_path / "a.mjpeg").write_bytes(b"".join([*jpegs[:5], corrupt_jpeg, *jpegs[5:]]))
    errors = []
    assert get_levels(read_all_frames(path, errors.append).values()) == list(LEVELS)
    assert [str(error).partition(" is corrupt")[0] for error in errors] == [f"{path}, frame 6"]


def test_unreadable_file_or_device_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(camera, "CONNECT_TIMEOUT_S", 0)
    (tmp_path / "a.mp4").write_text("not a video")
    for source in (tmp_path / "a.mp4", os.devnull):
        with pytest.raises(FedbnError, match=f"cannot read video from {source}"):
            read_all_frames(source)


def test_pipe_ends_with_its_last_frame(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    content = write_video(tmp_path / "a.ts", map(make_gray_frame, LEVELS), tune="zerolatency").read_bytes()
    threading.Thread(target=path.write_bytes, args=[content], daemon=True).start()
    assert get_levels(list(read_all_frames(path).values())[-1:]) == [LEVELS[-1]]


@pytest.mark.parametrize("server_class", [MjpegCamera, RtspCamera])
def test_live_source_yields_newest_frame_and_reconnects(server_class, caplog):
    with server_class("secret") as server, open_started_stream(server) as frames:
        for level in LEVELS[:37]:
            server.send_frame(make_gray_frame(level))
        server.disconnect()
        server.wait_for_stream(2)  # so every frame has been received, and none has been requested
        name, pixels = next(frames)
        assert (name, [LEVELS[36]]) == (f"{server.name}, frame 117", get_levels([pixels]))
        for _ in range(80):
            server.send_frame(make_gray_frame(250))
        assert get_levels([next(frames)[1]]) == [250]
    assert server.name in caplog.text and "(trying again)" in caplog.text
    assert "secret" not in caplog.text


def test_live_source_reports_corrupt_frame_at_once_and_continues():
    errors = []

    def handle_error(error):
        errors.append(str(error))
        server.send_frame(make_gray_frame(200))

    with MjpegCamera() as server, open_started_stream(server, handle_error) as frames:
        server.send_jpeg(NOISE_JPEG[:900])
        assert get_levels([next(frames)[1]]) == [200]
    assert len(errors) == 1 and errors[0].startswith(f"{server.name}, frame 81 is corrupt")


def test_live_source_reconnects_when_stream_stalls(monkeypatch, caplog):
    monkeypatch.setattr(video, "READ_TIMEOUT_S", 1)
    with MjpegCamera() as server, open_started_stream(server) as frames:
        wait_until(lambda: "trying again" in caplog.text)
        server.disconnect()
        server.wait_for_stream(2)
        for _ in range(80):
            server.send_frame(make_gray_frame(250))
        assert get_levels([next(frames)[1]]) == [250]


def test_live_source_limits_backlog_between_keyframes(monkeypatch):
    with RtspCamera() as server, open_started_stream(server) as frames:
        monkeypatch.setattr(camera, "MAX_BACKLOG_BYTES", 1)
        for level in LEVELS[:7]:
            server.send_frame(make_gray_frame(level))
        server.disconnect()
        server.wait_for_stream(2)
        assert get_levels([next(frames)[1]]) == [LEVELS[0]]  # frame 81 is a keyframe


@pytest.mark.parametrize("server_class", [MjpegCamera, RtspCamera])
def test_rejected_password_is_reported_without_leaking_it(server_class, caplog, capfd):
    wrong_password = "secret"  # a traceback quotes the line of the call
    with server_class("correct") as server, pytest.raises(FedbnError, match="401 Unauthorized") as error_info:
        read_all_frames(server.url.replace("correct", wrong_password))
    assert "trying again" not in caplog.text
    assert "secret" not in "".join([*traceback.format_exception(error_info.value), *capfd.readouterr()])


@pytest.mark.parametrize("server_class", [MjpegCamera, RtspCamera])
def test_tls_source_requires_trusted_certificate(server_class, tmp_path, monkeypatch):
    monkeypatch.setattr(camera, "CONNECT_TIMEOUT_S", 0)
    provision_fleet(tmp_path, [], hosts=["127.0.0.1"])
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(tmp_path / "broker/cert.crt", tmp_path / "broker/private.key")
    with server_class(tls_context=tls_context) as server:
        with pytest.raises(FedbnError, match="SSL_CERT_FILE"):
            read_all_frames(server.url)
        assert server.stream_count == 0
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "broker/ca.crt"))
        with open_started_stream(server):
            assert server.stream_count == 1


def test_unreachable_camera_is_refused_after_connect_timeout(monkeypatch, caplog):
    monkeypatch.setattr(camera, "CONNECT_TIMEOUT_S", 0.3)
    with pytest.raises(FedbnError, match="Connection refused") as error_info:
        read_all_frames(f"rtsp://admin:secret@127.0.0.1:{find_free_port()}/video")
    assert "secret" not in str(error_info.value) + caplog.text
