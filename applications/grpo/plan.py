"""From settings to a checked plan: the task, the rewards and the prompts."""

import functools

from applications.grpo.settings import GrpoSettings
from applications.grpo.workload import GrpoWorkload
from applications.inputs import choose_task, prepare
from evaluation.rewards import load_rewards, names_a_file
from evaluation.tasks import TASKS
from mlxcluster.data import load_dataset
from mlxcluster.errors import InputError
from mlxcluster.training.application import Plan


def plan(given: GrpoSettings) -> Plan:
    data = load_dataset(given)
    task, why = choose_task(given, data, own_reward=any(map(names_a_file, given.reward)))
    if not (specs := given.reward or TASKS[task].rewards):
        raise InputError("--task custom has no reward of its own. Pass --reward file.py:function.")
    rewards = load_rewards(specs, given.target_tokens, data)
    inputs = prepare(given, data, task, why, reward=tuple(reward.spec for reward in rewards))

    terms = [
        (f"{r.weight:g} x " if r.weight != 1 else "")
        + (f"length ({given.target_tokens} tokens)" if r.name == "length" else r.name)
        for r in rewards
    ]
    return inputs.plan(
        {"Reward": " + ".join(terms)},
        build=functools.partial(GrpoWorkload, inputs, rewards),
        examples_per_step=given.prompts_per_step,
        per_step_flag="--prompts-per-step",
        updates_per_step=given.updates_per_batch,
        step_summary=f"{given.prompts_per_step} prompts x {given.group_size} completions of up to "
        f"{inputs.max_tokens} tokens",
    )
