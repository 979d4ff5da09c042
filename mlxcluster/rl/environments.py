"""Environments, with TRL's contract: `reset(**row)`, `get_reward()`, and other methods as tools.

Beyond it, one that has `on_reply(text)` answers the turns that call no tool, so it can just talk.
"""

import copy
import functools
import inspect
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlxcluster.data import Example
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.lm.template import Tools
from mlxcluster.rl import textarena
from mlxcluster.rl.calls import Call, CallThread, Outcome, TimedOut
from mlxcluster.rl.settings import NONE, EpisodeSettings
from mlxcluster.rl.tools import Loaded, Tool, as_text, load_callables, load_tools, schemas_of
from mlxcluster.user_code import blame

RESET, ON_REPLY, GET_REWARD = "reset", "on_reply", "get_reward"
COLUMN = "environment"
_UNNAMED = ""
_SPEC = re.compile(r"((?P<name>[^=/\\:]+)=)?(?P<factory>.*)", re.DOTALL)


class EnvironmentFailed(ClusterError):
    pass


class Instance:
    """What one episode acts on: the run's tools, and an environment if it has one."""

    def __init__(self, tools: Sequence[Tool], factory: Tool | None, timeout_s: float) -> None:
        self.thread, self.environment = CallThread(timeout_s), None
        self.tools = list(tools)
        if factory:
            made = self.thread.call(factory, {}).outcome()
            self.environment = textarena.adapted(_value(made, "Making the environment", factory))
            if not self.has(RESET):
                raise InputError(f"The environment {self.name} has no method reset. Add one.")
            methods = inspect.getmembers(type(self.environment), inspect.isfunction)
            names = (name for name, _ in methods if name not in (RESET, ON_REPLY, GET_REWARD))
            self.tools += [getattr(self.environment, x) for x in names if not x.startswith("_")]

    @property
    def name(self) -> str:
        if isinstance(self.environment, textarena.TextArena):
            return self.environment.name
        return type(self.environment).__name__

    def has(self, method: str) -> bool:
        return callable(getattr(self.environment, method, None))

    def tool(self, name: str) -> Tool:
        def unknown(**_: Any) -> None:
            raise ValueError(f"Tool {name} not found.")

        return next((tool for tool in self.tools if tool.__name__ == name), unknown)

    def reset(self, row: Mapping[str, Any], where: str, *, seed: int, own_seed: int) -> str:
        """Gives the text to append to the prompt. `seed` is the group's.

        Resets run one at a time, so that the global generators can be seeded for each.
        """
        if not self.has(RESET):
            return ""
        reset = getattr(self.environment, RESET)
        parameters = inspect.signature(reset).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        arguments = {name: x for name, x in row.items() if takes_all or name in parameters}
        if "seed" in parameters and arguments.get("seed") is None:
            arguments["seed"] = seed
        random.seed(own_seed)
        np.random.seed(own_seed)
        call = self.thread.call(reset, copy.deepcopy(arguments))
        return self._text(RESET, call, where) or ""

    def start(self, method: str, *arguments: Any) -> Call:
        return self.thread.call(
            functools.partial(getattr(self.environment, method), *arguments), {}
        )

    def answer(self, call: Call, where: str) -> str | None:
        return self._text(ON_REPLY, call, where)

    def reward(self, call: Call, where: str) -> float | None:
        value = self._value(GET_REWARD, call, where)
        if value is None or (hasattr(value, "__float__") and math.isfinite(value)):
            return None if value is None else float(value)
        raise EnvironmentFailed(
            f"{self.name}.{GET_REWARD} returned {value!r:.60} for {where}. Return a finite number, "
            "or None where it does not apply."
        )

    def _text(self, method: str, call: Call, where: str) -> str | None:
        value = self._value(method, call, where)
        if not isinstance(value, str | list | None):
            raise EnvironmentFailed(
                f"{self.name}.{method} returned {value!r:.60} for {where}. Return text or None."
            )
        return None if value is None else as_text(f"{self.name}.{method}", Outcome(value))

    def _value(self, method: str, call: Call, where: str) -> Any:
        what = f"{self.name}.{method} on {where}"
        return _value(call.outcome(), what, getattr(self.environment, method))


