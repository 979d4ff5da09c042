"""From settings to a checked plan: the rows that have an answer, and the model's shape."""

import logging
from dataclasses import replace
from pathlib import Path

from applications import preview
from applications.inputs import choose_task, open_model, prepare, prompt_encoder
from applications.sft.settings import SftSettings
from applications.sft.workload import SftInputs, SftWorkload, SplitSftWorkload
from mlxcluster.arrays import Backend
from mlxcluster.data import Examples
from mlxcluster.errors import InputError
from mlxcluster.models.decoder import LoraShape
from mlxcluster.models.language import Language, pretrained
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
    encoder = AnswerEncoder(
        prompt_encoder(settings, chats), given.train_on, given.max_tokens, given.drop_reasoning
    )
    inputs = prepare(settings, given.model, chats, data, encoder)
    language = _segmented(inputs) if given.splits_model else None

    def build(xp: Backend, dtype: str) -> SftWorkload | SplitSftWorkload:
        if language is None:
            return SftWorkload(inputs, xp, dtype)
        pin(Path(chats.source.reference))
        return SplitSftWorkload(inputs, language)

    return inputs.plan(
        {},
        preview=preview.of_answered(inputs.train[0], chats.tokenizer),
        build=build,
        model=language and language.model,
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


def _segmented(inputs: SftInputs) -> Language:
    settings = inputs.settings
    lora = LoraShape(settings.lora_rank, settings.lora_alpha, settings.lora_layers)
    if settings.grad_checkpoint and settings.parallel != "fsdp":  # Which always does that.
        log.warning(f"{settings.parallel} ignores --grad-checkpoint. Raise --grad-accum instead.")
    return pretrained(
        inputs.chats.source, inputs.longest, settings.seed, lora if lora.rank else None
    )
