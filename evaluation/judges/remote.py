"""A judge behind OpenAI's API, or behind any server that imitates it."""

import asyncio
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
from evaluation.judges.cost import Budget, Usage
from evaluation.judges.endpoint import Endpoint
from evaluation.judges.failures import FAILED, REFUSED, ErrorReply, JudgeError, Unrated, excerpt
from evaluation.judges.options import REASONING_TOKENS, ServerOptions
from evaluation.judges.replies import refusal_of, reply_of, score_position, weights_of
from evaluation.judges.settings import JudgeSettings
from evaluation.judges.truncation import TruncationCheck
from mlxcluster.data import Message
from mlxcluster.errors import first_line
from mlxcluster.passwords import masked_url

log = logging.getLogger(__name__)

SAMPLES = 20  # As in the paper, where a judge gives no probabilities.
TOP_LOGPROBS = 10  # mlx-lm's server allows 11, and OpenAI 20.
FIRST_BACKOFF_S, LONGEST_BACKOFF_S, LONGEST_RETRY_AFTER_S = 0.5, 30.0, 300.0
OUTAGE_AFTER_QUESTIONS = 10
# A JSON schema for the retry, since a small model may ramble whatever the prompt says.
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


class VerdictStore(Protocol):
    def put(self, key: str, value: Any, **details: Any) -> None: ...


