"""Declaring settings, and turning what users typed into checked values."""

import dataclasses
import functools
import inspect
import math
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from mlxcluster.errors import InputError, did_you_mean
from mlxcluster.passwords import masked_url, unmasked_url

S = TypeVar("S", bound="Settings")

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TRUTH |= {"1": True, "0": False}


def setting(default: Any, help: str, **details: Any) -> Any:
    """A dataclass field that is also a setting. `details` are the optional fields of Option."""
    return dataclasses.field(default=default, metadata={"help": help, **details})


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Nested:
    """A file's value that no setting takes. It is refused once its name is known to be one."""

    line: int


@dataclass(frozen=True, kw_only=True)
class Option:
    name: str
    section: str
    kind: type
    choices: tuple[str, ...]
    repeats: bool
    optional: bool
    default: Any
    help: str
    metavar: str | None = None
    at_least: float = -math.inf
    above: float = -math.inf
    at_most: float = math.inf
    below: float = math.inf
    # Setting this one in a layer discards lower layers' values of these.
    replaces: tuple[str, ...] = ()
    # The value may also be given without its flag.
    positional: bool = False
    aliases: tuple[str, ...] = ()
    # It may hold a password, which is masked wherever the settings are stored or sent.
    is_url: bool = False

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    def parse(self, raw: Any, where: str) -> Any:
        """Check a value from a flag or a file. `where` names its origin in errors."""
        if raw is None and (self.optional or self.repeats):
            return () if self.repeats else None
        if self.repeats:
            items = raw if isinstance(raw, list | tuple) else [raw]
            return tuple(self._parse_one(item, where) for item in items)
        return self._parse_one(raw, where)

    def _parse_one(self, raw: Any, where: str) -> Any:
        def refuse(expected: str) -> InputError:
            shown = masked_url(repr(raw)) if self.is_url else repr(raw)
            return InputError(f"{where} must be {expected}, not {shown}.")

        if isinstance(raw, Nested):
            raise InputError(
                f"{where} must be a value or a list of values (line {raw.line}). Settings are not "
                "nested, and text with braces or colons needs quotes."
            )
        if not isinstance(raw, str | int | float):
            raise refuse("a single value")
        text = str(raw)
        word = text.strip().lower()
        if self.kind is bool:
            if word not in _TRUTH:
                raise refuse("true or false")
            return _TRUTH[word]
        if self.choices:
            if word not in self.choices:
                raise refuse("one of " + ", ".join(self.choices))
            return word
        if self.kind is str:
            return unmasked_url(text) if self.is_url else text
        try:
            number = self.kind(text)
        except ValueError:
            raise refuse("a whole number" if self.kind is int else "a number") from None
        if self.kind is float and not math.isfinite(number):
            raise refuse("a finite number")
        if number < self.at_least:
            raise refuse(f"at least {self.at_least}")
        if number <= self.above:
            raise refuse(f"above {self.above}")
        if number > self.at_most:
            raise refuse(f"at most {self.at_most}")
        if number >= self.below:
            raise refuse(f"below {self.below}")
        return number


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of every group of settings. A group's docstring opens with its help title."""

    def __post_init__(self) -> None:
        """A group checks its settings against each other here."""

    @classmethod
    def check(cls, raw: Mapping[str, Any], file: str | None = None) -> dict[str, Any]:
        """One layer of settings, checked: from flags, or from `file`."""
        known = options(cls)
        layer = {}
        for key, value in raw.items():
            if key not in known:
                raise InputError(f"{file}: there is no setting {key!r}.{did_you_mean(key, known)}")
            layer[key] = known[key].parse(value, f"{file}: {key}" if file else known[key].flag)
        return layer

    @classmethod
    def merge(cls: type[S], *layers: Mapping[str, Any]) -> S:
        """Settings from checked layers, of which later ones win."""
        known = options(cls)
        values: dict[str, Any] = {}
        for layer in layers:
            for key, value in layer.items():
                for replaced in known[key].replaces if value is not None else ():
                    values.pop(replaced, None)
            values.update(layer)
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `check` reads back. They hold no password."""
        values = {}
        for name, option in options(type(self)).items():
            value = getattr(self, name)
            if option.is_url and value:
                value = masked_url(value)
            values[name] = list(value) if isinstance(value, tuple) else value
        return values

    def urls_with_passwords(self) -> dict[str, str]:
        """The URLs that hold a password, keyed by their masked forms."""
        urls = (getattr(self, name) for name, x in options(type(self)).items() if x.is_url)
        return {masked_url(url): url for url in urls if url and masked_url(url) != url}


def options(cls: type[Settings]) -> Mapping[str, Option]:
    """A class's settings by name, section by section in the order of its bases."""
    return _options(typing.cast(type, cls))  # mypy takes a dataclass's type to be unhashable.


@functools.cache
def _options(cls: type) -> Mapping[str, Option]:
    fields = {field.name: field for field in dataclasses.fields(cls)}
    found: dict[str, Option] = {}
    for group in cls.__mro__:
        for name, hint in inspect.get_annotations(group).items():
            if name in fields and name not in found:
                section = (group.__doc__ or "").split(".")[0]
                found[name] = _describe(fields[name], hint, section)
    return found


def _describe(field: "dataclasses.Field[Any]", hint: Any, section: str) -> Option:
    optional = type(None) in typing.get_args(hint)
    repeats = typing.get_origin(hint) is tuple
    if optional or repeats:
        hint = typing.get_args(hint)[0]
    choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
    return Option(
        name=field.name,
        section=section,
        kind=str if choices else hint,
        choices=choices,
        repeats=repeats,
        optional=optional,
        default=field.default,
        **field.metadata,
    )
