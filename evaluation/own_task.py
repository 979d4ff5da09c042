"""`mlxcluster eval reward`: a model's greedy completions under a user's own rewards."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evaluation.episodes import environment_rewards, with_episode
from evaluation.geval import CRITERIA, question
from evaluation.judges.local import LocalJudge
from evaluation.judges.settings import JudgeServerSettings, JudgeSettings
from evaluation.results import document_of, finish, new_row
from evaluation.rewards import (
    Completion,
    Lengths,
    load_reward,
    load_rewards,
    names_a_file,
    reads_columns,
    total,
    with_unique_names,
)
from evaluation.store import key_of, open_store
from evaluation.subject import Subject, SubjectSettings, with_defaults
from evaluation.tasks import task_named
from mlxcluster.algorithms.fleet_predictor import FleetPredictor
from mlxcluster.algorithms.layout import NoRoom
from mlxcluster.collectives import Group
from mlxcluster.command import Command, Session
from mlxcluster.data import gym
from mlxcluster.data.environment_layout import SEEDS
from mlxcluster.errors import InputError
from mlxcluster.inference.ring import Ring
from mlxcluster.lm import find_model
from mlxcluster.rl.environments import Environments
from mlxcluster.rl.settings import NONE, EpisodeSettings
from mlxcluster.settings import setting
from mlxcluster.training.application import Record
from mlxcluster.training.prompts import Prompt


@dataclass(frozen=True, kw_only=True)
class RewardSettings(EpisodeSettings, JudgeServerSettings, SubjectSettings):
    """Rewards."""

    reward: tuple[str, ...] = setting(
        (),
        "As in training. By default those that the checkpoint was trained on, or exact_match.",
        metavar="NAME[:WEIGHT]",
    )
    target_tokens: int | None = setting(
        None, "As in training. By default the checkpoint's, or each reference's length.", at_least=1
    )
    judge_max_overrun: float = setting(
        JudgeSettings.judge_max_overrun,
        "For geval: stop once the judge costs this many times the estimate.",
        metavar="TIMES",
        at_least=1,
    )


def run(settings: RewardSettings, session: Session) -> None:
    began = time.monotonic()
    public_data = SEEDS if settings.environment else None
    filled, trained = with_defaults(settings, "custom", public_data)
    task = filled.data if filled.data and filled.data.startswith(gym.PREFIX) else "custom"
    settings = _playing_as_trained(settings, trained)
    environments = Environments.of(settings)
    own_rewards = environment_rewards(environments)
    target_tokens = settings.target_tokens or trained.get("target_tokens")
    specs = settings.reward or trained.get("reward") or task_named(task).rewards
    specs = specs or (() if own_rewards else ["exact_match"])
    columns = None if settings.environment or any(map(reads_columns, specs)) else ()
    subject = Subject(settings, task, public_data, session.group, columns, environments)
    judge = JudgeSettings.merge(_about_the_judge(trained), _about_the_judge(vars(settings)))
    lengths = Lengths(subject.tokenizer.count, target_tokens)
    # Only the leader scores, so no other rank needs the judge's key or password.
    variables = settings.inheriting(trained).template_variables
    scored = specs if session.group.rank == 0 else ()
    rewards = load_rewards(scored, lengths, subject.data, judge, variables)
    rewards = with_unique_names([*rewards, *own_rewards])
    # Except by a user's functions, where they may read an environment. Those go by their place.
    on_the_spot = {
        i: load_reward(spec, lengths, subject.data.columns)
        for i, spec in enumerate(specs)
        if environments and environments.have_state and names_a_file(spec)
    }
    # Rewards of one name and weight are taken to be the same, wherever their file lies.
    aiming = ("length", "overlap")
    scoring = [[r.name, r.weight, *[target_tokens] * (r.name in aiming)] for r in rewards]
    scoring = session.group.gather_json(scoring)[0]
    has_judge = any(reward.judge for reward in rewards)
    local_judge = session.group.gather_json(judge.local_judge if has_judge else None)[0]
    about = subject.summary | {
        "Reward": ", ".join(reward.spec or reward.name for reward in rewards)
    }
    identity = subject.identity(session) | {"command": "reward", "reward": scoring}
    if environments:
        about |= environments.summary
        code = [*environments.files, *(x.file for x in on_the_spot.values() if x.file)]
        identity["version of the tools or the environment"] = [environments.summary, _digest(code)]
        identity["--max-tool-calling-iterations"] = str(settings.max_tool_calling_iterations)
        identity["--tool-timeout"] = settings.tool_timeout

    def score_on_the_spot(prompt: Prompt, completion: Completion) -> Record:
        return {str(i): x.score(prompt.example, [completion])[0] for i, x in on_the_spot.items()}

    def score_all() -> list[Record]:
        rows = []
        for idx, (prompt, (completion, known)) in enumerate(
            zip(subject.prompts, greedy, strict=True)
        ):
            found = [
                known[str(i)] if i in on_the_spot else reward.score(prompt.example, [completion])[0]
                for i, reward in enumerate(rewards)
            ]
            scores: Record = {"reward": total(rewards, found)}
            if len(rewards) > 1:
                scores |= {f"reward_{r.name}": x for r, x in zip(rewards, found, strict=True)}
            row = new_row(idx, prompt.example, completion, scores)
            rows.append(with_episode(row, completion.episode))
        return rows

    with open_store(session, settings.out, subject.tag, identity) as store:
        session.display.summary(about)
        with session.display:
            if environments:
                greedy = subject.play(session, store, score_on_the_spot)
            else:
                greedy = [(completion, {}) for [completion] in subject.generate(session, store)]
            subject.unload()
            model = _load_judge(local_judge, settings, session, subject) if local_judge else None
            for reward in rewards:
                reward.start(model.predictor if model else None)
                reward.place(session.xp, "float32")
            ring = model.replica.ring if model else Ring()
            rows = ring.lead(score_all if session.group.rank == 0 else list) or []
        if session.group.rank > 0:
            return
        # A binary reward is reported as a proportion.
        if all(row["scores"]["reward"] in (0, 1) for row in rows):
            for row in rows:
                row["scores"]["reward"] = bool(row["scores"]["reward"])
        finish(session, store, rows, {"rewards": scoring}, about, {}, began)


def _playing_as_trained(settings: RewardSettings, trained: Mapping[str, Any]) -> RewardSettings:
    """With the checkpoint's tools and environment, unless others are given."""
    usual = vars(EpisodeSettings())
    unset = [name for name in usual if name in trained and getattr(settings, name) == usual[name]]
    settings = replace(settings, **EpisodeSettings.check({name: trained[name] for name in unset}))
    return replace(settings, environment=tuple(x for x in settings.environment if x != NONE))


