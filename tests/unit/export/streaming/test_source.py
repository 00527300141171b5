import os

import pytest

from export.streaming.source import parse_source
from fedbn.errors import FedbnError


@pytest.mark.parametrize(
    ("url", "expected_name"),
    [
        ("rtsp://admin:secret@camera.invalid:554/main", "rtsp://camera.invalid:554"),
        ("rtsp://admin:p@secret@camera.invalid", "rtsp://camera.invalid"),
        ("rtsp://camera.invalid/user=admin_password=secret_channel=1", "rtsp://camera.invalid"),
        ("https://[::1]:8443?token=secret", "https://[::1]:8443"),
    ],
)
def test_source_name_omits_credentials(url, expected_name):
    source = parse_source(url)
    assert (source.kind, source.name, source.address) == ("network", expected_name, url)
    assert "secret" not in repr(source)


@pytest.mark.parametrize(
    "text",
    [
        "rtsp://admin:secret/1@camera.invalid/main",
        "rtsp://secret:12#3@camera.invalid",
        "http://camera.invalid/video?password=a@secret",
        "rtsp://admin:secret",
        "ftp://admin:secret@camera.invalid",
        "admin:secret@camera.invalid/main",
        "rtsp:/admin:secret@camera.invalid",
    ],
)
def test_parse_source_rejects_ambiguous_url_without_echoing_it(text):
    with pytest.raises(FedbnError, match="--camera is not") as error_info:
        parse_source(text)
    assert "secret" not in str(error_info.value)


def test_parse_source_distinguishes_files_pipes_and_devices(tmp_path):
    (tmp_path / "a.mp4").touch()
    os.mkfifo(tmp_path / "fifo")
    texts = [str(tmp_path / "a.mp4"), str(tmp_path / "fifo"), "-", os.devnull]
    assert [parse_source(text).kind for text in texts] == ["file", "pipe", "pipe", "device"]
    with pytest.raises(FedbnError, match="/dev/video9999 is not a camera"):
        parse_source("9999")
