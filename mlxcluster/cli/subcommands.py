"""Commands of two words, such as `job list`, and the two ways in which they print."""

import json
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.text import Text

from mlxcluster.cli.flags import Parser
from mlxcluster.cli.logs import open_console
from mlxcluster.cli.run_command import run_command
from mlxcluster.command import Command
from mlxcluster.settings import Settings, setting
from mlxcluster.tui.dashboard import queue


@dataclass(frozen=True, kw_only=True)
class JsonSettings(Settings):
    """Output."""

    json: bool = setting(False, "JSON, for programs.")


def run_one_of(name: str, commands: Mapping[str, Command], arguments: list[str]) -> None:
    parser = Parser(f"mlxcluster {name}")
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for word, command in commands.items():
        choices.add_parser(word, help=command.description, add_help=False, prog=word)
    word = parser.parse_args(arguments[:1] or ["--help"]).command
    run_command(commands[word], [name, word], arguments[1:])


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[str]], if_empty: str) -> None:
    """Print a table. Into a pipe, no cell is truncated."""
    console = open_console(0)
    width = shutil.get_terminal_size().columns if console.is_terminal else sys.maxsize
    for line in queue.table(rows, width) if rows[1:] else [[(if_empty, "")]]:
        (text := Text.assemble(*line)).rstrip()
        console.print(text, soft_wrap=True)
