"""From settings to a checked plan: the task, the rewards and the prompts."""

import functools
from collections.abc import Sequence

from applications.grpo.settings import GrpoSettings
from applications.grpo.workload import GrpoWorkload
from applications.inputs import choose_task, prepare
from evaluation.judges.settings import JudgeSettings
from evaluation.rewards import ALWAYS, Reward, load_rewards, names_a_file
from evaluation.tasks import TASKS
from mlxcluster.data import load_dataset
from mlxcluster.errors import InputError
from mlxcluster.training.application import Plan


def plan(given: GrpoSettings) -> Plan:
    data = load_dataset(given, columns=None)
    task, why = choose_task(given, data, own_reward=any(map(names_a_file, given.reward)))
    if not (specs := given.reward or TASKS[task].rewards):
        raise InputError("--task custom has no reward of its own. Pass --reward file.py:function.")
    judge = JudgeSettings(
        judge_model=given.judge_model,
        judge_base_url=given.judge_base_url,
        judge_max_overrun=given.judge_max_overrun,
    )
    rewards = load_rewards(specs, given.target_tokens, data, judge)
    _check_stages(rewards, given.steps)
    inputs = prepare(given, data, task, why, reward=tuple(reward.spec for reward in rewards))

    terms = [
        (f"{r.weight:g} x " if r.weight != 1 else "")
        + (f"length ({given.target_tokens} tokens)" if r.name == "length" else r.name)
        + _when(r.steps)
        for r in rewards
    ]
    return inputs.plan(
        {"Reward": " + ".join(terms)},
        build=functools.partial(GrpoWorkload, inputs, rewards),
        examples_per_step=given.prompts_per_step,
        per_step_flag="--prompts-per-step",
        joint=not given.is_asynchronous,
        updates_per_step=given.updates_per_batch,
        step_summary=f"{given.prompts_per_step} prompts x {given.group_size} completions of up to "
        f"{inputs.max_tokens} tokens",
    )


def _check_stages(rewards: Sequence[Reward], steps: int | None) -> None:
    """A step with no reward would be the first, or come right after a stage."""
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
