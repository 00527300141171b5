"""Options shared by several `edge-client` subcommands."""

from fedbn.cli import option

profile_option = option(
    "--profile", metavar="NAME", help="A built-in board profile, or the path of a TOML profile.  [default: detected]"
)
