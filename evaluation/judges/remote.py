"""A judge behind OpenAI's API, or behind any server that imitates it."""

import asyncio
import contextlib
import email.utils
import logging
import os
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Protocol

import openai

from evaluation.geval import SCALE, expectation
from evaluation.judges.cost import Usage
from evaluation.judges.replies import reply_of, score_position, weights_of
from evaluation.judges.settings import JudgeSettings
from mlxcluster.data import Message
from mlxcluster.errors import ClusterError, first_line

log = logging.getLogger(__name__)

SAMPLES = 20  # As in the paper, where a judge gives no probabilities.
TOP_LOGPROBS = 10  # mlx-lm's server allows 11, and OpenAI 20.
REPLY_TOKENS, REASONING_TOKENS = 256, 4096
FIRST_BACKOFF_S, LONGEST_BACKOFF_S, LONGEST_RETRY_AFTER_S = 0.5, 30.0, 300.0
OUTAGE_AFTER_QUESTIONS = 10
# A small model may ramble whatever the prompt says. Asked again, it is held to this form.
_FORM = {
    "type": "json_schema",
    "json_schema": {
        "name": "rating",
        "strict": True,
        "schema": {
            "type": "object",
            "properties": {"score": {"type": "integer", "enum": list(SCALE)}},
            "required": ["score"],
            "additionalProperties": False,
        },
    },
}
_KEPT = "What is done is kept: run the same command again to go on."


class JudgeError(ClusterError):
    """No further question would fare better."""


class _Failed(Exception):
    """This question got no rating."""


class Verdicts(Protocol):
    def put(self, key: str, value: Any, **details: Any) -> None: ...


