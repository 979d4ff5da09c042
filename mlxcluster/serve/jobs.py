"""What an engine is asked for, and what it answers. Both travel between ranks as JSON."""

from collections.abc import Sequence
from typing import NamedTuple


class Job(NamedTuple):
    """One completion."""

    id: int
    tokens: list[int]
    prompt_tokens: int  # Any after these were written before the job moved to this engine.
    max_tokens: int
    end_tokens: Sequence[int]
    adapted: bool = True
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: Sequence[int] = (0,)
    logprobs: int | None = None  # How many of the likeliest tokens to report.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Sequence[tuple[int, float]] = ()
    client: str = ""  # Clients get equal shares of the batch.
    scope: str = ""  # Only jobs of one scope share a prefix.


class Token(NamedTuple):
    job: int
    token: int
    finish: str | None  # On a job's last: "stop" for an end token, or else "length".
    cached_tokens: int  # How much of the prompt did not have to be read.
    logprob: float = 0.0
    likeliest: Sequence[tuple[int, float]] = ()
