"""The `edge-client` command and its subcommands."""
