"""Which options of a request a server takes, and up to what value, learned from its errors."""

import re
from typing import Any

from evaluation.judges.failures import ErrorReply

REPLY_TOKENS, REASONING_TOKENS = 256, 4096
_NAMES_OF_N = {"n", "choice", "choices", "candidate", "candidates", "candidatecount", "best_of"}


class ServerOptions:
    def __init__(self) -> None:
        self.reply_tokens = REPLY_TOKENS
        self._refused: set[str] = set()
        self._caps: dict[str, int] = {}

    def allowed(self, wanted: dict[str, Any]) -> dict[str, Any]:
        options = wanted | {"max_tokens": self.reply_tokens}
        if "max_tokens" in self._refused:  # Reasoning models do that, and need room to think.
            options["max_completion_tokens"] = REASONING_TOKENS
        for name in options.keys() & self._caps:
            options[name] = min(options[name], self._caps[name])
        if options.get("n") == 1:
            del options["n"]
        return {k: v for k, v in options.items() if k.removeprefix("top_") not in self._refused}

    def learn_from(self, error: ErrorReply, sent: dict[str, Any]) -> bool:
        """Whether the error was about an option, so that the next request will differ."""
        words = set(re.findall(r"[\w\\]+", f"{error.param} {error.message}".lower()))
        named = {name.removeprefix("top_") for name in sent.keys() & words} - {"n"}
        is_bad_request = error.status in (400, 422)
        # The question was answered once already, so n is at fault however the server words it.
        blames_n = (is_bad_request and not named) or (words & _NAMES_OF_N and error.status != 429)
        if "n" in sent and blames_n:
            self._cap("n", _limit_in(error.message, sent["n"]) or sent["n"] // 2)
            return True
        if not named or "context" in words or not (is_bad_request or error.status in (200, 403)):
            return False
        if "logprobs" in named and (limit := _limit_in(error.message, sent["top_logprobs"])):
            self._cap("top_logprobs", limit)
        else:
            self._refused |= named
        return True

    def _cap(self, name: str, limit: int) -> None:
        self._caps[name] = min(limit, self._caps.get(name, limit))


def _limit_in(message: str, sent: int) -> int | None:
    """The 8 of "n must be from 1 to 8, not 20"."""
    found = re.findall(r"(?<![\w.-])(\d+)(?![\w-]|\.\d)( \(exclusive)?", message)
    numbers = [int(digits) - bool(exclusive) for digits, exclusive in found]
    return max((number for number in numbers if 1 < number < sent), default=None)
