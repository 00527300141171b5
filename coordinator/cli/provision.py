"""`fedbn-coordinator provision`."""

from pathlib import Path
from shlex import quote

import click

from fedbn.cli import Command, option
from fedbn.formatting import format_truncated_list

_MAX_LISTED_NAMES = 8


@click.command("provision", cls=Command)
@click.argument("client_ids", metavar="[ID]...", nargs=-1)
@option(
    "--host",
    "hosts",
    multiple=True,
    metavar="NAME",
    help="The broker's host name or IP address. Repeatable, and saved for later invocations.",
)
@option("--port", type=click.IntRange(1, 65535), help="The broker's port.  [default: the previous value, or 8883]")
@option(
    "--out",
    "output_directory",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The output directory.",
)
@option(
    "--revoke", multiple=True, metavar="ID", help="Revoke this device's certificate. Also list the ID to reissue it."
)
def provision_command(
    client_ids: tuple[str, ...],
    hosts: tuple[str, ...],
    port: int | None,
    output_directory: Path,
    revoke: tuple[str, ...],
) -> None:
    """Write certificates for the broker, the coordinator and each ID, and a mosquitto.conf with mutual TLS.

    Run it again with the same --out to add or revoke devices.
    """
    from coordinator.provisioning.apparmor import APPARMOR_PROFILE_PATH, format_apparmor_instructions
    from coordinator.provisioning.fleet import CONFIG_FILE, provision_fleet
    from fedbn.privacy.identity import COORDINATOR_NAME

    result = provision_fleet(output_directory, client_ids, hosts=hosts, port=port, revoke=revoke)
    if revoke:
        click.echo(f"Revoked: {format_truncated_list(revoke, _MAX_LISTED_NAMES)}")
    if result.issued_names:
        issued_list = format_truncated_list(result.issued_names, _MAX_LISTED_NAMES)
        click.echo(f"New certificates in {output_directory}: {issued_list}")
    if unchanged_ids := sorted(set(client_ids) - set(result.issued_names)):
        unchanged_list = format_truncated_list(unchanged_ids, _MAX_LISTED_NAMES)
        click.echo(f"Unchanged: {unchanged_list} (to replace a certificate, add --revoke ID)")
    if result.config_backup_path:
        click.echo(f"{CONFIG_FILE} was regenerated. Your edited version is now {result.config_backup_path}")
    if result.needs_restart:
        click.secho("Restart the broker to apply the changes. An active run resumes after the restart.", bold=True)
    if COORDINATOR_NAME in result.issued_names:
        credentials = quote(str(output_directory / COORDINATOR_NAME))
        click.echo(f"\nThe broker:       mosquitto -c {quote(str(output_directory / CONFIG_FILE))}")
        click.echo(f"The coordinator:  fedbn-coordinator serve TASK.toml --credentials {credentials}")
    if APPARMOR_PROFILE_PATH.exists():
        click.echo(f"\n{format_apparmor_instructions(output_directory.resolve(), CONFIG_FILE)}\n")
    if example_id := next((name for name in result.issued_names if name != COORDINATOR_NAME), None):
        credentials = quote(f"./{example_id}")
        click.echo(f"Each device:      edge-client join --credentials {credentials} --data PATH")
        click.echo(
            f"\nCopy to each device only its own directory, such as {output_directory / example_id}. "
            f"It connects to {result.url}"
        )
