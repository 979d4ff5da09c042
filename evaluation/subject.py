"""Which model is evaluated, on which examples, and what it writes for them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from evaluation.rewards import Completion
from evaluation.store import Store, key_of
from evaluation.tasks import TASKS
from mlxcluster.arrays import DTYPES
from mlxcluster.arrays.random import Stream
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.command import Session
from mlxcluster.data import Dataset, DataSettings, Example, load_dataset
from mlxcluster.data.locate import split_of
from mlxcluster.errors import InputError
from mlxcluster.lm import (
    ModelSettings,
    ModelSource,
    Predictor,
    Sampling,
    Tokenizer,
    find_model,
    load_predictor,
)
from mlxcluster.paths import user_path
from mlxcluster.settings import options, setting
from mlxcluster.training.application import Summary
from mlxcluster.training.checkpoints import trained_with
from mlxcluster.training.prompts import Prompt, PromptEncoder, prompt_limit

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ResultSettings(PlacementSettings):
    """Results."""

    out: str | None = setting(
        None, "The results' folder. By default eval-rollouts/RUN__CHECKPOINT__TIME.", metavar="DIR"
    )
    dtype: Literal["fp32", "bf16"] = setting(
        "fp32", "For the models that the ranks run. In fp32, any fleet gives the same result."
    )


@dataclass(frozen=True, kw_only=True)
class SubjectSettings(DataSettings, ResultSettings):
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
    num_examples: int = setting(200, "How many rows, from the first; -1 for all.", at_least=-1)
    system_prompt: str | None = setting(None, "By default the checkpoint's, or the task's.")
    max_tokens: int | None = setting(
        None, "The limit on a completion. By default the checkpoint's, or the task's.", at_least=1
    )
    max_prompt_tokens: int | None = setting(
        None, "Longer prompts lose their middle. By default the checkpoint's, or 1024.", at_least=1
    )
    batch_size: int = setting(64, "Prompts that a rank generates for at once.", at_least=1)

    def __post_init__(self) -> None:
        if self.num_examples == 0:
            raise InputError("--num-examples must be at least 1, or -1 for all.")

    def first(self, examples: Sequence[Example]) -> list[Example]:
        return list(examples if self.num_examples < 0 else examples[: self.num_examples])


S = TypeVar("S", bound=SubjectSettings)


def with_defaults(given: S, task: str, public_data: str | None) -> tuple[S, dict[str, Any]]:
    """What was not given, filled in from the checkpoint, and the checkpoint's own settings."""
    if not (given.checkpoint_dir or given.model_name or given.base_model_only):
        raise InputError(
            "Name a model: --checkpoint-dir DIR, or --base-model-only --model-name NAME."
        )
    if given.checkpoint_dir and not user_path(given.checkpoint_dir).is_dir():
        raise InputError(f"--checkpoint-dir {given.checkpoint_dir} is not a folder.")
    trained = trained_with(Path(given.checkpoint_dir)) if given.checkpoint_dir else {}
    fallback: dict[str, Any] = {
        "data": public_data,
        "system_prompt": TASKS[task].system_prompt,
        "max_tokens": TASKS[task].max_tokens,
        "max_prompt_tokens": 1024,
    }
    if trained:
        fallback = {name: trained[name] for name in fallback}
        if given.data is None or _is_same(given.data, trained["data"]):
            has_prompt = given.prompt_column or given.prompt_template
            names = ["completion_column"] if has_prompt else options(DataSettings)
            fallback |= {name: trained.get(name) for name in names}
    elif not (given.data or public_data):
        raise InputError("Pass --data: only a checkpoint of mlxcluster's names its own.")
    filled = {name: value for name, value in fallback.items() if getattr(given, name) is None}
    return replace(given, **filled), trained


