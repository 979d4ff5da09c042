"""From a chat completion to the judge's rating."""

import re
from typing import Any

from evaluation.geval import digit_weights, find_score

_NOT_LETTER_OR_DIGIT = re.compile(r"<0x[0-9A-F]{2}>|\\x[0-9a-f]{2}|^bytes:|[^A-Za-z0-9]")
_DECLINES = re.compile(
    r"\bI(?: can(?:not|.?t)| won.t| will not| must decline|(?: am|.m) (?:unable|not able))"
    r"(?: to)? (?:help|assist|comply|fulfil|provide|rate|evaluate|engage|continue|do th)"
)


def reply_of(choice: Any) -> str:
    return getattr(choice.message, "content", None) or ""


def refusal_of(choice: Any) -> str | None:
    """What the judge said, if it declined. Most servers put that in an ordinary reply."""
    reply = reply_of(choice)
    if refusal := getattr(choice.message, "refusal", None):
        return str(refusal)
    if choice.finish_reason in ("content_filter", "refusal"):
        return reply or "its content filter stopped the reply"
    answer = reply.rpartition("</think>")[2]
    declines = "<think>" not in answer and _DECLINES.search(answer)
    return answer if declines and score_position(choice) is None else None


def score_position(choice: Any) -> int | None:
    """The rating's position in the reply, or None if a truncated reply did not reach it."""
    reply = reply_of(choice)
    at = find_score(reply)
    if at is not None and choice.finish_reason == "length":
        before, after = reply[:at], reply[at + 1 :]
        opens_with_it = re.fullmatch(r"\W*(score)?\W*", before, re.IGNORECASE) and after
        return at if opens_with_it else None
    return at


def weights_of(choice: Any, at: int) -> dict[int, float] | None:
    """The probability of each digit at the rating's position, if the server reported them.

    Servers spell tokens in several ways, and may report hidden reasoning too, so the reply is
    found among the tokens by its letters and digits alone. mlx-lm's server names an arbitrary
    one of the top tokens as the one it chose; in a greedy reply, that was the likeliest.
    """
    reply, entries = reply_of(choice), getattr(choice.logprobs, "content", None) or []
    options = [_options(entry) for entry in entries]
    named = [entry.token or "" for entry in entries]
    likeliest = [max(pairs, key=lambda pair: pair[1])[0] for pairs in options]
    for tokens in (named, likeliest):
        owners = [i for i, token in enumerate(tokens) for _ in _plain(token)]
        if (start := "".join(map(_plain, tokens)).rfind(_plain(reply))) >= 0:
            position = owners[start + len(_plain(reply[:at]))]
            weights = digit_weights(options[position])
            is_known = entries[position].top_logprobs and int(reply[at]) in weights
            return weights if is_known else None
    return None


def _options(entry: Any) -> list[tuple[str, float]]:
    top = [(other.token or "", other.logprob) for other in entry.top_logprobs or ()]
    return top if entry.token in dict(top) else [*top, (entry.token or "", entry.logprob)]


def _plain(text: str) -> str:
    return _NOT_LETTER_OR_DIGIT.sub("", text)
