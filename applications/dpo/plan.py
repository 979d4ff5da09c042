"""From settings to a checked plan: the pairs, and what they ask of the model."""

from dataclasses import replace
from functools import partial

from applications import preview
from applications.dpo.settings import DpoSettings
from applications.dpo.workload import PAIR_ROWS, DpoWorkload
from applications.inputs import choose_task, open_model, prepare, prompt_encoder
from mlxcluster.errors import InputError
from mlxcluster.lm.footprint import Demand
from mlxcluster.training.answers import AnswerEncoder
from mlxcluster.training.application import Plan
from mlxcluster.training.pairs import PairEncoder
from mlxcluster.training.splits import data_of

# Far below SFT's, since a high rate makes both answers unlikely.
LORA_LR, ALL_WEIGHTS_LR = 1e-5, 1e-6


def plan(given: DpoSettings) -> Plan:
    if given.data is None:
        raise InputError(
            "dpo needs --data with a chosen and a rejected answer in each row, such as "
            "trl-lib/ultrafeedback_binarized."
        )
    if given.lr is None:
        given = replace(given, lr=LORA_LR if given.lora_rank else ALL_WEIGHTS_LR)
    data = data_of(vars(given))
    settings, chats = open_model(given, choose_task(given))
    prompts = prompt_encoder(settings, chats)
    answers = AnswerEncoder(prompts, max_tokens=given.max_tokens, max_length=given.max_length)
    inputs = prepare(settings, given.model, chats, data, encoder := PairEncoder(answers))
    # No pair takes more memory than one with the longest sequence and two longest answers.
    own = encoder.longest_answer if given.has_reference else inputs.longest
    return inputs.plan(
        {"Loss": f"{given.loss}, with beta {given.beta:g}"},
        preview=preview.of_pair(inputs.train[0], chats.tokenizer),
        build=partial(DpoWorkload, inputs),
        demand=Demand(
            source=chats.source,
            tuning=settings,
            samples=False,
            keeps_reference=given.has_reference,
            prompts=given.batch_size,
            rows=PAIR_ROWS,
            least_rows=PAIR_ROWS,
            micro_batch=PAIR_ROWS,
            prompt_tokens=inputs.longest - own,
            row_tokens=own,
        ),
        examples_per_step=given.batch_size,
        per_step_flag="--batch-size",
        updates_per_step=1,
        step_summary=f"{given.batch_size} pairs",
    )
