"""The model under evaluation, its examples, and generating its completions."""

import json
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from evaluation import held_out
from evaluation.rewards import Completion
from evaluation.store import Store, key_of
from evaluation.tasks import task_named
from mlxcluster.algorithms.fleet_predictor import FleetPredictor, PredictorSettings
from mlxcluster.arrays.random import Stream
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.collectives import Group
from mlxcluster.command import Session
from mlxcluster.data import DataSettings, Examples
from mlxcluster.errors import InputError
from mlxcluster.lm import (
    ChatEncoder,
    ChatSettings,
    ModelSettings,
    ModelSource,
    Sampling,
    find_model,
)
from mlxcluster.lm.footprint import Demand
from mlxcluster.lm.settings import QuantizeSettings
from mlxcluster.paths import user_path
from mlxcluster.rl.environments import Environments
from mlxcluster.rl.episodes import USUAL_MAX_TOKENS, EpisodePlayer, Wanted
from mlxcluster.rl.rollouts import Rollout
from mlxcluster.settings import options, setting
from mlxcluster.training.application import Record, Summary
from mlxcluster.training.checkpoints import trained_with
from mlxcluster.training.prompts import Prompt, PromptEncoder, completion_limit, prompt_limit
from mlxcluster.training.splits import is_of_prompts


@dataclass(frozen=True, kw_only=True)
class ResultSettings(PredictorSettings, PlacementSettings):
    """Results."""

    out: str | None = setting(
        None, "The results' folder. By default eval-rollouts/RUN__CHECKPOINT__TIME.", metavar="DIR"
    )
    dtype: Literal["auto", "fp32", "bf16"] = setting(
        "auto",
        "For the models that the ranks run. auto is bf16 when every rank has a GPU that suits it. "
        "In fp32, any fleet gives the same result.",
    )


@dataclass(frozen=True, kw_only=True)
class SubjectSettings(ChatSettings, QuantizeSettings, DataSettings, ResultSettings):
    """What to evaluate."""

    checkpoint_dir: str | None = setting(
        None,
        "A checkpoint, a run folder, an mlx-lm or PEFT adapter, or a model folder.",
        metavar="DIR",
    )
    model_name: str | None = setting(
        None, "The base model. By default the one that the checkpoint names.", metavar="NAME"
    )
    base_model_only: bool = setting(False, "Evaluate the base model, without the checkpoint.")
    data: str | None = setting(
        None,
        "As in training. By default the checkpoint's, or the task's public set.",
        metavar="SOURCE",
    )
    split: Literal["auto", "test", "validation", "train", "all"] = setting(
        "auto", "The rows to use. auto is the test split, or else the validation split."
    )
    num_examples: int = setting(200, "How many rows, as a fixed sample; -1 for all.", at_least=-1)
    system_prompt: str | None = setting(None, "By default the checkpoint's, or the task's.")
    max_tokens: int | None = setting(
        None,
        "The limit on a completion. By default the checkpoint's, or as in GRPO.",
        at_least=1,
    )
    max_prompt_tokens: int | None = setting(
        None,
        "Longer prompts lose their middle. By default the checkpoint's, or what fits.",
        at_least=1,
    )
    batch_size: int = setting(64, "Prompts that a rank generates for at once.", at_least=1)

    def __post_init__(self) -> None:
        if self.num_examples == 0:
            raise InputError("--num-examples must be at least 1, or -1 for all.")

    def sample(self, examples: Examples) -> Examples:
        """A fixed sample rather than the first rows, since files are often sorted."""
        return examples.sample(None if self.num_examples < 0 else self.num_examples)


S = TypeVar("S", bound=SubjectSettings)


