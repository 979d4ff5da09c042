"""From settings to a checked plan: the rows that have an answer, and the model's shape."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from applications import preview
from applications.common import LanguageWorkload
from applications.inputs import choose_task, open_model, prepare, prompt_encoder
from applications.sft.settings import SftSettings
from applications.sft.workload import SftInputs, SftWorkload, examples_data
from mlxcluster.arrays import Backend
from mlxcluster.data import Examples
from mlxcluster.errors import InputError
from mlxcluster.lm.datum import PACKED_TOKENS, cross_entropy
from mlxcluster.lm.footprint import Demand
from mlxcluster.models.language import Language, stored_mixtral
from mlxcluster.models.pretrained import Pretrained, outline
from mlxcluster.training.answers import AnswerEncoder
from mlxcluster.training.application import Plan
from mlxcluster.training.checkpoints import pin
from mlxcluster.training.splits import data_of

log = logging.getLogger(__name__)


def plan(given: SftSettings) -> Plan:
    data = data_of(vars(given))
    if not data.train.has_answer().any():
        data.require_references("sft")
        raise InputError(
            f"No training row of {data.name} has an answer. Check --completion-column."
        )
    train, validation, test = map(_answered, (data.train, data.validation, data.test))
    data = replace(data, train=train, validation=validation, test=test)
    settings, chats = open_model(given, choose_task(given))
    prompts = prompt_encoder(settings, chats)
    encoder = AnswerEncoder(
        prompts, given.train_on, given.max_tokens, given.drop_reasoning, given.max_length
    )
    inputs = prepare(settings, given.model, chats, data, encoder)
    source, longest = chats.source, inputs.longest
    if source.quantize and given.needs_segments:
        raise InputError(
            f"--parallel {given.parallel} shards unpacked weights, so --quantize would save "
            "nothing. Pass --parallel pipeline, or --quantize none."
        )
    mixtral = _mixtral(inputs) if given.parallel == "ep" else None
    if given.grad_checkpoint and mixtral:
        log.warning("ep ignores --grad-checkpoint. Raise --grad-accum instead.")

    def build(xp: Backend, dtype: str) -> SftWorkload | LanguageWorkload:
        if not given.needs_segments:
            return SftWorkload(inputs, xp, dtype)
        pin(Path(source.reference))
        language = mixtral or Pretrained(
            source, settings, cross_entropy, xp, dtype, tokens=longest, seed=settings.seed
        )
        train, held_out = (partial(examples_data, x) for x in (inputs.train, inputs.held_out))
        return LanguageWorkload(language, xp, dtype, settings.seed, train, held_out)

    segments = demand = None
    if given.needs_segments:
        segments = mixtral.model if mixtral else outline(source, settings, longest)
    else:
        demand = Demand(
            source=source,
            tuning=settings,
            samples=False,
            prompts=given.batch_size,
            rows=1,
            prompt_tokens=0,
            row_tokens=longest,
            micro_batch=PACKED_TOKENS,
        )
    return inputs.plan(
        {},
        preview=preview.of_answered(inputs.train[0], chats.tokenizer),
        build=build,
        demand=demand,
        model=segments,
        examples_per_step=given.batch_size,
        per_step_flag="--batch-size",
        updates_per_step=1,
        step_summary=f"{given.batch_size} examples",
    )


def _answered(examples: Examples) -> Examples:
    has_answer = examples.has_answer()
    if not has_answer.all():
        count, first = int((~has_answer).sum()), examples[int(has_answer.argmin())].row.where
        log.warning(f"Rows with no answer are skipped: {count}, the first at {first}.")
    return examples.take(has_answer)


def _mixtral(inputs: SftInputs) -> Language:
    language = stored_mixtral(inputs.chats.source, inputs.longest)
    if inputs.settings.lora_rank:
        raise InputError("ep trains all weights. Pass --lora-rank 0, or --parallel pipeline.")
    return language
