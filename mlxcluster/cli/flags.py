"""Flags and their help, from a class of settings."""

import argparse
from typing import Any, NoReturn

from mlxcluster.errors import InputError, did_you_mean
from mlxcluster.settings import Option, Settings, options

_BARE = "bare "


class Parser(argparse.ArgumentParser):
    """Yields only the flags that were typed, since only those may override a file."""

    def __init__(self, prog: str, **details: Any) -> None:
        super().__init__(prog, allow_abbrev=False, argument_default=argparse.SUPPRESS, **details)
        self._flags: list[str] = []

    def add_settings(self, settings: type[Settings]) -> None:
        sections: dict[str, Any] = {}
        for option in options(settings).values():
            if option.section not in sections:
                sections[option.section] = self.add_argument_group(option.section)
            details: dict[str, Any] = {"help": describe(option).replace("%", "%%")}
            if option.kind is bool:
                negative = option.name.startswith("no_")
                details["action"] = "store_true" if negative else argparse.BooleanOptionalAction
            else:
                details |= {
                    "action": "append" if option.repeats else "store",
                    "metavar": metavar(option),
                }
            sections[option.section].add_argument(option.flag, *option.aliases, **details)
            if option.positional:
                count, text = "*" if option.repeats else "?", f"The same as {option.flag}."
                self.add_argument(
                    f"{_BARE}{option.name}", nargs=count, metavar=metavar(option), help=text
                )
            self._flags.append(option.flag)

    def given(self, arguments: list[str]) -> dict[str, Any]:
        typed, unknown = self.parse_known_args(arguments)
        if unknown:
            word = unknown[0].split("=")[0]
            raise InputError(
                f"{self.prog} does not take {word}."
                f"{did_you_mean(word, self._flags) or f' See {self.prog} --help.'}"
            )
        return {name.removeprefix(_BARE): raw for name, raw in vars(typed).items()}

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def metavar(option: Option) -> str:
    by_kind = {int: "N", float: "X", bool: ""}.get(option.kind, "TEXT")
    return "|".join(option.choices) or option.metavar or by_kind


def describe(option: Option) -> str:
    if option.default is None or option.repeats or option.kind is bool:
        return option.help
    default = f"{option.default:g}" if option.kind is float else option.default
    return f"{option.help} Default: {default}."
