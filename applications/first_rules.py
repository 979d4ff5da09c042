"""Version 1 of `--data-rules`, under which the runs that release 0.1 stored are resumed.

Every row was tokenized beforehand, and validation took the first of the held-out rows.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterable
from typing import TypeVar

from mlxcluster.data import Example
from mlxcluster.training.encoded import Encoded, Tokenized
from mlxcluster.training.prompts import PromptEncoder

T = TypeVar("T", bound=Tokenized)


def encode(
    train: Iterable[Example],
    held_out: Iterable[Example],
    val_examples: int,
    encoder: Callable[[Example], T | None],
    prompts: PromptEncoder,
) -> tuple[Encoded[T], list[T], str]:
    """The training and validation examples, and the fingerprint that their run stored."""
    examples = list(train)
    digest = hashlib.sha256()
    for prompt in filter(None, map(prompts, examples)):
        digest.update(repr((list(prompt.tokens), prompt.example.reference)).encode())
    fitting = filter(None, map(encoder, held_out))
    return (
        Encoded(examples, encoder, range(len(examples))),
        list(itertools.islice(fitting, val_examples)),
        digest.hexdigest()[:16],
    )