class RemoteJudge:
    def __init__(
        self, settings: JudgeSettings, store: VerdictStore, on_answer: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._store = store
        self._on_answer = on_answer
        self._endpoint = settings.endpoint()
        where = f" at {masked_url(self._endpoint.url)}" if settings.base_url else ""
        self._name = f"The judge {settings.judge_model}{where}"
        self._options = ServerOptions()
        self._truncation = TruncationCheck()
        self._budget = Budget(settings)
        self._overrun = ""
        self._not_before = 0.0
        self._served: dict[str, str] = {}
        self._samples = False
        self._failures_in_a_row = 0

    def ask_all(self, batches: Sequence[Mapping[str, list[Message]]]) -> None:
        asyncio.run(self._ask_all(batches))

    async def _ask_all(self, batches: Sequence[Mapping[str, list[Message]]]) -> None:
        settings = self._settings
        self._truncation.restart()
        async with openai.AsyncOpenAI(
            api_key="none",  # Or it would take OPENAI_API_KEY. The header below has the real one.
            base_url=self._endpoint.url,
            default_headers=_headers(self._endpoint),
            timeout=settings.judge_timeout,
            max_retries=0,
        ) as self._client:
            for number, batch in enumerate(batches):
                queue = list(batch.items())[::-1]
                if number > 0:
                    await asyncio.sleep(settings.inter_batch_sleep_seconds)
                # Send one first: a bad key then costs one call, not a burst.
                elif not self._overrun:
                    await self._answer(*queue.pop())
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
                if queue:
                    raise JudgeError(f"{self._name} {self._overrun}")

    async def _work(self, queue: list[tuple[str, list[Message]]]) -> None:
        """Ask the queued questions. Over budget, only those in flight are finished."""
        while queue and not self._overrun:
            await self._answer(*queue.pop())

    async def _answer(self, key: str, chat: list[Message]) -> None:
        usage, verdict, failure = Usage(), None, Unrated("it was interrupted")
        try:
            verdict = await self._rate(chat, usage) | self._served
        except Unrated as error:
            failure = error
        finally:  # The call may have been billed, whatever happened.
            details = {} if verdict else {"problem": str(failure), "reason": failure.reason}
            self._store.put(key, verdict, usage=asdict(usage), **details)
        self._on_answer()
        self._budget.charge(chat, usage)
        if self._budget.is_overrun:
            self._overrun = self._budget.describe_overrun()
        # A refusal or an overlong text does not mean that the next question will fail.
        self._check_progress(str(failure) if not verdict and failure.reason == FAILED else None)

    async def _rate(self, chat: list[Message], usage: Usage) -> dict[str, Any]:
        form: dict[str, Any] = {}
        options = {"temperature": 0, "logprobs": True, "top_logprobs": TOP_LOGPROBS}
        for _ in range(self._settings.max_eval_retries_per_round + 1):
            asked = self._options.allowed(options | form)
            completion = await self._request(chat, usage, options | form)
            await self._check_uncut(chat, usage, completion)
            choice = completion.choices[0]
            if refusal := refusal_of(choice):
                raise Unrated(f"the judge refused: {excerpt(refusal)!r}", REFUSED)
            if (at := score_position(choice)) is not None:
                if weights := weights_of(choice, at):
                    return {"score": expectation(weights), "method": "logprobs"}
                return await self._sample(chat, usage, form)
            reply = reply_of(choice)
            if choice.finish_reason == "length" and (not reply.strip() or "<think>" in reply):
                self._options.reply_tokens = REASONING_TOKENS
            else:
                form = {"response_format": _FORM}
            # The same request would get the same reply.
            if self._options.allowed(options | form) == asked:
                break
        raise Unrated(f"the reply holds no rating: {reply[:80]!r}")

    async def _check_uncut(self, chat: list[Message], usage: Usage, completion: Any) -> None:
        async def count(probe: list[Message]) -> int:
            return _usage_of(await self._request(probe, usage, {"temperature": 0})).prompt_tokens

        if not self._settings.is_openai:  # OpenAI refuses a prompt that does not fit.
            await self._truncation.check(chat, _usage_of(completion).prompt_tokens, count)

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
        while len(choices) < SAMPLES:  # Some servers give fewer choices, whatever n is.
            options = {"temperature": 1, "n": SAMPLES - len(choices)}
            choices += (await self._request(chat, usage, options | form)).choices
        found = [(choice, score_position(choice)) for choice in choices]
        votes = Counter(int(choice.message.content[at]) for choice, at in found if at is not None)
        if not votes:
            raise Unrated(f"none of {SAMPLES} sampled replies holds a rating")
        return {"score": expectation(votes), "method": "sampled"}

    async def _request(self, chat: list[Message], usage: Usage, options: dict[str, Any]) -> Any:
        """A completion with at least one choice, after as many retries as are allowed."""
        failures = 0
        while True:
            await self._wait_for_turn()
            sent = self._options.allowed(options)
            try:
                return await self._send(chat, usage, sent)
            except ErrorReply as error:
                problem = str(error)
                if error.reason != FAILED:
                    raise Unrated(problem, error.reason) from error
                if self._options.learn_from(error, sent):
                    continue
                self._stop_if_hopeless(error)
                if not error.may_pass:
                    raise Unrated(problem) from error
                self._hold_everyone(error.retry_after_s)
            except (openai.APIError, asyncio.TimeoutError, ValueError) as error:
                problem = first_line(error)
            if failures == self._settings.max_eval_retries_per_round:
                raise Unrated(problem, may_pass=True)
            backoff_s = min(FIRST_BACKOFF_S * 2 ** min(failures, 16), LONGEST_BACKOFF_S)
            await asyncio.sleep(backoff_s * random.uniform(0.5, 1))
            failures += 1

    async def _send(self, chat: Any, usage: Usage, options: dict[str, Any]) -> Any:
        call = self._client.chat.completions.create(
            model=self._settings.judge_model, messages=chat, **options
        )
        scrubbed = self._endpoint.scrubbed
        try:
            # The client's timeout is for each read, so a trickle would outlast it.
            reply = await asyncio.wait_for(call, self._settings.judge_timeout)
        except openai.APIStatusError as error:
            raise ErrorReply(
                error.status_code, scrubbed(error.body), error.response.headers
            ) from error
        if not getattr(reply, "choices", None):
            body = reply.to_dict(warnings=False) if hasattr(reply, "to_dict") else reply
            raise ErrorReply(200, scrubbed(getattr(reply, "error", None) or body), {})
        usage.add(_usage_of(reply))
        if midway := getattr(reply.choices[0], "error", None):
            raise ErrorReply(200, scrubbed(midway), {})
        if served := getattr(reply, "model", None):  # A server with one model ignores our name.
            self._served = {"served": served}
        return reply

    def _stop_if_hopeless(self, error: ErrorReply) -> None:
        advice = {
            401: f"{self._endpoint.advice}.",
            402: "Its quota is spent.",
            403: f"{self._endpoint.advice}. That key must be allowed this model.",
            404: "Check --judge-model, and that --judge-base-url ends in /v1.",
        }.get(error.status)
        if advice:
            raise JudgeError(f"{self._name} answered {error}. {advice}")

    def _check_progress(self, problem: str | None) -> None:
        self._failures_in_a_row = self._failures_in_a_row + 1 if problem else 0
        if self._failures_in_a_row >= OUTAGE_AFTER_QUESTIONS:
            count = self._failures_in_a_row
            raise JudgeError(f"{self._name} failed {count} questions in a row ({problem}).")

    def _hold_everyone(self, seconds: float) -> None:
        if seconds > LONGEST_RETRY_AFTER_S:
            raise JudgeError(f"{self._name} asks for a pause of {seconds:.0f} s.")
        self._not_before = max(self._not_before, time.monotonic() + seconds)

    async def _wait_for_turn(self) -> None:
        while (wait_s := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(wait_s)
        self._not_before = time.monotonic() + self._settings.eval_throttle_seconds


def _headers(endpoint: Endpoint) -> dict[str, Any]:
    """The request headers, without the account details that the client would send to any host."""
    custom = os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
    names = ["OpenAI-Organization", "OpenAI-Project", *(x.split(":")[0].strip() for x in custom)]
    withheld = {} if endpoint.is_openais else dict.fromkeys(filter(None, names), openai.Omit())
    return withheld | {"Authorization": endpoint.authorization}


def _usage_of(completion: Any) -> Usage:
    if not (used := completion.usage):
        return Usage(calls=1)
    cached = getattr(used.prompt_tokens_details, "cached_tokens", 0)
    return Usage(1, used.prompt_tokens or 0, cached or 0, used.completion_tokens or 0)
