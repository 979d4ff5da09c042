"""Rewards: the built-in ones and users' own, called as TRL calls them."""

import copy
import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from evaluation.answers import final_number
from evaluation.judges.settings import JudgeSettings
from evaluation.reward_context import RewardContext
from evaluation.reward_model import RewardModel
from evaluation.tasks import BUILT_IN_REWARDS, NEED_A_REFERENCE, Attempt, without_reasoning
from mlxcluster.arrays import Backend
from mlxcluster.data import Dataset, Example, gym
from mlxcluster.errors import ClusterError, InputError, did_you_mean
from mlxcluster.lm import ModelSource, Predictor, Tokenizer
from mlxcluster.lm.template import END_THINK, REASONING, THINK
from mlxcluster.paths import user_path
from mlxcluster.rl.calls import result_of
from mlxcluster.rl.rollouts import Episode, Rollout
from mlxcluster.training.prompts import Prompt
from mlxcluster.user_code import IN_PROCESS, blame, import_file, offered_function

GEVAL = "geval"
ALWAYS = range(1, sys.maxsize)


class RewardError(ClusterError):
    pass


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    text: str
    truncated: bool
    opening: str = ""  # The start of the reply that the chat template wrote.
    episode: Episode | None = None  # If it had several turns. Then `text` is the last one's.
    environment: Any = None

    @classmethod
    def of(cls, tokens: list[int], prompt: Prompt, tokenizer: Tokenizer) -> "Completion":
        is_cut = tokens[-1] not in tokenizer.end_tokens
        return cls(tokens, tokenizer.decode(tokens), is_cut, THINK * prompt.opens_reasoning)

    @classmethod
    def of_rollout(cls, rollout: Rollout, prompt: Prompt, tokenizer: Tokenizer) -> "Completion":
        tokens, _, episode, environment = rollout
        if not episode:
            return cls.of(tokens, prompt, tokenizer)
        last = next(x for x in reversed(episode["messages"]) if x["role"] == "assistant")
        thought = f"{THINK}{last[REASONING]}{END_THINK}" if REASONING in last else ""
        is_cut = tokens[-1] not in tokenizer.end_tokens
        return cls(tokens, thought + last["content"], is_cut, "", episode, environment)

    def as_trl_gives(self, example: Example) -> tuple[Any, Any]:
        """The prompt and the completion: two texts, or two lists of messages."""
        if self.episode:
            return copy.deepcopy((self.episode["prompt"], self.episode["messages"]))
        is_chat = isinstance(example.prompt, list)
        return example.prompt, [
            {"role": "assistant", "content": self.text}
        ] if is_chat else self.text

    @property
    def whole(self) -> str:
        return self.opening + self.text

    @property
    def answer(self) -> str:
        return without_reasoning(self.whole)


@dataclass(frozen=True)
class Lengths:
    """How the built-in rewards measure length, and the user's target length, if any."""

    count_tokens: Callable[[str], int]
    target_tokens: int | None = None

    def attempts(self, reference: str, completions: Sequence[Completion]) -> Iterator[Attempt]:
        """Each completion as an `Attempt`. Lengths include the end token."""
        expected = self.count_tokens(without_reasoning(reference).strip()) + 1
        for c in completions:
            tokens = len(c.tokens)
            is_all_answer = c.answer == c.text and not c.episode
            said = tokens if is_all_answer else self.count_tokens(c.answer.strip()) + 1
            yield Attempt(c.whole, tokens, said, reference, expected, self.target_tokens)


class Score(Protocol):
    def __call__(
        self,
        example: Example,
        completions: Sequence[Completion],
        context: RewardContext | None = None,
        /,
    ) -> list[float | None]:
        """For one prompt's completions. None means that the reward does not apply."""


@dataclass(frozen=True)
class Reward:
    name: str
    spec: str  # The --reward value that loads it again, from any working folder.
    weight: float
    score: Score
    steps: range = ALWAYS  # The training steps in which it counts.
    file: Path | None = None  # Of a user's function.
    judge: ModelSource | None = None  # A model that the ranks run for it.
    # Called before the first score, and again whenever that model is loaded or dropped.
    start: Callable[[Predictor | None], None] = lambda judge: None
    # Tells it the rank's backend and the run's dtype.
    place: Callable[[Backend, str], None] = lambda xp, dtype: None


