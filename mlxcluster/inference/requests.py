"""What an engine is asked for, and what it answers. Both travel between ranks as JSON."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from mlxcluster.arrays.random import Stream

# A token's log-probability, and the likeliest tokens in its place with theirs.
Score: TypeAlias = tuple[float, Sequence[tuple[int, float]]]
NO_TOKEN = -1  # The one `Token` of a request for none.


class Request(NamedTuple):
    """For one completion."""

    id: int  # Not negative.
    tokens: list[int]
    prompt_tokens: int  # Any after these were written before the request moved to this engine.
    max_tokens: int
    end_tokens: Collection[int]
    adapter: int = 1  # As in a `Piece`.
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: Sequence[int] = (0,)
    logprobs: int | None = None  # How many of the likeliest tokens to report.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Sequence[tuple[int, float]] = ()
    client: str = ""  # Clients get equal shares of the batch.
    scope: str = ""  # Only requests of one scope share a prefix.
    scored: bool = False  # Give each token's log-probability by the full softmax at `temperature`.
    noise: Stream | None = None  # In place of `seed`, for a request that never leaves its process.
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # As in transformers, it counts the prompt's tokens too.
    grammar: str = ""  # See `grammar.py`. Its own end tokens replace `end_tokens`.
    scores_prompt: bool = False

    @property
    def reads_its_tokens(self) -> bool:
        """Whether choosing a token depends on which were chosen before."""
        is_penalized = self.presence_penalty or self.frequency_penalty
        return bool(is_penalized or self.repetition_penalty != 1 or self.grammar)


class Token(NamedTuple):
    request: int
    token: int
    finish: str | None  # On a request's last: "stop" for an end token, or else "length".
    cached_tokens: int  # How much of the prompt did not have to be read.
    logprob: float = 0.0
    likeliest: Sequence[tuple[int, float]] = ()
    error: str = ""  # Why the request has failed. There is then no token.
    prompt_scores: Sequence[Score] = ()  # On the first: of each of the prompt's but its first.
