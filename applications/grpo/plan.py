"""From settings to a checked plan: the task, the rewards and the prompts."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from applications import preview
from applications.common import absolute
from applications.grpo.settings import GrpoSettings
from applications.grpo.workload import GrpoWorkload
from applications.inputs import choose_task, open_model, prepare, prompt_encoder
from evaluation.episodes import environment_rewards
from evaluation.judges.settings import LOCAL, JudgeSettings
from evaluation.rewards import (
    ALWAYS,
    Lengths,
    Reward,
    judge_of,
    load_rewards,
    names_a_file,
    reads_columns,
    with_unique_names,
)
from evaluation.tasks import SAMPLE_REWARDS, USUAL_TARGET_TOKENS, reward_for, task_named
from mlxcluster.data import Dataset
from mlxcluster.errors import InputError
from mlxcluster.lm.footprint import Demand, Scorer
from mlxcluster.rl.environments import Environments
from mlxcluster.rl.episodes import USUAL_MAX_TOKENS, EpisodePlayer
from mlxcluster.training.application import Plan
from mlxcluster.training.prompts import completion_limit
from mlxcluster.training.splits import data_of


def plan(given: GrpoSettings) -> Plan:
    has_own_reward = any(map(names_a_file, given.reward))
    task = choose_task(given, has_own_reward=has_own_reward)
    reads_all = any(map(reads_columns, given.reward or task_named(task).rewards))
    data = data_of(vars(given), columns=None if reads_all else ())
    settings, chats = open_model(given, task)
    environments = Environments.of(given)
    own_rewards = environment_rewards(environments)
    is_rewarded = own_rewards and not task_named(task).rewards
    specs = given.reward or (() if is_rewarded else _default_rewards(given, task, data))
    judge = JudgeSettings(
        judge_model=given.judge_model,
        judge_base_url=given.judge_base_url,
        judge_api_key_env=given.judge_api_key_env,
        judge_max_overrun=given.judge_max_overrun,
    )
    lengths = Lengths(chats.tokenizer.count, given.target_tokens)
    rewards = load_rewards(specs, lengths, data, judge, settings.template_variables)
    usual_tokens = USUAL_MAX_TOKENS if environments else task_named(task).max_tokens
    max_tokens = given.max_tokens or completion_limit(chats, data.train, usual_tokens)
    settings = replace(settings, max_tokens=max_tokens, reward=tuple(r.spec for r in rewards))
    rewards = with_unique_names([*rewards, *own_rewards])
    _check_reward_steps(rewards, given.steps)
    if given.judge_model.lower().startswith(LOCAL):
        settings = replace(
            settings, judge_model=f"{LOCAL}{absolute(given.judge_model[len(LOCAL) :])}"
        )
    encoder, player = prompt_encoder(settings, chats), None
    if environments:
        settings = replace(settings, **environments.specs)
        player = EpisodePlayer(environments, encoder, data.columns)
    inputs = prepare(settings, given.model, chats, data, encoder)

    usual_target = None if data.train.has_reference().any() else USUAL_TARGET_TOKENS
    described = (_describe(reward, given.target_tokens or usual_target) for reward in rewards)
    return inputs.plan(
        {"Reward": " + ".join(described)} | (environments.summary if environments else {}),
        preview=preview.of_prompt(inputs.train[0], chats.tokenizer),
        build=functools.partial(GrpoWorkload, inputs, max_tokens, rewards, player),
        demand=Demand(
            source=chats.source,
            tuning=settings,
            keeps_reference=given.kl_beta > 0,
            scorer=Scorer(local, "judge") if (local := judge_of(rewards)) else None,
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
        step_summary=f"{given.prompts_per_step} prompts x {given.group_size} "
        f"{'episodes' if player else 'completions'} of up to {max_tokens} tokens",
    )


def _default_rewards(given: GrpoSettings, task: str, data: Dataset) -> Sequence[str]:
    if given.data is None and given.task is None:
        return SAMPLE_REWARDS
    if rewards := task_named(task).rewards:
        return rewards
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
