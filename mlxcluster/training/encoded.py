"""Lazily tokenized examples, so that large data does not delay the first step.

Only tokenizing shows which rows do not fit the model. That is done up front for small data, and for
the largest rows of large data, since those are the likeliest to be over a limit.
"""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np

from mlxcluster.arrays.random import Stream
from mlxcluster.data import Example, Examples
from mlxcluster.errors import InputError

log = logging.getLogger(__name__)

# The budget for the check up front, a few seconds' work. A row costs its text, up to a cap, plus a
# fixed amount.
CHECKED_BYTES, ROW_BYTES, MOST_ROW_BYTES = 3 << 20, 1 << 10, 1 << 16
STAND_IN_TRIES = 1000


class Tokenized(Protocol):
    @property
    def sequences(self) -> Sequence[Sequence[int]]: ...


T = TypeVar("T", bound=Tokenized)


class Tally:
    """The rows that were cut or skipped, by reason."""

    def __init__(self) -> None:
        self._rows: dict[str, dict[str, None]] = {}
        self._is_reported = False

    def add(self, fate: str, example: Example) -> None:
        rows, where = self._rows.setdefault(fate, {}), example.row.where
        if where in rows:
            return
        rows[where] = None
        log.debug(f"{fate}: {where}.")
        if self._is_reported and len(rows).bit_count() == 1:  # At powers of two.
            log.warning(f"{fate}: {len(rows)} so far, the last at {where}.")

    def report(self, *, is_complete: bool = True) -> None:
        """Log the counts so far. Later rows are reported as they occur."""
        self._is_reported = True
        more = "" if is_complete else " Only the largest rows were checked, so more may follow."
        for fate, rows in self._rows.items():
            log.warning(f"{fate}: {len(rows)} of them, the first at {next(iter(rows))}.{more}")


def worth_checking(examples: Examples) -> list[int]:
    sizes = examples.sizes()
    largest_first = np.argsort(-sizes.astype(np.int64), kind="stable")
    costs = np.minimum(sizes[largest_first[: CHECKED_BYTES // ROW_BYTES]], MOST_ROW_BYTES)
    count = np.searchsorted(np.cumsum(costs + ROW_BYTES), CHECKED_BYTES, side="right")
    return sorted(largest_first[:count].tolist())


class Encoded(Generic[T]):
    """A sequence of examples, encoded on access. `encode` returns None for a row to skip.

    A skipped row among the `checked` ones is left out. One that is found later already has a
    position in the data order, so another row replaces it, the same on every rank.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        encode: Callable[[Example], T | None],
        checked: Iterable[int],
    ) -> None:
        self._examples, self._encode = examples, encode
        self.longest = 0  # In tokens, of the sequences that were checked.
        is_kept, is_checked = np.ones(len(examples), bool), np.zeros(len(examples), bool)
        digest = hashlib.sha256()
        for i in checked:
            found = encode(examples[i])
            is_kept[i], is_checked[i] = found is not None, True
            for tokens in found.sequences if found else ():
                digest.update(repr(list(tokens)).encode())
                self.longest = max(self.longest, len(tokens))
        self._rows = np.flatnonzero(is_kept)
        self.is_all_checked = bool(is_checked.all())
        self.tokens_digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> T:
        example = self._example(index)
        for attempt in range(STAND_IN_TRIES):
            if (found := self._encode(example)) is not None:
                return found
            share = Stream("stand-in", index, attempt).uniform(1)[0]
            example = self._example(int(share * len(self)))
        raise InputError(
            f"Hardly a row fits the model: {example.row.where} is the last of {STAND_IN_TRIES} "
            "that do not. Shorten the rows, or pass a model with a longer context."
        )

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def _example(self, index: int) -> Example:
        return self._examples[int(self._rows[index])]
