"""What training and evaluation make of an episode: its environment's reward, and its record."""

from collections.abc import Sequence

from evaluation.rewards import Completion, Reward
from mlxcluster.cluster.telemetry.turns import turns_of
from mlxcluster.data import Example
from mlxcluster.rl.environments import Environments
from mlxcluster.rl.rollouts import Episode
from mlxcluster.training.application import Record

COUNTS = ("turns", "tool_calls", "tool_failures")


def environment_rewards(environments: Environments | None) -> list[Reward]:
    """As in TRL, one for each class that has `get_reward`. They need no --reward to load them."""

    def reward(name: str) -> Reward:
        def score(
            example: Example, completions: Sequence[Completion], _: object = None
        ) -> list[float | None]:
            return [x.episode["rewards"].get(name) if x.episode else None for x in completions]

        return Reward(name, "", 1.0, score)

    return list(map(reward, environments.reward_names)) if environments else []


def episode_record(episode: Episode | None) -> Record:
    """What it adds to a line of rollouts.jsonl."""
    if not episode:
        return {}
    replies = [message for message in episode["messages"] if message["role"] == "assistant"]
    return {
        "prompt": episode["prompt"],
        "messages": episode["messages"],
        "ended": episode["ended"],
        "turns": len(replies),
        "tool_calls": sum(len(reply.get("tool_calls", ())) for reply in replies),
        "tool_failures": episode["tool_failures"],
    }


def with_episode(row: Record, episode: Episode | None) -> Record:
    """A row of an evaluation's results, with the episode's turns and their counts."""
    if not episode:
        return row
    record = episode_record(episode)
    asked = (turn["text"] for turn in turns_of(record["prompt"]) if turn["role"] != "system")
    counts = {"tokens": sum(episode["loss_mask"])} | {name: record[name] for name in COUNTS}
    return row | {
        "document": "\n\n".join(asked),
        "messages": record["messages"],
        "ended": record["ended"],
        "scores": row["scores"] | counts,
    }
