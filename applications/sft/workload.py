"""Supervised fine-tuning: the cross-entropy of the reference answers, and not of the prompts.

The loss is the mean over all answer tokens of a step. Examples run one at a time, so nothing
is padded and memory is that of the longest.
"""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from applications.inputs import Inputs, TextSettings, TextWorkload, choose_task, prepare
from mlxcluster.algorithms.objective import Sums
from mlxcluster.arrays import Array, Params
from mlxcluster.data import Example, load_dataset
from mlxcluster.errors import InputError
from mlxcluster.settings import setting
from mlxcluster.training.application import Plan, Record, Summary
from mlxcluster.training.prompts import Prompt
from mlxcluster.training.run_folder import METRICS, RunFolder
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
            answer = self._answer(prompt)
            found, [extras] = self._model.gradient(params, prompt.tokens, [([answer], loss)], 1.0)
            grads = {name: grad + found[name] for name, grad in grads.items()}
            xp.eval(grads)
            total, tokens = total + float(extras["loss"]), tokens + len(answer)
        return Sums(grads, {"loss": total}, tokens)

    def validate(self, params: Params, examples: Sequence[int]) -> list[list[Record]]:
        predictor, records = self._model.at(params), []
        for prompt in (self._inputs.held_out[i] for i in examples):
            log_probs = predictor.xp.to_host(predictor.score(prompt.tokens, [self._answer(prompt)]))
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

    def _answer(self, prompt: Prompt) -> list[int]:
        """One that is cut loses its end token, so the model does not learn to stop there."""
        tokens = self._inputs.tokenizer.encode_reply(prompt.example.reference or "")
        return tokens[: self._inputs.max_tokens]


def plan(given: SftSettings) -> Plan:
    data = load_dataset(given)
    data.require_references("sft")
    splits = [_answered(split) for split in (data.train, data.validation, data.test)]
    if not splits[0]:
        raise InputError(
            f"No training row of {data.name} has an answer. Check --completion-column."
        )
    data = replace(data, train=splits[0], validation=splits[1], test=splits[2])
    inputs = prepare(given, data, *choose_task(given, data))
    _count_long_answers(inputs)
    return inputs.plan(
        {},
        build=functools.partial(SftWorkload, inputs),
        examples_per_step=given.batch_size,
        per_step_flag="--batch-size",
        updates_per_step=1,
        step_summary=f"{given.batch_size} examples",
    )


def outcome(folder: RunFolder) -> Summary:
    for key, what in (("val_loss", "held-out"), ("loss", "training")):
        if losses := [line[key] for line in folder.read(METRICS) if line.get(key) is not None]:
            return {"Loss": f"{losses[0]:.3f} before, {losses[-1]:.3f} after (on {what} answers)"}
    return {}


def _answered(examples: list[Example]) -> list[Example]:
    if empty := [example.row.where for example in examples if not example.reference]:
        log.warning(f"Rows with no answer are skipped: {len(empty)}, the first at {empty[0]}.")
    return [example for example in examples if example.reference]


def _count_long_answers(inputs: Inputs[SftSettings]) -> None:
    answers = (inputs.tokenizer.encode_reply(p.example.reference or "") for p in inputs.train)
    if count := sum(len(answer) > inputs.max_tokens for answer in answers):
        log.warning(
            f"Answers over --max-tokens {inputs.max_tokens} lose their end: {count} of them."
        )
