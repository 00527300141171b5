"""Parses the value of `--camera`. No message includes a URL's user, password, path or query: each can be a secret."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fedbn.errors import FedbnError

URL_SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "tcp", "udp")
_URL_PATTERN = re.compile(
    r"(?P<scheme>[a-z]+)://([^/?#]*@)?(?P<host>([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?)([/?#][^@]*)?", re.IGNORECASE
)


@dataclass(frozen=True)
class VideoSource:
    kind: Literal["file", "device", "pipe", "network"]
    name: str
    """Identifies the source in predictions, logs and errors."""
    address: str = field(repr=False)
    """The URL or path that FFmpeg opens, including any credentials."""

    @property
    def uses_tls(self) -> bool:
        return self.address.startswith(("https:", "rtsps:"))


def parse_source(text: str) -> VideoSource:
    """Parse a camera's index or device path, a stream's URL, a video file's path, or "-" for standard input."""
    if "://" in text:
        match = _URL_PATTERN.fullmatch(text)
        if match is None or (scheme := match["scheme"].lower()) not in URL_SCHEMES:
            raise FedbnError(
                f"--camera is not a valid URL: expected SCHEME://[USER:PASSWORD@]HOST[:PORT][/PATH], with a scheme of "
                f"{', '.join(URL_SCHEMES)}; percent-encode any / ? # in the password, and any @ in the path"
            )
        return VideoSource("network", f"{scheme}://{match['host']}", scheme + text[len(scheme) :])
    if text == "-":
        return VideoSource("pipe", "standard input", "pipe:0")
    path = Path(f"/dev/video{text}" if text.isdecimal() else text)
    if path.is_char_device():
        return VideoSource("device", str(path), str(path))
    if path.is_file() or path.is_fifo():
        return VideoSource("file" if path.is_file() else "pipe", str(path), f"file:{path}")
    # `text` may be a URL with a mistyped scheme.
    description = "--camera" if re.search("[@:?=]", text) else str(path)
    raise FedbnError(f"{description} is not a camera device, a video file or a URL such as rtsp://HOST/PATH: check it")
