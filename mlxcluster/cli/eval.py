"""`mlxcluster eval NAME`: the evaluators that are installed, found by entry point."""

import argparse
from importlib.metadata import entry_points

from mlxcluster.cli.run_command import run_command


def run(arguments: list[str]) -> None:
    evaluators = {point.name: point.load() for point in entry_points(group="mlxcluster.evaluators")}
    parser = argparse.ArgumentParser("mlxcluster eval", description="Measure a model.")
    names = parser.add_subparsers(dest="name", required=True, metavar="NAME")
    for name, command in sorted(evaluators.items()):
        names.add_parser(name, help=command.description, add_help=False)
    name = parser.parse_args(arguments[:1] or ["--help"]).name
    run_command(evaluators[name], ["eval", name], arguments[1:])
