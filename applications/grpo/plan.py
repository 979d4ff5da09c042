"""From settings to a checked plan: the task, the rewards and the prompts."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from applications import preview
from applications.common import absolute
from applications.grpo.settings import GrpoSettings
from applications.grpo.workload import GrpoWorkload
from applications.inputs import choose_task, open_model, prepare, prompt_encoder
from evaluation.judges.settings import LOCAL, JudgeSettings
from evaluation.rewards import ALWAYS, Lengths, Reward, load_rewards, names_a_file
from evaluation.tasks import SAMPLE_REWARDS, TASKS, USUAL_TARGET_TOKENS, reward_for
from mlxcluster.data import Dataset
from mlxcluster.errors import InputError
from mlxcluster.lm.footprint import Demand
from mlxcluster.training.application import Plan
from mlxcluster.training.prompts import completion_limit
from mlxcluster.training.splits import data_of


def plan(given: GrpoSettings) -> Plan:
    has_own_reward = any(map(names_a_file, given.reward))
    data = data_of(vars(given), columns=None if has_own_reward else ())
    task = choose_task(given, has_own_reward=has_own_reward)
    specs = given.reward or _default_rewards(given, task, data)
    settings, chats = open_model(given, task)
    judge = JudgeSettings(
        judge_model=given.judge_model,
        judge_base_url=given.judge_base_url,
        judge_api_key_env=given.judge_api_key_env,
        judge_max_overrun=given.judge_max_overrun,
    )
    lengths = Lengths(chats.tokenizer.count, given.target_tokens)
    rewards = load_rewards(specs, lengths, data, judge, settings.template_variables)
    _check_reward_steps(rewards, given.steps)
    max_tokens = given.max_tokens or completion_limit(chats, data.train, TASKS[task].max_tokens)
    settings = replace(settings, max_tokens=max_tokens, reward=tuple(r.spec for r in rewards))
    if given.judge_model.lower().startswith(LOCAL):
        settings = replace(
            settings, judge_model=f"{LOCAL}{absolute(given.judge_model[len(LOCAL) :])}"
        )
    inputs = prepare(settings, given.model, chats, data, prompt_encoder(settings, chats))

    usual_target = None if data.train.has_reference().any() else USUAL_TARGET_TOKENS
    described = (_describe(reward, given.target_tokens or usual_target) for reward in rewards)
    return inputs.plan(
        {"Reward": " + ".join(described)},
        preview=preview.of_prompt(inputs.train[0], chats.tokenizer),
        build=functools.partial(GrpoWorkload, inputs, max_tokens, rewards),
        demand=Demand(
            source=chats.source,
            tuning=settings,
            keeps_reference=given.kl_beta > 0,
            judge=next((reward.judge for reward in rewards if reward.judge), None),
            prompts=given.prompts_per_step,
            rows=given.group_size,
            prompt_tokens=inputs.longest,
            row_tokens=max_tokens,
            micro_batch=given.micro_batch,
        ),
        examples_per_step=given.prompts_per_step,
        per_step_flag="--prompts-per-step",
        joint=not given.is_asynchronous,
        updates_per_step=given.updates_per_batch,
        step_summary=f"{given.prompts_per_step} prompts x {given.group_size} completions of up to "
        f"{max_tokens} tokens",
    )


def _default_rewards(given: GrpoSettings, task: str, data: Dataset) -> Sequence[str]:
    if given.data is None and given.task is None:
        return SAMPLE_REWARDS
    if TASKS[task].rewards:
        return TASKS[task].rewards
    data.require_references("GRPO with no --reward", ", or pass --reward file.py:function")
    return [reward_for(data.train)]


def _describe(reward: Reward, target_tokens: int | None) -> str:
    target = f"{target_tokens} tokens" if target_tokens else "the reference's length"
    about = {"length": f" ({target})", "overlap": f" (ROUGE-L, at {target})"}.get(reward.name, "")
    weight = f"{reward.weight:g} x " if reward.weight != 1 else ""
    return weight + reward.name + about + _when(reward.steps)


def _check_reward_steps(rewards: Sequence[Reward], steps: int | None) -> None:
    """A step with no reward would be the first, or come right after some reward's last."""
    for step in sorted({1, *(reward.steps.stop for reward in rewards)}):
        if step <= (steps or ALWAYS[-1]) and not any(step in reward.steps for reward in rewards):
            raise InputError(
                f"No reward counts in step {step}. Widen a reward's steps, or leave the last "
                "one open, as in rouge_l@21-."
            )


def _when(steps: range) -> str:
    if steps.stop < ALWAYS.stop:
        return f" in steps {steps.start}-{steps[-1]}"
    return f" from step {steps.start}" if steps.start > 1 else ""
