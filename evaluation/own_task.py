"""`mlxcluster eval reward`: a model's greedy completions under a user's own rewards."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from evaluation.geval import CRITERIA, question
from evaluation.judges.local import LocalJudge
from evaluation.judges.settings import JudgeServerSettings, JudgeSettings
from evaluation.results import document_of, finish, new_row
from evaluation.rewards import Lengths, load_rewards, names_a_file, total
from evaluation.store import open_store
from evaluation.subject import Subject, SubjectSettings, with_defaults
from mlxcluster.algorithms.fleet_predictor import FleetPredictor
from mlxcluster.algorithms.layout import NoRoom
from mlxcluster.collectives import Group
from mlxcluster.command import Command, Session
from mlxcluster.errors import InputError
from mlxcluster.inference.ring import Ring
from mlxcluster.lm import find_model
from mlxcluster.settings import setting
from mlxcluster.training.application import Record


@dataclass(frozen=True, kw_only=True)
class RewardSettings(JudgeServerSettings, SubjectSettings):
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
    _, trained = with_defaults(settings, "custom", None)
    target_tokens = settings.target_tokens or trained.get("target_tokens")
    specs = settings.reward or trained.get("reward") or ["exact_match"]
    columns = None if any(map(names_a_file, specs)) else ()
    subject = Subject(settings, "custom", None, session.group, columns)
    judge = JudgeSettings.merge(_about_the_judge(trained), _about_the_judge(vars(settings)))
    lengths = Lengths(subject.tokenizer.count, target_tokens)
    # Only the leader scores, so no other rank needs the judge's key or password.
    variables = settings.inheriting(trained).template_variables
    scored = specs if session.group.rank == 0 else ()
    rewards = load_rewards(scored, lengths, subject.data, judge, variables)
    # Rewards of one name and weight are taken to be the same, wherever their file lies.
    aiming = ("length", "overlap")
    scoring = [[r.name, r.weight, *[target_tokens] * (r.name in aiming)] for r in rewards]
    scoring = session.group.gather_json(scoring)[0]
    has_judge = any(reward.judge for reward in rewards)
    local_judge = session.group.gather_json(judge.local_judge if has_judge else None)[0]
    about = subject.summary | {"Reward": ", ".join(reward.spec for reward in rewards)}
    identity = subject.identity(session) | {"command": "reward", "reward": scoring}

    def score_all() -> list[Record]:
        rows = []
        for idx, (prompt, [completion]) in enumerate(zip(subject.prompts, greedy, strict=True)):
            found = [reward.score(prompt.example, [completion])[0] for reward in rewards]
            scores: Record = {"reward": total(rewards, found)}
            if len(rewards) > 1:
                scores |= {f"reward_{r.name}": x for r, x in zip(rewards, found, strict=True)}
            rows.append(new_row(idx, prompt.example, completion, scores))
        return rows

    with open_store(session, settings.out, subject.tag, identity) as store:
        session.display.summary(about)
        with session.display:
            greedy = subject.generate(session, store)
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
