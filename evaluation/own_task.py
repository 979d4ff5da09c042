"""`mlxcluster eval reward`: a model's greedy completions under a user's own rewards."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from evaluation.judges.settings import JudgeServerSettings, JudgeSettings
from evaluation.results import finish, new_row
from evaluation.rewards import Lengths, load_rewards, names_a_file, total
from evaluation.store import open_store
from evaluation.subject import Subject, SubjectSettings, with_defaults
from mlxcluster.arrays import DTYPES
from mlxcluster.command import Command, Session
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
    rewards = load_rewards(specs, lengths, subject.data, judge) if session.group.rank == 0 else []
    # Rewards of one name and weight are taken to be the same, wherever their file lies.
    aiming = ("length", "overlap")
    scoring = [[r.name, r.weight, *[target_tokens] * (r.name in aiming)] for r in rewards]
    scoring = session.group.gather_json(scoring)[0]
    about = subject.summary | {"Reward": ", ".join(reward.spec for reward in rewards)}
    identity = subject.identity | {"command": "reward", "reward": scoring}

    with open_store(session, settings.out, subject.tag, identity) as store:
        session.display.summary(about)
        with session.display:
            greedy = subject.generate(session, store)
        if session.group.rank > 0:
            return
        rows = []
        for reward in rewards:
            reward.start(session.xp, DTYPES[settings.dtype])
        for idx, (prompt, [completion]) in enumerate(zip(subject.prompts, greedy, strict=True)):
            found = [reward.score(prompt.example, [completion])[0] for reward in rewards]
            scores: Record = {"reward": total(rewards, found)}
            if len(rewards) > 1:
                scores |= {f"reward_{r.name}": x for r, x in zip(rewards, found, strict=True)}
            rows.append(new_row(idx, prompt.example, completion, scores))
        # A binary reward is reported as a proportion.
        if all(row["scores"]["reward"] in (0, 1) for row in rows):
            for row in rows:
                row["scores"]["reward"] = bool(row["scores"]["reward"])
        finish(session, store, rows, {"rewards": scoring}, about, {}, began)


def _about_the_judge(values: Mapping[str, Any]) -> dict[str, Any]:
    names = ("judge_model", "judge_base_url", "judge_api_key_env", "judge_max_overrun")
    return JudgeSettings.check({name: values[name] for name in names if values.get(name)})


COMMAND = Command(
    "Score a model on your own task, by a reward or exact match.", RewardSettings, run
)
