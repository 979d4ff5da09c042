"""`mlxcluster train --help`: the flags of a first run, on a screen of 80 by 24."""

from collections.abc import Iterable

from mlxcluster.cli.unknown_names import OF_THE_COMMAND, Names, algos

# Each is shown for the algos that have it.
BRIEF = {
    "--model NAME": "A hub name, a folder or a checkpoint.",
    "--teacher NAME": "The model to learn from.",
    "--teacher-quantize 4|8": "Hold the teacher in so many bits.",
    "--teacher-on NODES": "Ranks or hosts for it. By default by memory.",
    "--data SOURCE": "A file, a folder or a hub data set.",
    "--out DIR": "The run folder.",
    "--reward NAME[:WEIGHT]": "A built-in one, file.py:function or a model.",
    "--steps N": "The length of the run, or --epochs.",
    "--prompts-per-step N": "Prompts in a step, over all ranks.",
    "--group-size N": "Completions of each prompt.",
    "--batch-size N": "Examples in a step, over all ranks.",
    "--beta X": "A higher one keeps nearer to the reference.",
    "--max-tokens N": "The limit on a completion.",
    "--lr X": "The peak learning rate.",
    "--lora-rank N": "0 trains all weights.",
    "--quantize 4|8": "Hold the base model in so many bits.",
    "--local RANKS": "Several ranks on this machine, such as mlx,torch.",
    "-n, --nodes N": "Wait for others nearby to run mlxcluster join.",
    "--config FILE": "A YAML file of settings, or a recipe.",
    "-r, --resume-checkpoint DIR": "Go on with a run.",
    "--dry-run": "Show the plan, and train nothing.",
}


def short_help(command: str, names: Names) -> str:
    flags = {"--algo NAME": f"{', '.join(sorted(algos().names))}."} | BRIEF
    known = {*names.known, *OF_THE_COMMAND}
    return "\n".join(
        [
            f"usage: {command} --algo {names.algo} [flags]",
            "",
            *(f"  {x:29}{text}" for x, text in flags.items() if _name(x.split()) in known),
            "",
            "Each --algo has its own flags, and --help-all lists them all.",
        ]
    )


def _name(words: Iterable[str]) -> str:
    return next(word for word in words if word.startswith("--"))[2:].replace("-", "_")