def with_defaults(given: S, task: str, public_data: str | None) -> tuple[S, dict[str, Any]]:
    """The settings with defaults from the checkpoint filled in, and the checkpoint's own."""
    if not (given.checkpoint_dir or given.model_name or given.base_model_only):
        raise InputError(
            "Name a model: --checkpoint-dir DIR, or --base-model-only --model-name NAME."
        )
    if given.checkpoint_dir and not user_path(given.checkpoint_dir).is_dir():
        raise InputError(f"--checkpoint-dir {given.checkpoint_dir} is not a folder.")
    trained = trained_with(Path(given.checkpoint_dir)) if given.checkpoint_dir else {}
    fallback: dict[str, Any] = {
        "data": public_data,
        "system_prompt": task_named(task).system_prompt,
    }
    if is_of_prompts(trained):
        names = ["data", "system_prompt", "max_tokens", "max_prompt_tokens"]
        if given.data is None or held_out.is_same_data(given.data, trained["data"]):
            has_prompt = given.prompt_column or given.prompt_template
            own = ("prompt_column", "prompt_template", "text_column") if has_prompt else ()
            names += [name for name in options(DataSettings) if name not in own]
        # A base model lacks the checkpoint's files, which hold its chat template.
        fallback = {name: trained.get(name) for name in (*names, "chat_template")}
    elif not (given.data or public_data):
        raise InputError(
            "Pass --data: only a checkpoint that was trained on prompts names its own."
        )
    filled = {name: value for name, value in fallback.items() if getattr(given, name) is None}
    return replace(given, **filled).inheriting(trained), trained


