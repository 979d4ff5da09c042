"""TRL's trainers: the model, the data and the rewards, as `mlxcluster.train` takes them."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

from mlxcluster.arrays.files import sha256_of
from mlxcluster.cli import api
from mlxcluster.cluster.keys import home
from mlxcluster.cluster.launch.rank_env import read_rank_env
from mlxcluster.errors import InputError
from mlxcluster.lm import Tokenizer, find_model
from mlxcluster.lm.settings import NO_TEMPLATE
from mlxcluster.training.checkpoints import BEST, LATEST, MANIFEST, MOMENTS_FILE
from mlxcluster.training.run_folder import METRICS, RunFolder
from mlxcluster.trl.configs import (
    Config,
    DistillationConfig,
    DPOConfig,
    GRPOConfig,
    ORPOConfig,
    SFTConfig,
    Values,
)

# TRL would train on these columns, or with them.
_REFUSED_COLUMNS = ("input_ids", "image", "images", "chat_template_kwargs")


class Trainer:
    CONFIG: ClassVar[type[Config]]

    def __init__(
        self,
        model: Any,
        args: Config | None = None,
        *,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **others: Any,
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise InputError(
                "Each rank loads its own part of the model, so pass its name or folder, such as "
                f"model={getattr(model, 'name_or_path', 'OWNER/NAME')!r}. Save a changed one first."
            )
        self.args = args or self.CONFIG(f"{Path(model).name}-{self.CONFIG.ALGO.upper()}")
        if not isinstance(self.args, self.CONFIG):
            raise InputError(f"args must be the {self.CONFIG.__name__} of mlxcluster.trl.")
        self._model, self._run = str(model), Path(self.args.output_dir)
        train, held_out = _rows("train_dataset", train_dataset), _rows("eval_dataset", eval_dataset)
        owns_data = train_dataset is None and others.get("environment_factory")
        if not (train or owns_data):
            raise InputError("train_dataset has no rows. Pass a Dataset, or a list of dicts.")
        if owns_data and (held_out or self.args.max_steps <= 0):
            raise InputError("With no train_dataset, set max_steps and pass no eval_dataset.")
        if train and (refused := [name for name in _REFUSED_COLUMNS if name in train[0]]):
            raise InputError(
                f"train_dataset has the column {refused[0]}, but only text and chats are trained "
                "here, with the config's chat_template_kwargs. Remove it."
            )
        theirs = vars(self.args) | others
        if theirs.get("load_best_model_at_end") and not held_out:
            raise InputError("load_best_model_at_end needs an eval_dataset. Pass one.")
        data = {"train": train, "validation": held_out} if train else None
        ours: Values = {"model": model, "data": data}
        ours |= {"val_examples": len(held_out)} | self._template(processing_class)
        ours |= self._convert(theirs, train[0] if train else {})
        self.settings = ours | self.CONFIG(**theirs).settings(len(train))

    def train(self, resume_from_checkpoint: Any = None) -> Path:
        """The run folder. True resumes from its latest checkpoint."""
        resume = resume_from_checkpoint or self.settings.get("resume_checkpoint")
        resume = self.settings["out"] if resume is True else resume
        # A script runs where it is started. Naming a backend drops the checkpoint's ranks.
        here = {"backend": "auto"} if read_rank_env().size == 1 else {}
        self._run = api.train(**here | self.settings | {"resume_checkpoint": resume or None})
        return self._run

    @property
    def state(self) -> SimpleNamespace:
        """`log_history` has the lines of metrics.jsonl."""
        return SimpleNamespace(log_history=list(RunFolder(self._run).read(METRICS)))

    def save_model(self, output_dir: Any = None) -> None:
        """Copy the model or adapter to where transformers or PEFT would look for it."""
        if read_rank_env().rank:
            return
        kept = self._run / (BEST if self.settings.get("keep_best") else LATEST)
        if not kept.is_dir():
            raise InputError(f"{self._run} has no checkpoint to save. Call train() first.")
        shutil.copytree(
            kept / "adapters" if (kept / "adapters").is_dir() else kept,
            output_dir or self.args.output_dir,
            ignore=shutil.ignore_patterns(MANIFEST, MOMENTS_FILE, ".*"),
            dirs_exist_ok=True,
        )

    def _convert(self, theirs: Values, row: Mapping[str, Any]) -> Values:
        """What depends on the data, given its first row. It removes that from `theirs`."""
        raise NotImplementedError

    def _template(self, tokenizer: Any) -> Values:
        """Of a script's own tokenizer, only the chat template may differ from the model's."""
        if tokenizer is None:
            return {}
        from transformers import AutoTokenizer

        own = AutoTokenizer.from_pretrained(find_model(self._model).tokenizer_folder)
        if tokenizer.get_vocab() != own.get_vocab() or tokenizer.eos_token != own.eos_token:
            raise InputError(
                f"processing_class has other tokens than {self._model}. Save both to one folder, "
                "and pass that as model."
            )
        is_changed = tokenizer.chat_template != own.chat_template
        return {"chat_template": tokenizer.chat_template or NO_TEMPLATE} if is_changed else {}

    def _prompts(self, row: Mapping[str, Any]) -> Values:
        """TRL gives a prompt in plain text no chat template."""
        if not (prompt := row.get("prompt")):
            raise InputError(f"train_dataset has no prompt in its first row: {', '.join(row)}.")
        if not isinstance(prompt, str):
            if prompt[-1].get("role") == "assistant":
                raise InputError(
                    "A prompt ends with the assistant's message, which is not continued here. "
                    "Remove that message."
                )
            return {"prompt_column": "prompt"}
        if Tokenizer(find_model(self._model)).has_controls(prompt):
            raise InputError(
                "The prompts have been through a chat template, whose control tokens would stay "
                "text here. Pass each as its list of messages."
            )
        return {"prompt_column": "prompt", "chat_template": NO_TEMPLATE}


class SFTTrainer(Trainer):
    CONFIG = SFTConfig

    def _convert(self, theirs: Values, row: Mapping[str, Any]) -> Values:
        text_column = theirs.pop("dataset_text_field", "text")
        assistant_only = theirs.pop("assistant_only_loss", False)
        completion_only = theirs.pop("completion_only_loss", None)
        train_on = "assistant" if assistant_only else "all"
        if "prompt" in row:
            layout = self._prompts(row) | {"completion_column": "completion"}
            return layout | ({"train_on": train_on} if completion_only is False else {})
        for column in ("messages", "conversations"):
            if column in row:
                return {"prompt_column": column, "train_on": train_on}
        return {"text_column": text_column, "chat_template": NO_TEMPLATE}


class DistillationTrainer(Trainer):
    CONFIG = DistillationConfig

    def __init__(
        self, model: Any, teacher_model: Any = None, args: Config | None = None, **others: Any
    ) -> None:
        super().__init__(model, args, teacher_model=teacher_model, **others)

    def _convert(self, theirs: Values, row: Mapping[str, Any]) -> Values:
        for name in ("teacher_model", "teacher_model_name_or_path"):
            if not isinstance(theirs.get(name) or "", str | os.PathLike):
                raise InputError(f"{name} must be the name or the folder of one model.")
        return self._prompts(row)


class PreferenceTrainer(Trainer):
    def _convert(self, theirs: Values, row: Mapping[str, Any]) -> Values:
        is_chat = not isinstance(row.get("chosen"), str)
        if "prompt" not in row:
            return {"prompt_column": "chosen"} | ({} if is_chat else {"chat_template": NO_TEMPLATE})
        return {"prompt_column": "prompt"} if is_chat else self._prompts(row)


class DPOTrainer(PreferenceTrainer):
    CONFIG = DPOConfig

    def __init__(
        self, model: Any, ref_model: Any = None, args: Config | None = None, **others: Any
    ) -> None:
        super().__init__(model, args, ref_model=ref_model, **others)


class ORPOTrainer(PreferenceTrainer):
    CONFIG = ORPOConfig


class GRPOTrainer(Trainer):
    CONFIG = GRPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Config | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        **others: Any,
    ) -> None:
        datasets = {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
        super().__init__(model, args, reward_funcs=reward_funcs, **datasets, **others)

    def _convert(self, theirs: Values, row: Mapping[str, Any]) -> Values:
        rewards = _listed(theirs.pop("reward_funcs"))
        weights = theirs.pop("reward_weights", None) or [1] * len(rewards)
        tokenizers = _listed(theirs.pop("reward_processing_classes", None)) or [None] * len(rewards)
        factory, tools = theirs.pop("environment_factory", None), theirs.pop("tools", None)
        if not ((rewards or factory) and len(rewards) == len(weights) == len(tokenizers)):
            raise InputError(
                "Pass reward_funcs, and as many reward_weights and reward_processing_classes, or "
                "none of those."
            )
        named = map(_saved_if_a_model, rewards, tokenizers)
        ours: Values = {"reward": list(zip(named, map(float, weights), strict=True))}
        ours |= {"tools": tools, "environment_factory": factory}
        return ours if factory and not row.get("prompt") else ours | self._prompts(row)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _rows(name: str, dataset: Any) -> list[Mapping[str, Any]]:
    if isinstance(dataset, Mapping | str):
        raise InputError(f"{name} must be the rows of one split, such as dataset['train'].")
    return [] if dataset is None else list(dataset)


def _saved_if_a_model(reward: Any, tokenizer: Any) -> Any:
    """A loaded reward model goes to the state folder, named by content, where all ranks read it."""
    is_named = isinstance(reward, str | os.PathLike)
    if is_named and tokenizer is None:
        return str(Path(reward).resolve()) if Path(reward).is_dir() else str(reward)
    if not (is_named or hasattr(reward, "save_pretrained")):
        return reward
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    if is_named:
        folder = find_model(str(reward)).fetch_all()
        name = Path(reward).name
        reward = AutoModelForSequenceClassification.from_pretrained(folder, use_safetensors=True)
    else:
        name = Path(reward.name_or_path).name or "reward_model"
    (models := home() / "models").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=models) as temporary:
        draft = Path(temporary, "draft")
        reward.save_pretrained(draft / name)
        tokenizer = tokenizer or AutoTokenizer.from_pretrained(reward.name_or_path)
        tokenizer.save_pretrained(draft / name)
        hashes = "".join(map(sha256_of, sorted((draft / name).iterdir())))
        final = models / hashlib.sha256((name + hashes).encode()).hexdigest()[:16]
        try:
            draft.rename(final)
        except OSError:
            if not final.is_dir():  # Or else another rank or run has saved the same.
                raise
    return str(final / name)
