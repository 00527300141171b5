"""Reads temperature and undervoltage from sysfs. An unreadable sensor is treated as missing."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from firmware_profiles.resources import FILESYSTEM_ROOT

_MIN_VALID_TEMPERATURE_C = -40  # a powered-down GPU reports -256
_MAX_VALID_TEMPERATURE_C = 130
_UNDERVOLTAGE_MASK = 1


@dataclass(frozen=True)
class ThermalZone:
    zone_type: str
    directory: Path

    def read_temperature_c(self) -> float | None:
        return _read_temperature_c(self.directory / "temp")

    def read_throttle_temperature_c(self) -> float | None:
        """Return the highest passive trip point, where the kernel throttles. Lower ones may only raise alerts."""
        trip_points = [
            _read_temperature_c(type_path.with_name(type_path.name.removesuffix("type") + "temp"))
            for type_path in self.directory.glob("trip_point_*_type")
            if _read_attribute(type_path) == "passive"
        ]
        return max((trip_point for trip_point in trip_points if trip_point is not None), default=None)


def find_thermal_zones(zone_types: Collection[str], root: Path = FILESYSTEM_ROOT) -> list[ThermalZone]:
    return [
        ThermalZone(zone_type, directory)
        for directory in sorted((root / "sys/class/thermal").glob("thermal_zone*"))
        if (zone_type := _read_attribute(directory / "type")) in zone_types
    ]


def has_undervoltage(root: Path = FILESYSTEM_ROOT) -> bool:
    """Return whether a Raspberry Pi currently reports undervoltage."""
    for directory in (root / "sys/class/hwmon").glob("hwmon*"):
        if _read_attribute(directory / "name") == "rpi_volt":
            return _read_attribute(directory / "in0_lcrit_alarm") == "1"
    try:
        flags = int(_read_attribute(root / "sys/devices/platform/soc/soc:firmware/get_throttled"), 16)
    except ValueError:
        return False
    return bool(flags & _UNDERVOLTAGE_MASK)


def _read_temperature_c(path: Path) -> float | None:
    try:
        temperature_c = int(_read_attribute(path)) / 1000
    except ValueError:
        return None
    return temperature_c if _MIN_VALID_TEMPERATURE_C < temperature_c < _MAX_VALID_TEMPERATURE_C else None


def _read_attribute(path: Path) -> str:
    try:
        # Reading a zone without a sensor fails with EAGAIN, which a buffered text file converts to a TypeError.
        with path.open("rb", buffering=0) as file:
            return (file.read(64) or b"").decode("ascii", "replace").strip()
    except OSError:
        return ""
