"""Loads a built-in profile by name, or a user's profile from a TOML file."""

from functools import cache
from pathlib import Path
from typing import Any

from fedbn.config.base import load_toml, validate_config
from fedbn.errors import FedbnError, suggest_choice
from firmware_profiles.profile import GENERIC_PROFILE_NAME, Profile, ProfileConfig

MAX_PROFILE_BYTES = 64 << 10
TomlTable = dict[str, Any]


@cache
def load_board_tables() -> dict[str, TomlTable]:
    """Return the contents of the built-in profile files, keyed by board name."""
    return {path.stem: _read_table(path) for path in sorted((Path(__file__).parent / "boards").glob("*.toml"))}


def list_profile_names() -> list[str]:
    tables = load_board_tables()
    jetpack_names = [
        f"{name}-jetpack{version}" for name, table in tables.items() for version in table.get("jetpack", ())
    ]
    return sorted([*tables, *jetpack_names])


def load_profile(name_or_path: str, jetpack_version: int | None = None) -> Profile:
    """Return the built-in profile named `name_or_path`, or the profile in that file if it ends in `.toml`.

    `jetpack_version` is the installed JetPack version. It applies to a Jetson profile whose name specifies none.
    """
    if name_or_path.endswith(".toml"):
        path = Path(name_or_path)
        name, overrides = path.stem, _read_table(path)
        base_name = str(overrides.get("extends", GENERIC_PROFILE_NAME))
    else:
        name, base_name, overrides = name_or_path, name_or_path, {}
    config = validate_config(ProfileConfig, _get_built_in_table(base_name, jetpack_version) | overrides, name_or_path)
    return Profile.model_construct(name=name, **dict(config))


def _get_built_in_table(name: str, jetpack_version: int | None) -> TomlTable:
    valid_names = list_profile_names()
    if name not in valid_names:
        raise FedbnError(f"unknown profile '{name}': {suggest_choice(name, valid_names)} (or pass a .toml file)")
    board_name, _, requested_version = name.partition("-jetpack")
    table = load_board_tables()[GENERIC_PROFILE_NAME] | load_board_tables()[board_name]
    table.pop("detect", None)
    overrides_by_version = table.pop("jetpack", None)
    if overrides_by_version is None:
        return table
    version = requested_version or next(iter(overrides_by_version))
    if not requested_version and jetpack_version is not None:
        version = min(overrides_by_version, key=lambda candidate: abs(int(candidate) - jetpack_version))
    return table | overrides_by_version[version]


def _read_table(path: Path) -> TomlTable:
    return load_toml(path, "profile", MAX_PROFILE_BYTES)
