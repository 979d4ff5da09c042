"""Episodes: the model speaks, its tools or its environment answer, and it speaks again.

Tokens are only ever appended. A turn is never rendered or tokenized again, so the model learns
from exactly what it sampled. What it is told counts toward `max_tokens`, and carries no loss.

The tokens are those of TRL's GRPOTrainer, with two exceptions. Control tokens in a result stay
text. And results keep the order of their calls, where TRL puts those of async tools last.
"""

import functools
import inspect
import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlxcluster.arrays.random import Key, Stream
from mlxcluster.data import Example
from mlxcluster.errors import InputError
from mlxcluster.inference.engine import Engine
from mlxcluster.inference.generate import prefill_chunk
from mlxcluster.inference.scheduler import Limits
from mlxcluster.lm import Predictor, Sampling, replies
from mlxcluster.lm.budget import Budget
from mlxcluster.lm.template import Message
from mlxcluster.lm.tokenizer import TooLong
from mlxcluster.rl.calls import Outcome, TimedOut
from mlxcluster.rl.environments import GET_REWARD, ON_REPLY, Environments, Instance
from mlxcluster.rl.rollouts import Episode, Rollout
from mlxcluster.rl.tools import as_text
from mlxcluster.rl.turns import Steps, Turn, run_together
from mlxcluster.training.prompts import PromptEncoder, blaming, with_system_prompt

log = logging.getLogger(__name__)

USUAL_MAX_TOKENS = 512  # TRL's.
WARN_AFTER_FAILURES = 10


class Wanted(NamedTuple):
    """An episode to be played. Its random numbers depend on these fields alone."""

    example: Example
    group: Key
    row: int


class _Opening(NamedTuple):
    example: Example  # With the environment's text.
    prompt: replies.Prompt


