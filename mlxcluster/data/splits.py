"""Training, validation and test rows, with nothing held out that is also trained on."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.data.examples import Examples

log = logging.getLogger(__name__)

VALIDATION_TENTH, TEST_TENTH = 8, 9
MOST_CARVED_ROWS = 256


@dataclass(frozen=True)
class Splits:
    train: Examples
    validation: Examples
    test: Examples


def split_by_hash(examples: Examples) -> Splits:
    """80% train, 10% validation and 10% test, by a hash of the prompt alone.

    A row keeps its split whatever the seed, the order or the other rows, and equal prompts never
    straddle two splits. Users' held-out results depend on this rule: it must not change.
    """
    tenths = examples.field("tenth")
    train = examples.take(tenths < VALIDATION_TENTH)
    if not train:
        return Splits(examples, examples[:0], examples[:0])
    validation = examples.take(tenths == VALIDATION_TENTH)
    return Splits(train, validation, examples.take(tenths == TEST_TENTH))


def without_overlap(splits: Splits) -> Splits:
    test = _leave_out(splits.test, "Test", splits.train, "training")
    validation = _leave_out(splits.validation, "Validation", splits.train, "training")
    validation = _leave_out(validation, "Validation", test, "test")
    return Splits(splits.train, validation, test)


def carve_validation(splits: Splits) -> Splits:
    """Move some prompts, each with all of its rows, from training to validation."""
    train = splits.train
    for chosen in _candidates(train):
        rest, validation = train.take(~chosen), train.take(chosen)
        if rest and validation and not validation.shares_prompt(rest).any():
            log.info(
                f"There is no validation split, so {len(validation)} of the {len(train)} "
                "training rows are held out for it."
            )
            return replace(splits, train=rest, validation=validation)
    return splits


def _leave_out(held_out: Examples, name: str, other: Examples, other_name: str) -> Examples:
    shared = held_out.shares_prompt(other)
    if shared.any():
        first = held_out[int(shared.argmax())].row.where
        log.warning(
            f"{name} rows whose prompt is also a {other_name} prompt are left out: "
            f"{shared.sum()} of {len(held_out)}, the first at {first}."
        )
    return held_out.take(~shared)


def _candidates(train: Examples) -> Iterator[Host]:
    """Masks of rows to hold out: by the hash rule, and if that fails, one prompt at a time."""
    by_rule = train.take(train.field("tenth") == VALIDATION_TENTH)
    keys, counts = np.unique(by_rule.field("key"), return_counts=True)
    fits = counts <= MOST_CARVED_ROWS
    keys = keys[fits][np.cumsum(counts[fits]) <= MOST_CARVED_ROWS]
    chosen = train.has_key(keys)
    # A prompt that also opens a longer training chat is trained on, so it stays.
    while (shared := train.take(chosen).shares_prompt(train.take(~chosen))).any():
        chosen[np.flatnonzero(chosen)[shared]] = False
    yield chosen

    keys, counts = np.unique(train.field("key"), return_counts=True)
    for key in keys[np.argsort(counts, kind="stable")][:MOST_CARVED_ROWS]:
        yield train.has_key(np.array([key]))