class Environments:
    """A run's tools and environments. Instances are made as they are needed, and reused."""

    def __init__(self, settings: EpisodeSettings) -> None:
        self.settings = settings
        tools = [load_tools(spec) for spec in settings.tools]
        self._tools = [tool for loaded in tools for tool in loaded.functions]
        self._factories: dict[str, Tool] = {}
        factories = [self._add(spec) for spec in settings.environment]
        # The settings that load the same again, from any working folder.
        self.specs: dict[str, Any] = {
            "tools": tuple(loaded.spec for loaded in tools),
            "environment": tuple(loaded.spec for loaded in factories),
        }
        self.files = [loaded.file for loaded in (*tools, *factories) if loaded.file]

        firsts = {name: self._new(name) for name in self._factories or [_UNNAMED]}
        self._pool = {name: [first] for name, first in firsts.items()}
        self._schemas = {name: schemas_of(first.tools) for name, first in firsts.items()}
        self._classes = [first.name for first in firsts.values() if self._factories]
        self.have_state = bool(self._factories)
        self.talk = any(first.has(ON_REPLY) for first in firsts.values())
        self.reward_names = [*dict.fromkeys(x.name for x in firsts.values() if x.has(GET_REWARD))]
        self.tool_names = [*dict.fromkeys(t.__name__ for x in firsts.values() for t in x.tools)]

    @classmethod
    def of(cls, settings: EpisodeSettings) -> "Environments | None":
        return cls(settings) if {*settings.tools, *settings.environment} - {NONE} else None

    @property
    def summary(self) -> dict[str, str]:
        lines = {"Tools": ", ".join(self.tool_names), "Environment": ", ".join(self._classes)}
        return {heading: text for heading, text in lines.items() if text}

    def schemas(self, example: Example) -> Tools:
        return self._schemas[self._name_for(example)] or None

    def row_for_reset(self, example: Example, columns: Sequence[str]) -> dict[str, Any]:
        skipped = COLUMN if self._name_for(example) else None
        values = {name: example.row.get(name) for name in columns if name != skipped}
        return {"prompt": example.prompt} | values

    def instances(self, examples: Sequence[Example]) -> list[Instance]:
        """One for each. This takes back those given out before, unless a call still runs there."""
        free = {name: [x for x in pool if x.thread.is_free] for name, pool in self._pool.items()}
        used, found = defaultdict[str, int](int), []
        for name in map(self._name_for, examples):
            if used[name] == len(free[name]):
                free[name].append(self._new(name))
            found.append(free[name][used[name]])
            used[name] += 1
        self._pool = free
        return found

    def _new(self, name: str) -> Instance:
        return Instance(self._tools, self._factories.get(name), self.settings.tool_timeout)

    def _name_for(self, example: Example) -> str:
        if _UNNAMED in self._pool:
            return _UNNAMED
        if (name := str(example.row.get(COLUMN))) not in self._pool:
            raise InputError(
                f"Its {COLUMN} column is {name!r:.60}. It must be one of: {', '.join(self._pool)}."
            )
        return name

    def _add(self, spec: str) -> Loaded:
        parts = _SPEC.fullmatch(spec)
        assert parts
        name, factory = parts["name"] or _UNNAMED, parts["factory"]
        if self._factories and (name in self._factories or _UNNAMED in (name, *self._factories)):
            raise InputError("Give each of several environments its own name: NAME=FILE.py:Class.")
        if factory.startswith(textarena.PREFIX):
            loaded = Loaded(factory, [textarena.factory(factory.removeprefix(textarena.PREFIX))])
        elif factory.lower().endswith(".py"):
            raise InputError(f"--environment {spec} names no class. Write {spec}:Class.")
        else:
            loaded = load_callables(factory, "environment")
        [self._factories[name]] = loaded.functions
        return loaded._replace(spec=f"{name}={loaded.spec}") if name else loaded


def _value(outcome: Outcome, what: str, function: Callable[..., Any]) -> Any:
    """Only a tool's failure is the model's to see. Any other stops the run."""
    if isinstance(outcome.error, TimedOut):
        raise EnvironmentFailed(
            f"{what}: {outcome.error} If it is just slow, raise --tool-timeout."
        )
    if isinstance(outcome.error, ClusterError):
        raise outcome.error
    if outcome.error:
        code = getattr(
            function.__init__ if inspect.isclass(function) else function, "__code__", None
        )
        file = Path(code.co_filename if code else "")
        raise EnvironmentFailed(f"{what} failed: {blame(outcome.error, file)}") from outcome.error
    return outcome.value
