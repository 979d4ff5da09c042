"""`--data arithmetic`: word problems with small numbers, generated from model-written templates.

They are easy enough that a model of 135M parameters gets some right, which GRPO needs to start
from. Problems with the same numbers and operations are all in one split, whatever their words,
so no held-out sum has been trained on.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from mlxcluster import disk
from mlxcluster.arrays.random import Stream
from mlxcluster.cluster.keys import home
from mlxcluster.errors import InputError

T = TypeVar("T")

NAME = "arithmetic"
VERSION = 1  # The version of the problem set. Results on different versions cannot be compared.
SIZES = {"train": 2000, "validation": 200, "test": 400}
LARGEST, LARGEST_FACTOR = 30, 9

NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Fatima", "Gus", "Hana", "Ivo", "Jo", "Kofi", "Lena")
THINGS = ("apples", "books", "coins", "cups", "eggs", "marbles", "pencils", "shells", "stamps")
STORIES = {
    "{a} + {b}": (
        "{who} has {a} {things} and finds {b} more. How many {things} does {who} have now?",
        "There are {a} {things} in one box and {b} in another. How many are there in all?",
    ),
    "{a} - {b}": (
        "{who} has {a} {things} and gives away {b}. How many {things} does {who} have left?",
        "A box holds {a} {things}. {who} takes out {b}. How many are still in the box?",
    ),
    "{a} * {b}": (
        "{who} has {a} bags with {b} {things} in each. How many {things} is that in all?",
        "Each of {a} shelves holds {b} {things}. How many {things} are there in all?",
    ),
    "{a} + {b} - {c}": (
        "{who} has {a} {things}, buys {b} more and then loses {c}. How many are left?",
    ),
}


def problems() -> dict[str, list[dict[str, str]]]:
    """The problems by split, with GSM8K's columns."""
    return fill_splits(_endless())


def fill_splits(endless: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    """Takes problems until each split has its size. Those with one key go to one split."""
    splits: dict[str, list[T]] = {split: [] for split in SIZES}
    for key, problem in endless:
        split = split_of(key)
        if len(splits[split]) < SIZES[split]:
            splits[split].append(problem)
        elif all(len(splits[name]) == size for name, size in SIZES.items()):
            break
    return splits


def split_of(identity: str) -> str:
    tenth = hashlib.sha256(identity.encode()).digest()[0] % 10
    return "test" if tenth < 2 else "validation" if tenth < 3 else "train"


def files() -> dict[str, list[Path]]:
    found = functools.cache(problems)
    return generated_files(f"{NAME}-{VERSION}", SIZES, lambda split: found()[split])


def generated_files(
    name: str, splits: Iterable[str], rows_of: Callable[[str], Iterable[Mapping[str, Any]]]
) -> dict[str, list[Path]]:
    """Written to the state folder on first use."""
    paths = {split: home() / "data" / name / f"{split}.jsonl" for split in splits}
    for split, path in paths.items():
        if not path.exists():
            write_rows(path, "".join(json.dumps(row) + "\n" for row in rows_of(split)))
    return {split: [path] for split, path in paths.items()}


def write_rows(path: Path, text: str) -> None:
    """Write atomically, since other ranks may be writing the same file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with disk.replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Set MLXCLUSTER_HOME to another folder."
        ) from error


def _endless() -> Iterator[tuple[str, dict[str, str]]]:
    """An endless stream of distinct problems, each with a key that ignores the order of terms."""
    stream, seen = Stream(NAME, VERSION), set()

    def below(count: int) -> int:
        return int(stream.uniform(1)[0] * count)

    while True:
        form = list(STORIES)[below(len(STORIES))]
        a, b, c = (2 + below((LARGEST_FACTOR if "*" in form else LARGEST) - 1) for _ in range(3))
        answer = dict(zip(STORIES, (a + b, a - b, a * b, a + b - c), strict=True))[form]
        words = {"who": NAMES[below(len(NAMES))], "things": THINGS[below(len(THINGS))]}
        question = STORIES[form][below(len(STORIES[form]))].format(a=a, b=b, c=c, **words)
        if answer > 1 and question not in seen:
            seen.add(question)
            working = f"{form.format(a=a, b=b, c=c)} = {answer}"
            identity = form.format(a=max(a, b), b=min(a, b), c=c)
            yield identity, {"question": question, "answer": f"{working}\n#### {answer}"}
