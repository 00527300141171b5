"""The `fedbn-sim` command."""

from pathlib import Path

import click

from fedbn.cli import Command, option
from fedbn.errors import require_modules
from fedbn_sim.compare.cli import compare_command


@click.group()
@click.version_option(package_name="fedbn-edge")
def main() -> None:
    """Run the fedbn-edge demo, or compare federated methods, on one computer."""


@main.command("demo", cls=Command)
@option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="fedbn-demo",
    show_default=True,
    help="Output directory for the data, stores, logs and ONNX files.",
)
@option("--rounds", type=click.IntRange(1), default=20, show_default=True, help="Number of rounds for each method.")
@option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    show_default=True,
    help="Random seed for the data and the initial weights.",
)
def demo_command(out: Path, rounds: int, seed: int) -> None:
    """Train four devices over an MQTT broker, export their models, and compare their accuracy with two baselines."""
    require_modules("demo", "torch", "onnx", "onnxruntime", "amqtt", "mlxtend", "sklearn")
    from fedbn_sim.demo.run import run_demo

    run_demo(out, rounds, seed)


main.add_command(compare_command)