class Subject:
    """`columns` are those to read besides the prompts and references, or None for all."""

    def __init__(
        self,
        given: SubjectSettings,
        task: str,
        public_data: str | None,
        group: Group,
        columns: Collection[str] | None = (),
        environments: Environments | None = None,
    ) -> None:
        settings, self.trained = with_defaults(given, task, public_data)
        self.settings = settings = settings.on_day(group.gather_json(time.strftime("%Y-%m-%d"))[0])
        self.data = held_out.read(settings, self.trained, columns)
        self._split = held_out.choose_split(self.data, settings.data, settings.split, self.trained)
        examples = held_out.rows_of(self.data, self._split, settings.split)
        if settings.split in ("auto", "test"):
            examples = held_out.unseen(examples, self.data, settings, self.trained, group)
        source, self.tag = _find(settings, self.trained)
        chats = ChatEncoder(settings.quantized(source), settings)
        self.source, self.tokenizer = chats.source, chats.tokenizer
        usual = USUAL_MAX_TOKENS if environments else task_named(task).max_tokens
        self._max_tokens = settings.max_tokens or completion_limit(chats, examples, usual)
        limit = prompt_limit(source, settings.max_prompt_tokens, self._max_tokens)
        encoder = PromptEncoder(chats, settings.system_prompt or "", limit)
        self.player = environments and EpisodePlayer(environments, encoder, self.data.columns)
        self.prompts = encoder.encode_all(settings.sample(examples))
        self._model: FleetPredictor | None = None

    def identity(self, session: Session) -> dict[str, Any]:
        return {
            "model": self.source.fingerprint,
            "set of prompts": key_of([list(prompt.tokens) for prompt in self.prompts]),
            "--max-tokens": self._max_tokens,
            "--dtype": session.settle_dtype(self.settings.dtype),
        }

    @property
    def summary(self) -> Summary:
        model = self.source.reference + (f" on {self.source.name}" if self.source.adapter else "")
        split = "all splits" if self._split == "all" else f"the {self._split} split"
        return {
            "Model": model,
            "Data": f"{self.data.name}: {len(self.prompts)} rows of {split}",
            "System": self.settings.system_prompt or "(no system prompt)",
        }

    def generate(
        self,
        session: Session,
        store: Store,
        samples: int = 0,
        temperature: float = 0,
        seed: int = 0,
    ) -> list[list[Completion]]:
        """For the leader: each prompt's greedy completion, or that many sampled ones."""
        sampling = Sampling(self._max_tokens, self.tokenizer.end_tokens, temperature)
        rows = max(samples, 1)

        def key(prompt: Prompt) -> str:
            return key_of("generation", list(prompt.tokens), samples, temperature, seed)

        def sample(model: FleetPredictor, batch: Sequence[Prompt]) -> Sequence[Any]:
            streams = [[Stream(seed, key(prompt), row) for row in range(rows)] for prompt in batch]
            return model.sample([prompt.tokens for prompt in batch], streams, sampling)

        load = partial(self._load, session)
        # Prompts of like length share a batch, so that little of its cache is padding.
        work = {key(p): p for p in sorted(self.prompts, key=lambda p: -len(p.tokens))}
        per_batch = max(1, self.settings.batch_size // rows)
        store.share_out("sampling" if samples else "generating", work, per_batch, load, sample)
        return [
            [Completion.of(tokens, prompt, self.tokenizer) for tokens in store.values[key(prompt)]]
            for prompt in (self.prompts if session.group.rank == 0 else ())
        ]

    def play(
        self, session: Session, store: Store, score: Callable[[Prompt, Completion], Record]
    ) -> list[tuple[Completion, Record]]:
        """For the leader: each prompt's greedy episode, and its `score` where it was played."""
        sampling = Sampling(self._max_tokens, self.tokenizer.end_tokens, temperature=0)

        def play(model: FleetPredictor, batch: Sequence[int]) -> Sequence[Any]:
            assert self.player
            wanted = [Wanted(self.prompts[i].example, ("evaluation", i), 0) for i in batch]
            arguments = model.predictor, model.budget, sampling, wanted
            rollouts = model.budget.shrinking("sampling", self.player.play, *arguments)
            return [
                [rollout._replace(environment=None), score(self.prompts[i], completion(i, rollout))]
                for i, rollout in zip(batch, rollouts, strict=True)
            ]

        def completion(i: int, rollout: Rollout) -> Completion:
            return Completion.of_rollout(rollout, self.prompts[i], self.tokenizer)

        rows = (json.dumps(p.example.row.values, default=str) for p in self.prompts)
        work = {key_of("episode", i, row): i for i, row in enumerate(rows)}
        load = partial(self._load, session)
        store.share_out("playing", work, self.settings.batch_size, load, play)
        stored = [store.values[key] for key in work] if session.group.rank == 0 else []
        return [(completion(i, Rollout(*x)), scores) for i, (x, scores) in enumerate(stored)]

    def unload(self) -> None:
        self._model = None

    def _load(self, session: Session) -> FleetPredictor:
        demand = Demand(
            source=self.source,
            prompts=min(self.settings.batch_size, len(self.prompts)),
            rows=1,
            prompt_tokens=max(len(prompt.tokens) for prompt in self.prompts),
            row_tokens=self._max_tokens,
            micro_batch=self.settings.batch_size,
        )
        self._model = self._model or session.load(demand, self.settings, self.settings.dtype)
        return self._model


def _find(settings: SubjectSettings, trained: dict[str, Any]) -> tuple[ModelSource, str]:
    """The model, and its tag for folder names: RUN__CHECKPOINT."""
    if settings.checkpoint_dir and not settings.base_model_only:
        source = find_model(settings.checkpoint_dir, base=settings.model_name)
        path = Path(source.reference)
        path = path.parent if trained and path.name == "adapters" else path
        return source, f"{path.parent.name}__{path.name}"
    name = settings.model_name or trained.get("model")
    if not name and settings.checkpoint_dir:
        if not (adapted := find_model(settings.checkpoint_dir)).adapter:
            raise InputError(f"{settings.checkpoint_dir} names no base model. Pass --model-name.")
        name = adapted.name
    source = find_model(name or ModelSettings.model)
    if not source.is_stored_quantized:  # The base that the checkpoint was trained on.
        source = QuantizeSettings(quantize=trained.get("quantize")).quantized(source)
    path = Path(source.reference)
    is_stage = path.name.startswith("step-")
    return source, f"{path.parent.name}__{path.name}" if is_stage else f"{path.name}__base"