class Subject:
    def __init__(self, settings: SubjectSettings, trained: dict[str, Any]) -> None:
        self.settings = settings
        self.data = load_dataset(settings, columns=None)
        self._split, examples = _held_out(self.data, settings, trained)
        self.source, self.tag = _find(settings, trained)
        self._tokenizer = Tokenizer(self.source)
        self._max_tokens = settings.max_tokens or 1
        limit = prompt_limit(self.source, settings.max_prompt_tokens or 1, self._max_tokens)
        encoder = PromptEncoder(self._tokenizer, settings.system_prompt or "", limit, may_cut=True)
        self.prompts = encoder.encode(settings.first(examples))
        encoder.report(has_prompts=bool(self.prompts))
        self._predictor: Predictor | None = None

    @property
    def identity(self) -> dict[str, Any]:
        return {
            "model": self.source.fingerprint,
            "set of prompts": key_of([list(prompt.tokens) for prompt in self.prompts]),
            "--max-tokens": self._max_tokens,
            "--dtype": self.settings.dtype,
        }

    @property
    def summary(self) -> Summary:
        model = self.source.reference + (f" on {self.source.name}" if self.source.adapter else "")
        return {
            "Model": model,
            "Data": f"{self.data.name}: {len(self.prompts)} rows of {self._split}",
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
        tokenizer, ends = self._tokenizer, self._tokenizer.end_tokens
        sampling, rows = Sampling(self._max_tokens, ends, temperature), max(samples, 1)

        def key(prompt: Prompt) -> str:
            return key_of("generation", list(prompt.tokens), samples, temperature, seed)

        def start() -> Callable[[Sequence[Prompt]], Sequence[Any]]:
            if self._predictor is None:
                self._predictor = load_predictor(
                    self.source, session.xp, DTYPES[self.settings.dtype]
                )
                longest = max(len(prompt.tokens) for prompt in self.prompts) + self._max_tokens
                self._predictor.check_fleet(session.group, longest)
            predictor = self._predictor
            return lambda batch: predictor.sample(
                [prompt.tokens for prompt in batch],
                [[Stream(seed, key(prompt), row) for row in range(rows)] for prompt in batch],
                sampling,
            )

        # Prompts of like length share a batch, so that little of its cache is padding.
        work = {key(p): p for p in sorted(self.prompts, key=lambda p: -len(p.tokens))}
        per_batch = max(1, self.settings.batch_size // rows)
        store.share_out("sampling" if samples else "generating", work, per_batch, start)
        return [
            [
                Completion(c, tokenizer.decode(c), c[-1] not in ends)
                for c in store.values[key(prompt)]
            ]
            for prompt in (self.prompts if session.group.rank == 0 else ())
        ]


def _is_same(data: str, other: str | None) -> bool:
    return other is not None and user_path(other).resolve() == user_path(data).resolve()


def _find(settings: SubjectSettings, trained: dict[str, Any]) -> tuple[ModelSource, str]:
    """The model, and RUN__CHECKPOINT."""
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
    path = Path(source.reference)
    is_stage = path.name.startswith("step-")
    return source, f"{path.parent.name}__{path.name}" if is_stage else f"{path.name}__base"


def _held_out(
    data: Dataset, settings: SubjectSettings, trained: dict[str, Any]
) -> tuple[str, Sequence[Example]]:
    splits = {"test": data.test, "validation": data.validation, "train": data.train}
    path, split = Path(settings.data or ""), settings.split
    if split == "auto":
        # A file called test.csv is held out as a whole, unless this very file was trained on.
        named_so = path.suffix and split_of(path.stem) in ("test", "validation")
        whole = named_so and not _is_same(str(path), trained.get("data"))
        split = "all" if whole else "test" if data.test else "validation"
    if split == "all":
        return "all splits", data.everything
    if not splits[split]:
        raise InputError(
            f"{data.name} has no {'held-out' if settings.split == 'auto' else split} rows among "
            f"its {len(data.everything)}. To evaluate on all of them, pass --split all."
        )
    return f"the {split} split", splits[split]
