"""From settings to a checked plan: the task, the rewards and the prompts."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from applications.grpo.prompts import PromptEncoder, fingerprint
from applications.grpo.rewards import Reward, load_reward, names_a_file
from applications.grpo.settings import GrpoSettings
from applications.grpo.tasks import NEED_A_REFERENCE, TASKS
from applications.grpo.workload import GrpoWorkload, Inputs
from mlxcluster.data import Dataset, load_dataset
from mlxcluster.data.rows import fold
from mlxcluster.errors import InputError
from mlxcluster.lm import ModelSource, Sampling, Tokenizer, find_model
from mlxcluster.training.application import Plan, Summary

log = logging.getLogger(__name__)

SAMPLE = Path(__file__).parent / "sample"
LORA_LR, ALL_WEIGHTS_LR = 5e-4, 1e-5


def plan(given: GrpoSettings) -> Plan:
    data = load_dataset(replace(given, data=str(SAMPLE)) if given.data is None else given)
    task_name, why = _choose_task(given, data)
    task = TASKS[task_name]
    rewards = _load_rewards(given, given.reward or task.rewards, data)
    source = find_model(given.model)
    tokenizer = Tokenizer(source)

    system_prompt = task.system_prompt if given.system_prompt is None else given.system_prompt
    max_tokens = given.max_tokens or task.max_tokens
    limit = _prompt_limit(given, source, max_tokens)
    encoder = PromptEncoder(tokenizer, system_prompt, limit, may_cut=given.long_prompts == "cut")
    train = encoder.encode(data.train)
    held_out = encoder.encode(data.validation or data.test, most=given.val_examples)
    _report_lengths(encoder, has_prompts=bool(train))
    if given.val_examples and not held_out:
        log.warning("No prompt is held out, so there will be no val_reward. That needs more rows.")

    settings = replace(
        given,
        model=source.reference,
        data=_absolute(given.data),
        task=task_name,  # type: ignore[arg-type]
        reward=tuple(reward.spec for reward in rewards),
        system_prompt=system_prompt,
        max_tokens=max_tokens,
        lr=given.lr if given.lr is not None else LORA_LR if given.lora_rank else ALL_WEIGHTS_LR,
    )
    sampling = Sampling(max_tokens, tokenizer.end_tokens, given.temperature, given.top_p)
    inputs = Inputs(settings, source, tokenizer, sampling, rewards, train, held_out)
    return Plan(
        settings=settings,
        model_name=source.name,
        examples=len(train),
        examples_per_step=given.prompts_per_step,
        updates_per_step=given.updates_per_batch,
        validation_examples=len(held_out),
        fingerprints={"the model": source.fingerprint, "the data": fingerprint(train)},
        summary=_summary(given, inputs, data, task_name + why),
        step_summary=f"{given.prompts_per_step} prompts x {given.group_size} completions "
        f"of up to {max_tokens} tokens",
        preview=_preview(inputs),
        build=functools.partial(GrpoWorkload, inputs),
    )


def _choose_task(settings: GrpoSettings, data: Dataset) -> tuple[str, str]:
    if settings.task:
        return settings.task, ""
    if any(map(names_a_file, settings.reward)):
        return "custom", " (a reward file is named)"
    is_math = {"question", "answer"} <= {fold(column) for column in data.columns}
    return "gsm8k" if is_math else "summarize", " (inferred from the columns)"


def _load_rewards(settings: GrpoSettings, specs: Sequence[str], data: Dataset) -> list[Reward]:
    if not specs:
        raise InputError("--task custom has no reward of its own. Pass --reward file.py:function.")
    rewards: dict[str, Reward] = {}
    for spec in specs:
        reward = load_reward(spec, settings.target_tokens, data.columns)
        needs_reference = reward.name in NEED_A_REFERENCE and not names_a_file(spec)
        if needs_reference and not any(example.reference for example in data.train):
            raise InputError(
                f"The reward {reward.name} needs reference answers, and {settings.data} has none "
                f"(found: {', '.join(data.columns[:20])}). Name their column with "
                "--completion-column, or pass another --reward, such as length."
            )
        name = f"{reward.name}_{len(rewards) + 1}" if reward.name in rewards else reward.name
        rewards[name] = replace(reward, name=name)
    return list(rewards.values())


def _prompt_limit(settings: GrpoSettings, source: ModelSource, max_tokens: int) -> int:
    if source.context_tokens is None:
        return settings.max_prompt_tokens
    if max_tokens >= source.context_tokens:
        raise InputError(
            f"--max-tokens {max_tokens} leaves no room for a prompt in the {source.context_tokens} "
            f"tokens that {source.name} can hold. Lower it."
        )
    return min(settings.max_prompt_tokens, source.context_tokens - max_tokens)


def _report_lengths(encoder: PromptEncoder, *, has_prompts: bool) -> None:
    if not has_prompts:
        raise InputError(
            f"No prompt fits in {encoder.limit} tokens. Raise --max-prompt-tokens, or shorten "
            "--system-prompt or --max-tokens."
        )
    for count, fate in ((encoder.cut, "cut in the middle"), (encoder.skipped, "skipped")):
        if count:
            log.warning(f"Prompts over {encoder.limit} tokens are {fate}: {count} of them.")


def _absolute(data: str | None) -> str | None:
    """So that a resume finds local data from any working folder."""
    path = Path(data or "").expanduser()
    return str(path.resolve()) if data and path.exists() else data


def _summary(given: GrpoSettings, inputs: Inputs, data: Dataset, task: str) -> Summary:
    rank = given.lora_rank
    held_out = f"{len(inputs.held_out)} {'validation' if data.validation else 'test'}"
    rewards = [
        (f"{r.weight:g} x " if r.weight != 1 else "")
        + (f"length ({given.target_tokens} tokens)" if r.name == "length" else r.name)
        for r in inputs.rewards
    ]
    return {
        "Model": f"{given.model}, " + (f"LoRA of rank {rank}" if rank else "all weights"),
        "Data": f"{given.data or 'the bundled sample (model-written)'}: "
        f"{len(inputs.train)} training and {held_out} prompts",
        "Task": task,
        "Reward": " + ".join(rewards),
    }


def _preview(inputs: Inputs) -> Summary:
    first = inputs.train[0]
    return {
        "Row": f"{first.example.row.where}: {len(first.tokens)} tokens",
        "Prompt": inputs.tokenizer.decode(first.tokens, show_controls=True),
        "Reference": first.example.reference or "(none)",
    }
