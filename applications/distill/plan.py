"""From settings to a checked plan: the student, the teacher and the prompts."""

import functools
from dataclasses import replace

from applications import preview
from applications.common import before_and_after
from applications.distill.settings import DistillSettings
from applications.distill.teacher import find_teacher
from applications.distill.workload import DistillWorkload
from applications.inputs import choose_task, open_model, prepare, prompt_encoder
from evaluation.rewards import Lengths, load_rewards, reads_columns
from evaluation.tasks import task_named
from mlxcluster.lm.footprint import Demand, Scorer
from mlxcluster.training.application import Plan, Summary
from mlxcluster.training.prompts import completion_limit, prompt_limit
from mlxcluster.training.run_folder import RunFolder
from mlxcluster.training.splits import data_of


def plan(given: DistillSettings) -> Plan:
    task = task_named(task_name := choose_task(given))
    data = data_of(vars(given), columns=None if any(map(reads_columns, task.rewards)) else ())
    settings, chats = open_model(given, task_name)
    teacher = find_teacher(given, chats)
    can_reward = data.train.has_reference().any()
    specs = [spec for spec in task.rewards if can_reward or reads_columns(spec)]
    rewards = load_rewards(specs, Lengths(chats.tokenizer.count), data)
    max_tokens = given.max_tokens or completion_limit(chats, data.train, task.max_tokens)
    settings = replace(settings, max_tokens=max_tokens, teacher=teacher.reference)
    limit = given.max_prompt_tokens
    if teacher.context_tokens:  # It reads all that the student does.
        limit = prompt_limit(teacher, limit, max_tokens)
    encoder = prompt_encoder(replace(settings, max_prompt_tokens=limit), chats)
    inputs = prepare(settings, given.model, chats, data, encoder)

    bits = f", in {teacher.quantize} bits" if teacher.quantize else ""
    summary = {"Teacher": f"{given.teacher}{bits}"}
    if rewards:
        summary["Reward"] = f"{' + '.join(x.name for x in rewards)}, which is only measured"
    found = inputs.plan(
        summary,
        preview=preview.of_prompt(inputs.train[0], chats.tokenizer),
        build=functools.partial(DistillWorkload, inputs, max_tokens, teacher, rewards),
        demand=Demand(
            source=chats.source,
            tuning=settings,
            scorer=Scorer(teacher, "teacher", given.teacher_on, "--teacher-quantize"),
            prompts=given.prompts_per_step,
            rows=given.group_size,
            prompt_tokens=inputs.longest,
            row_tokens=max_tokens,
            micro_batch=given.micro_batch,
        ),
        examples_per_step=given.prompts_per_step,
        per_step_flag="--prompts-per-step",
        joint=not given.is_asynchronous,
        updates_per_step=1,
        step_summary=f"{given.prompts_per_step} prompts x {given.group_size} completions of up to "
        f"{max_tokens} tokens",
    )
    return replace(found, fingerprints={**found.fingerprints, "the teacher": teacher.fingerprint})


def outcome(folder: RunFolder) -> Summary:
    kl = before_and_after(folder, "kl", ".3f", "prompts")
    reward = before_and_after(folder, "reward", "+.3f", "prompts")
    return {name.upper(): text for name, text in kl.items()} | reward