class EpisodePlayer:
    def __init__(
        self, environments: Environments, encoder: PromptEncoder, columns: Sequence[str]
    ) -> None:
        """From now on the `encoder` puts these tools in its prompts. `columns` are the data's."""
        if environments.tool_names:
            encoder.tools_for = environments.schemas
        self.environments, self._encoder, self._columns = environments, encoder, columns
        self._assistant = replies.Assistant(encoder.chats)
        self._assistant.check_turns(calls=bool(environments.tool_names), talk=environments.talk)
        self._late_tools: set[str] = set()
        self._working_tools: set[str] = set()
        self._failures = Counter[str]()

    def play(
        self, model: Predictor, budget: Budget, sampling: Sampling, wanted: Sequence[Wanted]
    ) -> list[Rollout]:
        """All at once. Their environments stay as they ended, until the next call."""
        if not wanted:
            return []
        instances = self.environments.instances([each.example for each in wanted])
        openings = self._reset(wanted, instances)
        prompts = {tuple(opening.prompt.tokens) for opening in openings}
        longest = max(map(len, prompts))
        # Each may have a prompt of its own, so the estimate counts one in every row.
        _, rows = budget.to_sample(longest, longest + sampling.max_tokens, len(wanted))
        # A batch's size also bounds the recurrent states kept, of episodes and of prompts.
        most_running = rows + len(prompts) * (rows == len(wanted))
        room = rows * (2 * longest + sampling.max_tokens)
        play = functools.partial(self._play, sampling.max_tokens)
        with model.sampling() as pipeline:
            chunk = prefill_chunk(sum(map(len, prompts)), pipeline.stages)
            limits = Limits(most_running, room, pipeline.stages, pipeline.forks_anywhere, chunk)
            episodes = list(map(play, wanted, instances, openings))
            return run_together(Engine(pipeline, limits), sampling, episodes)

    def _play(
        self, max_tokens: int, wanted: Wanted, instance: Instance, opening: _Opening
    ) -> Steps[Rollout]:
        prompt, where = opening.prompt, wanted.example.row.where
        tokens, log_probs = list(prompt.tokens), list[float]()
        episode = Episode(
            prompt=opening.example.messages,
            prompt_tokens=prompt.tokens,
            loss_mask=[],
            messages=[],
            rewards={},
            tool_failures=0,
            ended="length",
        )
        start, rounds = len(tokens), 0
        for turn in itertools.count():
            # A GPU draws one token past a turn's end, so each turn has its own noise.
            key = (*wanted.group, wanted.row, "turn", turn) if turn else (*wanted.group, wanted.row)
            sampled = yield Turn(list(tokens), start, Stream(*key))
            tokens += sampled.tokens
            log_probs += sampled.log_probs
            episode["loss_mask"] += [True] * len(sampled.tokens)
            message = self._assistant.parse(prompt, sampled.tokens)
            episode["messages"].append(message)

            for call in (calls := message.get("tool_calls", [])):
                del call["id"]  # It is random.
            if calls and rounds == self.environments.settings.max_tool_calling_iterations:
                episode["ended"] = "iterations"
                break
            if calls:
                rounds += 1
                answers, failures = yield from self._call_tools(instance, calls)
                episode["tool_failures"] += failures
            elif tokens[-1] not in self._encoder.chats.tokenizer.end_tokens:
                break
            elif not (answers := (yield from _talk(instance, message, where))):
                episode["ended"] = "done"
                break

            room = start + max_tokens - len(tokens)
            try:
                prompt = self._assistant.next_prompt(prompt, answers, room)
            except TooLong:
                break
            tokens += prompt.tokens
            episode["loss_mask"] += [False] * len(prompt.tokens)
            episode["messages"] += answers
            if len(prompt.tokens) == room:
                break

        if instance.has(GET_REWARD):
            yield (pending := instance.start(GET_REWARD))
            episode["rewards"][instance.name] = instance.reward(pending, where)
        return Rollout(tokens[start:], log_probs, episode, instance.environment)

    def _call_tools(
        self, instance: Instance, calls: Sequence[Message]
    ) -> Steps[tuple[list[Message], int]]:
        """The results, and how many are errors. Sync tools run in turn, then async ones at once."""
        functions = [call["function"] for call in calls]
        tools = [instance.tool(function["name"]) for function in functions]
        together = [i for i, tool in enumerate(tools) if inspect.iscoroutinefunction(tool)]
        outcomes: dict[int, Outcome] = {}
        for batch in [*([i] for i in range(len(tools)) if i not in together), together]:
            started = {i: instance.thread.call(tools[i], functions[i]["arguments"]) for i in batch}
            for i, call in started.items():
                yield call
                outcomes[i] = call.outcome()
        results: list[Message] = []
        for i, name in enumerate(function["name"] for function in functions):
            self._warn(name, outcomes[i].error)
            results.append({"role": "tool", "name": name, "content": as_text(name, outcomes[i])})
        return results, sum(outcome.error is not None for outcome in outcomes.values())

    def _warn(self, name: str, error: BaseException | None) -> None:
        """Of a tool that is late or has never worked, since otherwise only the model is told."""
        if error is None:
            self._working_tools.add(name)
        elif isinstance(error, TimedOut):
            if name not in self._late_tools:
                self._late_tools.add(name)
                log.warning(
                    f"The tool {name}: {error} Such an episode goes on with that error. If the "
                    "tool is just slow, raise --tool-timeout."
                )
        elif name in self.environments.tool_names and name not in self._working_tools:
            self._failures[name] += 1
            if self._failures[name] == WARN_AFTER_FAILURES:
                log.warning(
                    f"The tool {name} has failed in all its {WARN_AFTER_FAILURES} calls so far, "
                    f"last with {error!r:.200}. Check the tool, or how the model calls it."
                )

    def _reset(self, wanted: Sequence[Wanted], instances: Sequence[Instance]) -> list[_Opening]:
        known: dict[tuple[Key, str], _Opening] = {}
        openings = []
        for (example, group, row), instance in zip(wanted, instances, strict=True):
            text = instance.reset(
                self.environments.row_for_reset(example, self._columns),
                example.row.where,
                seed=_seed(*group),
                own_seed=_seed(*group, row),
            )
            if (group, text) not in known:
                with blaming(example):
                    known[group, text] = self._opening(_appended(example, text))
            openings.append(known[group, text])
        return openings

    def _opening(self, example: Example) -> _Opening:
        encoder = self._encoder
        chat = with_system_prompt(example.prompt_messages, encoder.system_prompt)
        if not any(message["content"].strip() for message in chat):
            raise InputError(
                "It has no prompt, and the environment's reset returned no text. Return the task "
                "from reset, or pass prompts with --data and --prompt-column."
            )
        try:
            chat, _ = encoder.fit(chat, example, encoder.limit)
        except TooLong:
            raise InputError(
                f"With the environment's text, its prompt is over {encoder.limit} tokens. Raise "
                "--max-prompt-tokens, or lower --max-tokens."
            ) from None
        return _Opening(example, self._assistant.prompt(chat, encoder.tools_for(example)))


def _talk(instance: Instance, message: Message, where: str) -> Steps[list[Message]]:
    """The environment's answer to a turn with no call, or nothing if the episode is over."""
    if not instance.has(ON_REPLY):
        return []
    yield (pending := instance.start(ON_REPLY, message["content"]))
    text = instance.answer(pending, where)
    return [] if text is None else [{"role": "user", "content": text}]


def _appended(example: Example, text: str) -> Example:
    *earlier, last = example.prompt_messages
    messages = [*earlier, {**last, "content": last["content"] + text}]
    return Example(messages, example.row, example.tools, context=len(messages))


def _seed(*key: Any) -> int:
    return int(Stream(*key, "environment").uniform(1)[0] * 2**31)
