"""Detects the board from its device tree, and the JetPack version from its release file."""

import os
import re
from pathlib import Path

from firmware_profiles.profile import GENERIC_PROFILE_NAME, Profile
from firmware_profiles.registry import load_board_tables, load_profile
from firmware_profiles.resources import FILESYSTEM_ROOT

_JETPACK_VERSION_BY_L4T_RELEASE = {32: 4, 34: 5, 35: 5, 36: 6}
_LATEST_JETPACK_VERSION = 7


def resolve_profile(name_or_path: str | os.PathLike[str] | None, root: Path = FILESYSTEM_ROOT) -> Profile:
    """Load the built-in profile or TOML file `name_or_path`, or the detected board's profile if it is None."""
    return load_profile(os.fspath(name_or_path or detect_board(root)), detect_jetpack_version(root))


def detect_board(root: Path = FILESYSTEM_ROOT) -> str:
    """Return the name of the built-in profile that matches the device tree, or `GENERIC_PROFILE_NAME`."""
    # `model` distinguishes boards with the same SoC. Carrier boards overwrite it, so `compatible` is the fallback.
    for property_name in ("model", "compatible"):
        property_value = read_device_tree_property(property_name, root)
        for board_name, table in load_board_tables().items():
            pattern = table.get("detect", {}).get(property_name)
            if pattern and re.search(pattern, property_value, re.IGNORECASE):
                return board_name
    return GENERIC_PROFILE_NAME


def detect_jetpack_version(root: Path = FILESYSTEM_ROOT) -> int | None:
    """Return the major JetPack version, or None if the board is not a Jetson."""
    match = re.match(r"# R(\d+)", _read_text(root / "etc/nv_tegra_release"))
    if match is None:
        return None
    installed_release = int(match[1])
    return next(
        (version for release, version in _JETPACK_VERSION_BY_L4T_RELEASE.items() if installed_release <= release),
        _LATEST_JETPACK_VERSION,
    )


def read_device_tree_property(name: str, root: Path = FILESYSTEM_ROOT) -> str:
    return _read_text(root / "proc/device-tree" / name).replace("\0", " ").strip()


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="ascii", errors="replace")
    except OSError:
        return ""
