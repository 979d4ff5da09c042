"""`mlxcluster.train(...)`: the `train` command as a function."""

import hashlib
import inspect
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mlxcluster import user_code
from mlxcluster.cli import train as command
from mlxcluster.cli.train_arguments import parse_train_arguments
from mlxcluster.cli.unknown_names import Names, algos
from mlxcluster.cluster import program
from mlxcluster.cluster.keys import home
from mlxcluster.cluster.launch.rank_env import read_rank_env
from mlxcluster.data.arithmetic import write_rows
from mlxcluster.errors import InputError
from mlxcluster.training.settings import TrainSettings
from mlxcluster.training.start import check_start

Rows = Iterable[Mapping[str, Any]]


def train(
    *,
    data: str | os.PathLike[str] | Rows | Mapping[str, Rows] | None = None,
    reward: Any = None,
    tools: Any = None,
    environment_factory: Any = None,
    **settings: Any,
) -> Path:
    """Train as `mlxcluster train` does, and return the run folder. Each flag is a keyword.

    `data` may also be rows, or rows by split. `reward` is a function, a name, a pair of either
    and its weight, or a list of those. `tools` and `environment_factory` are as in TRL.
    """
    if importing := user_code.being_imported():
        raise InputError(
            f"{importing.name} trains when it is imported, as each rank does to find its reward "
            'functions. Call mlxcluster.train() under: if __name__ == "__main__":'
        )
    algo = str(settings.get("algo"))
    names = Names(algo if algo in algos().names else TrainSettings.algo)
    names.refuse_keywords("mlxcluster.train()", settings)
    if data is not None:
        settings["data"] = data if isinstance(data, str | os.PathLike) else _stored(data)
    several = isinstance(reward, list) or (isinstance(reward, tuple) and not _is_weighted(reward))
    if reward is not None:
        settings["reward"] = list(map(_spec, reward if several else [reward]))
    if tools:
        settings["tools"] = [*map(_named, tools if isinstance(tools, list | tuple) else [tools])]
    if isinstance(environment_factory, Mapping):
        settings["environment"] = [f"{x}={_named(y)}" for x, y in environment_factory.items()]
    elif environment_factory is not None:
        settings["environment"] = [_named(environment_factory)]
    rank_env = read_rank_env()
    arguments = list(_flags((program.DEFAULTS if rank_env.size > 1 else {}) | settings))

    parsed = parse_train_arguments(arguments)
    given, folder = parsed.settings, Path()
    starts_ranks = rank_env.size == 1 and (given.local or given.hostfile or (given.nodes or 1) > 1)
    for setting, name in user_code.in_process_specs(vars(given)) if starts_ranks else ():
        raise InputError(
            f"Other processes cannot find the {setting.removesuffix('s')} {name}. Define it with "
            "def or class, at the top level of a .py file."
        )
    if starts_ranks or parsed.dry_run:  # No rank runs here to report the folder.
        folder = check_start(parsed.plan()).path
        arguments.append(f"--out={folder}")
    return command.run(arguments) or folder


def _flags(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if name == "local" and isinstance(value, list | tuple):
            yield f"--local={','.join(map(str, value))}"
        elif isinstance(value, Mapping):
            yield f"--{flag}={json.dumps(value)}"
        elif isinstance(value, bool):
            if value or not (name == "dry_run" or name.startswith("no_")):
                yield f"--{flag}" if value else f"--no-{flag}"
        elif value is not None:
            for item in value if isinstance(value, list | tuple) else [value]:
                yield f"--{flag}={item}"


def _is_weighted(reward: tuple[Any, ...]) -> bool:
    return len(reward) in (2, 3) and isinstance(reward[1], int | float)


def _spec(reward: Any) -> str:
    """A reward as a `--reward` value. A triple ends in the `range` of steps in which it counts."""
    if isinstance(reward, tuple) and _is_weighted(reward):
        spec = f"{_spec(reward[0])}:{reward[1]}"
        if len(reward) == 2:
            return spec
        if isinstance(steps := reward[2], range) and steps and steps.step == 1:
            return f"{spec}@{steps.start}-{steps[-1]}"
    if isinstance(reward, str):
        return reward
    if not callable(reward):
        raise InputError(
            f"A reward is a function, a name, (reward, weight) or (reward, weight, range of "
            f"steps), not {reward!r}."
        )
    return _named(reward, "reward")


def _named(function: Any, anonymous: str = "function") -> str:
    """A function or a class as a flag's value: by its file, or else for this process alone."""
    if isinstance(function, str | os.PathLike):
        return str(function)
    if not callable(function):
        raise InputError(
            f"A tool or an environment_factory must be callable, not {function!r:.60}."
        )
    name = getattr(function, "__name__", None) or getattr(function, "func", type(function)).__name__
    module = inspect.getmodule(function)
    file = Path(getattr(module, "__file__", None) or "")
    if module and file.suffix == ".py" and getattr(module, name, None) is function:
        user_code.adopt(file.resolve(), module)
        return f"{file.resolve()}:{name}"
    return user_code.offer(name if name.isidentifier() else anonymous, function)


def _stored(data: Any) -> Path:
    """Write rows to the state folder, named by content, where a resume or evaluation finds them."""
    splits = data if isinstance(data, Mapping) else {"rows": data}
    if isinstance(data, Mapping) and not {"train"} <= {*data} <= {"train", "validation", "test"}:
        raise InputError(
            f"data has the keys {', '.join(map(str, data))}. Pass a list of rows, or lists under "
            "train and perhaps validation and test."
        )
    texts = {split: "".join(_lines(rows)) for split, rows in splits.items()}
    folder = home() / "data" / hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16]
    for split, text in texts.items():
        write_rows(folder / f"{split}.jsonl", text)
    return folder


def _lines(rows: Any) -> Iterator[str]:
    rows = rows.to_dict("records") if hasattr(rows, "iloc") else rows  # pandas
    if not isinstance(rows, Iterable) or isinstance(rows, str):
        raise InputError(f"data must be a path, a hub name or rows, not {rows!r:.60}.")
    for number, row in enumerate(rows, 1):
        try:
            values = {"prompt": row} if isinstance(row, str | list) else dict(row)
            yield json.dumps(values, default=lambda x: x.tolist()) + "\n"
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"Row {number} of data is not a dict of text, numbers and lists: {row!r:.80}"
            ) from error
