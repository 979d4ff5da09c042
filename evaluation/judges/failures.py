"""The ways in which a judge gives no rating."""

import contextlib
import email.utils
import time
from collections.abc import Mapping
from typing import Any

from mlxcluster.errors import ClusterError

# Why a judgement is missing, as the journal and summary.json name it.
FAILED, REFUSED, TOO_LONG = "failed", "refused", "too long"
ADVICE = {
    FAILED: "",
    REFUSED: " Another --judge-model may rate such texts.",
    TOO_LONG: " Use a judge with a longer context. In Ollama, raise OLLAMA_CONTEXT_LENGTH.",
}
DOES_NOT_FIT = "the texts do not fit in the judge's context"
_STATUS_OF_CODE = {"invalid_api_key": 401, "insufficient_quota": 402, "model_not_found": 404}


class JudgeError(ClusterError):
    """A fatal error: further questions would fail too."""


class Unrated(Exception):
    """This question got no rating."""

    def __init__(self, problem: str, reason: str = FAILED, may_pass: bool = False) -> None:
        super().__init__(problem)
        self.reason = reason
        self.may_pass = may_pass


class ErrorReply(Exception):
    """A server's error. Gateways send theirs with status 200, and the real status in the body."""

    def __init__(self, status: int, error: Any, headers: Mapping[str, str]) -> None:
        fields = error if isinstance(error, dict) else {}
        self.message = excerpt(fields.get("message") or error or "no message").rstrip(".")
        self.param = str(fields.get("param") or "")
        self.codes = [str(fields.get("code")), str(fields.get("type"))]
        self._headers = headers
        super().__init__(f"HTTP {status}: {self.message}")

        named = [_STATUS_OF_CODE[code] for code in self.codes if code in _STATUS_OF_CODE]
        if status == 200 and self.codes[0].isdecimal():
            status = int(self.codes[0])
        elif status == 200 and "invalid_request_error" in self.codes:
            status = 400
        self.status = named[0] if named else status

    @property
    def may_pass(self) -> bool:
        return not 400 <= self.status < 500 or self.status in (408, 409, 429)

    @property
    def reason(self) -> str:
        said = " ".join([*self.codes, self.message]).lower().replace("_", " ")
        if any(sign in said for sign in ("content filter", "content policy", "was flagged")):
            return REFUSED
        too_long = ("context length", "context size", "context window", "too long")
        is_too_long = self.status == 413 or any(sign in said for sign in too_long)
        return TOO_LONG if is_too_long and self.status not in (408, 429, 504) else FAILED

    @property
    def retry_after_s(self) -> float:
        """The header holds seconds or a date. OpenAI also sends milliseconds."""
        with contextlib.suppress(KeyError, ValueError):
            return float(self._headers["retry-after-ms"]) / 1000
        with contextlib.suppress(KeyError, ValueError):
            return float(self._headers["retry-after"])
        with contextlib.suppress(KeyError, ValueError):
            date = email.utils.parsedate_to_datetime(self._headers["retry-after"])
            return date.timestamp() - time.time()
        return 0.0


def excerpt(said: object) -> str:
    return " ".join(str(said).split())[:300]
