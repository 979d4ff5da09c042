"""Supervised fine-tuning: the cross-entropy of the reference answers, and not of the prompts.

The loss is the mean over all answer tokens of a step. Examples run one at a time, so nothing
is padded and memory is that of the longest. A model that is split over the ranks runs as
segments instead, on padded micro-batches.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from applications.common import LanguageWorkload, before_and_after
from applications.inputs import Inputs, TextSettings, TextWorkload, choose_task, prepare
from mlxcluster.algorithms.objective import Sums
from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.data import Examples, load_dataset
from mlxcluster.errors import InputError
from mlxcluster.models.decoder import NO_TARGET, LoraShape, TokenBatch
from mlxcluster.models.language import Language, pretrained
from mlxcluster.settings import setting
from mlxcluster.training.application import Plan, Record, Summary
from mlxcluster.training.checkpoints import pin
from mlxcluster.training.prompts import Prompt
from mlxcluster.training.run_folder import RunFolder
from mlxcluster.training.sampler import Draw

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SftSettings(TextSettings):
    """SFT."""

    batch_size: int = setting(
        8, "Examples in a step, over all ranks together.", at_least=1, at_most=65536
    )


class SftWorkload(TextWorkload):
    def collect(
        self, params: Params, step: int, draws: Sequence[Draw]
    ) -> tuple[list[Prompt], list[list[Record]]]:
        return [self._inputs.train[draw.example] for draw in draws], [[] for _ in draws]

    def gradient_sums(self, params: Params, batch: list[Prompt]) -> Sums:
        xp = self._model.xp

        def loss(log_probs: Array) -> tuple[Array, Params]:
            total = -xp.sum(log_probs)
            return total, {"loss": total}

        grads, total, tokens = {name: xp.zeros(x.shape) for name, x in params.items()}, 0.0, 0
        for prompt in batch:
            answer = _answer(self._inputs, prompt)
            found, [extras] = self._model.gradient(params, prompt.tokens, [([answer], loss)], 1.0)
            grads = {name: grad + found[name] for name, grad in grads.items()}
            xp.eval(grads)
            total, tokens = total + float(extras["loss"]), tokens + len(answer)
        return Sums(grads, {"loss": total}, tokens)

    def validate(self, params: Params, examples: Sequence[int]) -> list[list[Record]]:
        predictor, records = self._model.at(params), []
        for prompt in (self._inputs.held_out[i] for i in examples):
            log_probs = predictor.xp.to_host(
                predictor.score(prompt.tokens, [_answer(self._inputs, prompt)])
            )
            loss = -float(log_probs.mean())
            records.append(
                [{"prompt": prompt.example.prompt, "loss": loss, "tokens": len(log_probs)}]
            )
        return records

    def measure(self, records: Sequence[Sequence[Record]], *, validation: bool) -> Record:
        if not validation:
            return {}
        total = sum(line["loss"] * line["tokens"] for [line] in records)
        return {"val_loss": total / sum(line["tokens"] for [line] in records)}


class SplitSftWorkload(LanguageWorkload):
    def __init__(self, inputs: Inputs[SftSettings], language: Language) -> None:
        super().__init__(language)
        self._inputs = inputs

    def batch(self, step: int, draws: Sequence[Draw]) -> TokenBatch:
        return self._padded([self._inputs.train[draw.example] for draw in draws])

    def held_out(self, examples: Sequence[int]) -> TokenBatch:
        return self._padded([self._inputs.held_out[i] for i in examples])

    def _padded(self, prompts: Sequence[Prompt]) -> TokenBatch:
        pairs = [(prompt.tokens, _answer(self._inputs, prompt)) for prompt in prompts]
        shape = len(pairs), max(len(prompt) + len(answer) for prompt, answer in pairs) - 1
        tokens, targets = np.zeros(shape, np.int32), np.full(shape, NO_TARGET, np.int32)
        for row, (prompt, answer) in enumerate(pairs):
            end = len(prompt) + len(answer) - 1
            tokens[row, :end] = [*prompt, *answer[:-1]]
            targets[row, len(prompt) - 1 : end] = answer
        return TokenBatch(tokens, targets)


def plan(given: SftSettings) -> Plan:
    data = load_dataset(given, keep_overlap=True)
    data.require_references("sft")
    splits = [_answered(split) for split in (data.train, data.validation, data.test)]
    if not splits[0]:
        raise InputError(
            f"No training row of {data.name} has an answer. Check --completion-column."
        )
    data = replace(data, train=splits[0], validation=splits[1], test=splits[2])
    inputs = prepare(given, data, *choose_task(given, data))
    _count_long_answers(inputs)
    language = _segmented(inputs) if given.splits_model else None

    def build(xp: Backend, dtype: str) -> SftWorkload | SplitSftWorkload:
        if language is None:
            return SftWorkload(inputs, xp, dtype)
        pin(Path(inputs.source.reference))
        return SplitSftWorkload(inputs, language)

    return inputs.plan(
        {},
        build=build,
        model=language and language.model,
        examples_per_step=given.batch_size,
        per_step_flag="--batch-size",
        updates_per_step=1,
        step_summary=f"{given.batch_size} examples",
    )


def outcome(folder: RunFolder) -> Summary:
    return before_and_after(folder, "loss", ".3f", "answers")


def _segmented(inputs: Inputs[SftSettings]) -> Language:
    settings, prompts = inputs.settings, (*inputs.train, *inputs.held_out)
    longest = max(len(prompt.tokens) for prompt in prompts) + inputs.max_tokens
    lora = LoraShape(settings.lora_rank, settings.lora_alpha, settings.lora_layers)
    if settings.grad_checkpoint and settings.parallel != "fsdp":  # Which always does that.
        log.warning(f"{settings.parallel} ignores --grad-checkpoint. Raise --grad-accum instead.")
    return pretrained(inputs.source, longest, settings.seed, lora if lora.rank else None)


def _answer(inputs: Inputs[SftSettings], prompt: Prompt) -> list[int]:
    """One that is cut loses its end token, so the model does not learn to stop there."""
    return inputs.tokenizer.encode_reply(prompt.example.reference or "")[: inputs.max_tokens]


def _answered(examples: Examples) -> Examples:
    if empty := [example.row.where for example in examples if not example.reference]:
        log.warning(f"Rows with no answer are skipped: {len(empty)}, the first at {empty[0]}.")
    return examples.take(examples.has_reference())


def _count_long_answers(inputs: Inputs[SftSettings]) -> None:
    answers = (inputs.tokenizer.encode_reply(p.example.reference or "") for p in inputs.train)
    if count := sum(len(answer) > inputs.max_tokens for answer in answers):
        log.warning(
            f"Answers over --max-tokens {inputs.max_tokens} lose their end: {count} of them."
        )