def split_spec(spec: str) -> tuple[str, float]:
    """`NAME[:WEIGHT]`, where the name may itself hold colons."""
    name, _, tail = spec.strip().rpartition(":")
    holds_functions = name.lower().endswith(".py") or f"{name}:" == IN_PROCESS
    if not name or (holds_functions and tail.isidentifier()) or _is_a_path(tail):
        return spec.strip(), 1.0
    try:
        if math.isfinite(weight := float(tail)):
            return name, weight
    except ValueError:
        pass
    raise InputError(f"--reward {spec}: write NAME:WEIGHT, as in length:0.5, or file.py:function.")


def names_a_file(spec: str) -> bool:
    return spec.startswith(IN_PROCESS) or bool(re.search(r"\.py(:|$)", spec, re.IGNORECASE))


def reads_columns(spec: str) -> bool:
    return names_a_file(spec) or bool(re.match(rf"{gym.REWARD}\b", spec))


def _is_a_path(text: str) -> bool:
    return bool(re.search(r"[/\\]", text)) and not re.fullmatch(r"[0-9/]+", text)


def split_steps(spec: str) -> tuple[str, range]:
    """`SPEC[@FIRST-LAST]`, where either end may be left open."""
    rest, at, steps = spec.strip().rpartition("@")
    if not at or names_a_file(steps) or _is_a_path(steps):  # The @ is part of a path.
        return spec, ALWAYS
    if ends := re.fullmatch(r"([0-9]{0,9})-([0-9]{0,9})", steps):
        first, last = max(1, int(ends[1] or 1)), int(ends[2] or ALWAYS[-1])
        if first <= last:
            return rest, range(first, last + 1)
    raise InputError(f"--reward {spec}: write its steps last, as in length@1-20 or bleu:2@21-.")


def load_reward(
    spec: str,
    lengths: Lengths,
    columns: Sequence[str],
    judge: JudgeSettings | None = None,
    template_variables: dict[str, Any] | None = None,
) -> Reward:
    """`template_variables` are for a reward model's chat template."""
    always, steps = split_steps(spec)
    if steps != ALWAYS:
        reward = load_reward(always, lengths, columns, judge, template_variables)
        last = "" if steps.stop == ALWAYS.stop else steps[-1]
        return replace(reward, spec=f"{reward.spec}@{steps.start}-{last}", steps=steps)
    name, weight = split_spec(always)
    suffix = "" if weight == 1 else f":{weight}"
    if name.startswith(IN_PROCESS):
        function = name.removeprefix(IN_PROCESS)
        score = _UserReward(offered_function(function), function, Path(), columns)
        return Reward(function, name + suffix, weight, score)
    if name == gym.REWARD:
        return Reward(name, name + suffix, weight, _gym_reward(columns))
    if re.fullmatch("g[-_]?eval", name, re.IGNORECASE):
        from evaluation.judges.reward import GevalReward  # It imports this module.

        judged = GevalReward(judge or JudgeSettings())
        return Reward(
            GEVAL, GEVAL + suffix, weight, judged, judge=judged.source, start=judged.start
        )
    if names_a_file(name):
        file, _, function = name.rpartition(":")
        if not names_a_file(file):
            raise InputError(f"--reward {spec} names no function. Write {name}:function.")
        path = user_path(file).resolve()
        score = _UserReward(_function_in(path, function), f"{path.name}:{function}", path, columns)
        return Reward(function, f"{path}:{function}{suffix}", weight, score, file=path)
    if _is_a_path(name):
        model = RewardModel(name, template_variables or {})
        reference = model.source.reference
        return Reward(Path(reference).name, reference + suffix, weight, model, place=model.place)
    if (name := name.lower().replace("-", "_")) not in BUILT_IN_REWARDS:
        raise InputError(
            f"There is no reward {name!r}.{did_you_mean(name, [*BUILT_IN_REWARDS, GEVAL])} "
            f"Pass {', '.join(BUILT_IN_REWARDS)}, {GEVAL}, file.py:function, or a reward model as "
            "OWNER/NAME or ./FOLDER."
        )

    def built_in(
        example: Example, completions: Sequence[Completion], _: object = None
    ) -> list[float | None]:
        if name in NEED_A_REFERENCE and not example.reference:
            return [None] * len(completions)
        attempts = lengths.attempts(example.reference or "", completions)
        return list(map(BUILT_IN_REWARDS[name], attempts))

    return Reward(name, name + suffix, weight, built_in)


