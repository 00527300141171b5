"""JSON output shared by the `edge-client` subcommands."""

import json

import click


def print_json_record(record: object) -> None:
    """Print the msgspec `record` as one line of JSON.

    Uses `json.dumps`, which escapes non-ASCII text. `msgspec.json.encode` would write terminal control characters
    above U+007F unescaped, and rejects the surrogates in a file name that is not valid UTF-8.
    """
    import msgspec

    click.echo(json.dumps(msgspec.to_builtins(record)))
