"""Instructions for distributions whose AppArmor profile lets Mosquitto read only files under /etc/mosquitto."""

import re
from pathlib import Path
from shlex import quote

APPARMOR_PROFILE_PATH = Path("/etc/apparmor.d/mosquitto")
_LOCAL_RULES_PATH = "/etc/apparmor.d/local/mosquitto"  # included by the profile, and kept across package upgrades


def format_apparmor_instructions(fleet_directory: Path, config_file_name: str) -> str:
    """Return the commands that grant read access to the broker's files, and to no other key, in `fleet_directory`."""
    escaped_directory = re.sub(r'[][\\"*?{}^]', r"\\\g<0>", str(fleet_directory))
    rule = f'"{escaped_directory}/{{{config_file_name},broker/*}}" r,'
    return (
        "AppArmor restricts the files that Mosquitto can read on this machine. Allow this directory once:\n"
        f"  printf '%s\\n' {quote(rule)} | sudo tee -a {_LOCAL_RULES_PATH}\n"
        f"  sudo apparmor_parser -r {APPARMOR_PROFILE_PATH}"
    )