def _digest(files: Iterable[Path]) -> str:
    """Episodes are stored, and must not outlive an edit of the code that played them."""
    return key_of([file.read_text("latin-1") for file in files])


def _load_judge(
    name: str, settings: RewardSettings, session: Session, subject: Subject
) -> FleetPredictor | None:
    """A collective. Only the leader scores, so the others help only if the judge must be split."""

    def load(session: Session, settings: RewardSettings) -> FleetPredictor:
        asked = (question(CRITERIA[0], document_of(p.example), "") for p in subject.prompts)
        return session.load(LocalJudge(find_model(name)).demand(asked), settings, settings.dtype)

    group, model = session.group, None
    if group.rank == 0 and settings.parallel != "pipeline":
        try:
            model = load(replace(session, group=Group()), settings)
        except NoRoom:
            if settings.parallel == "dp" or group.size == 1:
                raise
    if group.gather_json(bool(model))[0]:
        return model
    model = load(session, replace(settings, parallel="pipeline"))
    if model.replica.layout.copy_of(0) is None:
        raise InputError(
            f"{group.name(0)} has no room for the embedding and the head of the judge {name}. "
            "Start the command on a machine with more memory."
        )
    return model


def _about_the_judge(values: Mapping[str, Any]) -> dict[str, Any]:
    names = ("judge_model", "judge_base_url", "judge_api_key_env", "judge_max_overrun")
    return JudgeSettings.check({name: values[name] for name in names if values.get(name)})


COMMAND = Command(
    "Score a model on your own task, by a reward or exact match.", RewardSettings, run
)