def load_rewards(
    specs: Sequence[str],
    lengths: Lengths,
    data: Dataset,
    judge: JudgeSettings | None = None,
    template_variables: dict[str, Any] | None = None,
) -> list[Reward]:
    rewards = []
    for spec in specs:
        reward = load_reward(spec, lengths, data.columns, judge, template_variables)
        if reward.name in NEED_A_REFERENCE and not names_a_file(spec):
            data.require_references(f"The reward {reward.name}", ", or pass another --reward")
            if reward.name == "correct":
                _require_numbers(data)
        rewards.append(reward)
    return with_unique_names(rewards)


def with_unique_names(given: Sequence[Reward]) -> list[Reward]:
    rewards: dict[str, Reward] = {}
    for reward in given:
        name = f"{reward.name}_{len(rewards) + 1}" if reward.name in rewards else reward.name
        rewards[name] = replace(reward, name=name)
    return list(rewards.values())


def judge_of(rewards: Sequence[Reward]) -> ModelSource | None:
    return next((reward.judge for reward in rewards if reward.judge), None)


def total(rewards: Sequence[Reward], scores: Sequence[float | None]) -> float | None:
    """The weighted sum of the rewards that apply."""
    terms = [
        r.weight * score for r, score in zip(rewards, scores, strict=True) if score is not None
    ]
    return math.fsum(terms) if terms else None


def _gym_reward(columns: Sequence[str]) -> Score:
    if gym.ENTRY not in columns:
        raise InputError(f"The reward {gym.REWARD} needs its own data. Pass --task gym:NAME.")

    def score(
        example: Example, completions: Sequence[Completion], _: object = None
    ) -> list[float | None]:
        return [gym.score(example.row, completion.answer) for completion in completions]

    return score


def _require_numbers(data: Dataset) -> None:
    references = (example.reference or "" for example in data.train or data.everything)
    if all(final_number(reference) is None for reference in references):
        raise InputError(
            f"The reward correct applies to no row: no answer in {data.name} holds a number. "
            "Drop --task or --reward, to reward overlap with the answers."
        )


def _function_in(path: Path, name: str) -> Any:
    module = import_file(path, "reward")
    if not callable(function := getattr(module, name, None)):
        functions = [k for k, v in vars(module).items() if callable(v) and k[0] != "_"]
        raise InputError(f"{path} has no function {name}.{did_you_mean(name, functions)}")
    return function


class _UserReward:
    """`f(prompts, completions, completion_ids, **columns)`, once for each prompt's group."""

    def __init__(self, function: Any, name: str, path: Path, columns: Sequence[str]) -> None:
        self._function, self._path = function, path
        self._label = f"The reward {name}"
        self._columns = [column for column in columns if column != "prompt"]
        offered = [*self._columns, "prompts", "completions", "completion_ids", "environments"]
        offered += RewardContext.KEYWORDS
        parameters = inspect.signature(self._function).parameters.values()
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._wanted = offered if takes_all else [p.name for p in parameters if p.name in offered]
        for p in parameters:
            is_required = p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            if is_required and p.name not in offered:
                raise InputError(
                    f"{self._label} needs {p.name}, but can have: {', '.join(offered)}."
                )

    def __call__(
        self,
        example: Example,
        completions: Sequence[Completion],
        context: RewardContext | None = None,
    ) -> list[float | None]:
        count, where = len(completions), example.row.where
        prompts, replies = zip(*(c.as_trl_gives(example) for c in completions), strict=True)
        arguments: dict[str, Any] = {c: [example.row.get(c)] * count for c in self._columns} | {
            "prompts": list(prompts),
            "completions": list(replies),
            "completion_ids": [list(c.tokens) for c in completions],
        }
        if completions[0].environment is not None:
            arguments["environments"] = [c.environment for c in completions]
        context = context or RewardContext(count)
        arguments |= {name: getattr(context, name) for name in context.KEYWORDS}
        try:
            result = self._function(
                **{name: arguments[name] for name in self._wanted if name in arguments}
            )
            if inspect.isawaitable(result):
                result = result_of(result)
        except (Exception, SystemExit) as error:
            raise RewardError(
                f"{self._label} failed on {where}: {blame(error, self._path)}"
            ) from error

        scores = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(scores, list | tuple) or len(scores) != count:
            got = f"{len(scores)} values" if isinstance(scores, list | tuple) else repr(scores)[:60]
            raise RewardError(
                f"{self._label} returned {got} for the {count} completions of {where}. "
                "Return a list with one number, or None, for each."
            )
        for score in scores:
            if score is not None and not (hasattr(score, "__float__") and math.isfinite(score)):
                raise RewardError(
                    f"{self._label} returned {repr(score)[:60]} for {where}. "
                    "Return a finite number, or None where it does not apply."
                )
        return [None if score is None else float(score) for score in scores]