class RemoteJudge:
    def __init__(
        self, settings: JudgeSettings, store: Verdicts, on_answer: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._store = store
        self._on_answer = on_answer
        self._name = f"The judge {settings.judge_model}" + (
            f" at {settings.base_url}" * bool(settings.base_url)
        )
        self._refused: set[str] = set()  # Options that this server does not take.
        self._not_before = 0.0
        self._reply_tokens = REPLY_TOKENS
        self._served: dict[str, str] = {}
        self._samples = False
        self._failures_in_a_row = 0

    def ask_all(self, batches: Sequence[Mapping[str, list[Message]]]) -> None:
        asyncio.run(self._ask_all(batches))

    async def _ask_all(self, batches: Sequence[Mapping[str, list[Message]]]) -> None:
        settings = self._settings
        async with openai.AsyncOpenAI(
            api_key=os.environ.get("OPENAI_API_KEY", "").strip() or "none",
            base_url=settings.base_url,
            timeout=settings.judge_timeout,
            max_retries=0,
        ) as self._client:
            for number, batch in enumerate(batches):
                queue = list(batch.items())[::-1]
                if number == 0:  # One alone first: a bad key costs one call, not a burst.
                    await self._work([queue.pop()])
                else:
                    await asyncio.sleep(settings.inter_batch_sleep_seconds)
                workers = [
                    asyncio.create_task(self._work(queue))
                    for _ in range(settings.eval_max_concurrent)
                ]
                try:
                    await asyncio.gather(*workers)
                finally:
                    for worker in workers:
                        worker.cancel()
                    await asyncio.gather(*workers, return_exceptions=True)

    async def _work(self, queue: list[tuple[str, list[Message]]]) -> None:
        while queue:
            (key, chat), usage = queue.pop(), Usage()
            verdict, problem = None, "it was interrupted"
            try:
                verdict = await self._rate(chat, usage) | self._served
            except _Failed as failure:
                problem = str(failure)
            finally:  # Whatever happened, it may have been paid for.
                details = {} if verdict else {"problem": problem}
                self._store.put(key, verdict, usage=asdict(usage), **details)
            self._on_answer()
            self._check_progress(None if verdict else problem)

    async def _rate(self, chat: list[Message], usage: Usage) -> dict[str, Any]:
        form: dict[str, Any] = {}
        options = {"temperature": 0, "logprobs": True, "top_logprobs": TOP_LOGPROBS}
        for _ in range(self._settings.max_eval_retries_per_round + 1):
            choice = (await self._request(chat, usage, options | form))[0]
            if (at := score_position(choice)) is not None:
                if weights := weights_of(choice, at):
                    return {"score": expectation(weights), "method": "logprobs"}
                return await self._sample(chat, usage, form)
            reply = reply_of(choice)
            if choice.finish_reason == "length" and (not reply.strip() or "<think>" in reply):
                self._reply_tokens = REASONING_TOKENS
            else:
                form = {"response_format": _FORM}
        raise _Failed(f"the reply holds no rating: {reply[:80]!r}")

    async def _sample(
        self, chat: list[Message], usage: Usage, form: dict[str, Any]
    ) -> dict[str, Any]:
        if not self._samples:
            self._samples = True
            log.warning(
                f"The judge gives no probabilities, so it is asked for {SAMPLES} replies a "
                "question. That may cost more than the budget."
            )
        choices: list[Any] = []
        while len(choices) < SAMPLES:  # Some servers give one choice, whatever n is.
            options = {"temperature": 1, "n": SAMPLES - len(choices)}
            choices += await self._request(chat, usage, options | form)
        found = [(choice, score_position(choice)) for choice in choices]
        votes = Counter(int(choice.message.content[at]) for choice, at in found if at is not None)
        if not votes:
            raise _Failed(f"none of {SAMPLES} sampled replies holds a rating")
        return {"score": expectation(votes), "method": "sampled"}

    async def _request(
        self, chat: list[Message], usage: Usage, options: dict[str, Any]
    ) -> list[Any]:
        """The choices of one reply, after as many retries as are allowed."""
        failures = 0
        while True:
            await self._wait_for_turn()
            sent = self._allowed(options)
            try:
                return await self._send(chat, usage, sent)
            except openai.APIStatusError as error:
                if self._learn_from(error, sent):
                    continue
                problem = f"HTTP {error.status_code}: {_message(error)}"
                self._stop_if_hopeless(error, problem)
                if error.status_code < 500 and error.status_code not in (408, 409, 429):
                    raise _Failed(problem) from error
                self._hold_everyone(_retry_after_s(error.response.headers))
            except (openai.APIError, asyncio.TimeoutError, ValueError) as error:
                problem = first_line(error)
            if failures == self._settings.max_eval_retries_per_round:
                raise _Failed(problem)
            backoff_s = min(FIRST_BACKOFF_S * 2 ** min(failures, 16), LONGEST_BACKOFF_S)
            await asyncio.sleep(backoff_s * random.uniform(0.5, 1))
            failures += 1

    async def _send(self, chat: Any, usage: Usage, options: dict[str, Any]) -> list[Any]:
        call = self._client.chat.completions.create(
            model=self._settings.judge_model, messages=chat, **options
        )
        # The client's timeout is for each read, so a trickle would outlast it.
        reply = await asyncio.wait_for(call, self._settings.judge_timeout)
        usage.calls += 1
        if used := getattr(reply, "usage", None):
            usage.prompt_tokens += used.prompt_tokens or 0
            usage.completion_tokens += used.completion_tokens or 0
            usage.cached_tokens += getattr(used.prompt_tokens_details, "cached_tokens", 0) or 0
        if not getattr(reply, "choices", None):
            raise ValueError("The reply is not a chat completion")
        if served := getattr(reply, "model", None):  # A server with one model ignores our name.
            self._served = {"served": served}
        return list(reply.choices)

    def _allowed(self, options: dict[str, Any]) -> dict[str, Any]:
        """Reasoning models refuse `max_tokens`, and need room to think."""
        if "max_tokens" in self._refused:
            options = options | {"max_completion_tokens": REASONING_TOKENS}
        options = options | {"max_tokens": self._reply_tokens}
        return {k: v for k, v in options.items() if k.removeprefix("top_") not in self._refused}

    def _learn_from(self, error: openai.APIStatusError, sent: dict[str, Any]) -> bool:
        """Whether the server named an option of ours that it does not take."""
        words = set(f"{error.param} {_message(error)}".translate(_PUNCTUATION).split())
        named = {name.removeprefix("top_") for name in sent.keys() & words}
        if error.status_code not in (400, 403, 422) or "context" in words or not named:
            return False
        self._refused |= named
        return True

    def _stop_if_hopeless(self, error: openai.APIStatusError, problem: str) -> None:
        advice = {
            401: "Check OPENAI_API_KEY.",
            402: "Its quota is spent.",
            403: "Check OPENAI_API_KEY, and that it may use this model.",
            404: "Check --judge-model, and that --judge-base-url ends in /v1.",
        }.get(402 if "insufficient_quota" in (error.code, error.type) else error.status_code)
        if advice:
            raise JudgeError(f"{self._name} answered {problem}. {advice} {_KEPT}")

    def _check_progress(self, problem: str | None) -> None:
        self._failures_in_a_row = self._failures_in_a_row + 1 if problem else 0
        if self._failures_in_a_row >= OUTAGE_AFTER_QUESTIONS:
            count = self._failures_in_a_row
            raise JudgeError(f"{self._name} failed {count} questions in a row ({problem}). {_KEPT}")

    def _hold_everyone(self, seconds: float) -> None:
        if seconds > LONGEST_RETRY_AFTER_S:
            raise JudgeError(f"{self._name} asks for a pause of {seconds:.0f} s. {_KEPT}")
        self._not_before = max(self._not_before, time.monotonic() + seconds)

    async def _wait_for_turn(self) -> None:
        while (wait_s := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(wait_s)
        self._not_before = time.monotonic() + self._settings.eval_throttle_seconds


_PUNCTUATION = str.maketrans(dict.fromkeys("'\"`.,:;()[]", " "))


def _message(error: openai.APIStatusError) -> str:
    message = error.body.get("message") if isinstance(error.body, dict) else None
    return " ".join(str(message or error.message).split())[:300].rstrip(".")


def _retry_after_s(headers: Mapping[str, str]) -> float:
    """The header holds seconds or a date. OpenAI also sends milliseconds."""
    with contextlib.suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with contextlib.suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with contextlib.suppress(KeyError, ValueError):
        return email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return 0.0
