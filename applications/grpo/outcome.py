"""A run's before-and-after summary. It is read from the run folder, so it spans resumes."""

import textwrap

from mlxcluster.training.application import Record, Summary
from mlxcluster.training.run_folder import METRICS, ROLLOUTS, VALIDATION, RunFolder


def outcome(folder: RunFolder) -> Summary:
    for key, journal in (("val_reward", VALIDATION), ("reward", ROLLOUTS)):
        if lines := [line for line in folder.read(METRICS) if line.get(key) is not None]:
            return _compare(folder, key, journal, lines[0], lines[-1])
    return {}


def _compare(folder: RunFolder, key: str, journal: str, first: Record, last: Record) -> Summary:
    samples: dict[int, Record] = {}
    for sample in folder.read(journal):
        samples.setdefault(sample["step"], sample)
    what = "on held-out prompts" if journal == VALIDATION else "on training prompts"
    summary = {
        "Reward": f"{first[key]:+.3f} before, {last[key]:+.3f} after "
        f"({what}, steps {first['step']} and {last['step']})"
    }
    before, after = samples.get(first["step"]), samples.get(last["step"])
    if before and after:
        if before["prompt"] == after["prompt"]:
            prompt = before["prompt"]
            summary["Prompt"] = _excerpt(
                prompt if isinstance(prompt, str) else prompt[-1]["content"]
            )
        for heading, sample in (("Before", before), ("After", after)):
            summary[heading] = f"{_excerpt(sample['completion'])} ({sample['tokens']} tokens)"
    return summary


def _excerpt(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 400 else textwrap.wrap(line, 400)[0] + " [...]"
