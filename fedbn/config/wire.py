"""The [wire] table of a task file."""

from typing import Literal

from fedbn.config.base import ConfigSection


class WireConfig(ConfigSection):
    codec: Literal["compact", "lossless"] = "compact"
