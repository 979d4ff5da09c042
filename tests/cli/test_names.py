"""`train --help`, and the answers to TRL's and mlx-lm's names."""

import dataclasses
from pathlib import Path

import pytest
import yaml

import mlxcluster
from mlxcluster.cli.train_help import BRIEF
from mlxcluster.cli.unknown_names import OF_THE_COMMAND, Names, algos
from mlxcluster.settings.counterparts import COUNTERPARTS

ALGOS = sorted(algos().names)


@pytest.mark.parametrize("algo", ALGOS)
def test_help_fits_one_screen_and_help_all_has_the_rest(cli, algo):
    short = cli.command(f"train --algo {algo} --help").ok().out
    assert len(short.splitlines()) < 24
    assert max(map(len, short.splitlines())) <= 80
    assert all(word in short for word in ("--model", "--help-all", *ALGOS))
    whole = cli.command(f"train --algo {algo} --help-all").ok().out.replace(",", " ").split()
    assert {"--detach", *(x.flag for x in Names(algo).known.values())} <= set(whole)


def test_the_tables_name_only_settings_that_exist():
    named = {row.ours for rows in COUNTERPARTS.values() for row in rows if row.ours}
    named |= {x.split("--")[1].split()[0].replace("-", "_") for x in BRIEF}
    assert {x for x in named if not Names("grpo").owners(x)} == set(OF_THE_COMMAND)


@pytest.mark.parametrize(
    ("algo", "config"),
    [
        ("grpo", "GRPOConfig"),
        ("sft", "SFTConfig"),
        ("dpo", "DPOConfig"),
        ("distill", "DistillationConfig"),
    ],
)
def test_every_name_of_trl_is_ours_or_answered(algo, config):
    trl, names = pytest.importorskip("trl"), Names(algo)
    classes = getattr(trl, config), trl.ModelConfig, trl.ScriptArguments
    theirs = {field.name for cls in classes for field in dataclasses.fields(cls)}
    answers = [names.answer(name, name, str) for name in theirs - names.known.keys()]
    assert len(answers) > 100
    assert [x for x in answers if "no setting" in x or ", of algo" in x] == []


def test_mlx_lms_whole_config_is_answered_at_once(cli):
    defaults = pytest.importorskip("mlx_lm.lora").CONFIG_DEFAULTS
    given = {name: x for name, x in defaults.items() if name != "config"}
    Path("lora.yaml").write_text(yaml.safe_dump(given | {"lr_schedule": {"name": "cosine_decay"}}))
    result = cli.command("train --algo sft --config lora.yaml").fails(
        2,
        "iters is steps here. mlx-lm counts",
        "lora_parameters is lora_rank here. Its scale x rank is lora_alpha",
        "not 'adam'. adam is adamw",
        "with lr and warmup_steps beside it",
    )
    assert "no setting" not in result.err
    alike = {"model", "data", "seed", "batch_size", "grad_checkpoint"}
    assert {line.split()[0] for line in result.err.splitlines()[1:]} == given.keys() - alike


@pytest.mark.parametrize(
    ("flags", "answers"),
    [
        ("--max_steps 5", ["--max_steps is --steps here."]),
        ("--max-steps=5 --beta 0.1 --lr 1 --stepz 2", ["3 changes", "is --kl-beta", "an --steps?"]),
        ("--per_device_train_batch_size 8", ["is --prompts-per-step", "/ num_generations"]),
        ("--algo sft --per_device_train_batch_size 8", ["is --batch-size here"]),
        ("--algo sft --num_generations 8", ["is --group-size here, of --algo distill or grpo"]),
        ("--no_bf16", ["--no_bf16 is --dtype here"]),
        ("--batch-size 8", ["set --algo to"]),
        ("--max_length 8", ["set --algo to dpo or sft"]),
        ("--use_vllm --use_dora", ["--use_vllm is TRL's. Remove it.", "It is not supported"]),
        ("--warmup-steps 0.1", ["A fraction is warmup_ratio"]),
        ("--warmup-steps 2 --warmup-ratio 0.1", ["exclude each other"]),
        ("--adam-beta2 1", ["must be below 1"]),
        ("--scale-rewards batch --parallel diloco", ["needs ranks that step together"]),
    ],
)
def test_flags(cli, flags, answers):
    cli.command(f"train {flags}").fails(2, *answers)


def test_keywords():
    with pytest.raises(mlxcluster.ClusterError) as error:
        mlxcluster.train(max_steps=3, reward_funcs=len, bf16=False, lr=1)
    assert str(error.value).splitlines()[1:] == [
        "  max_steps is steps here.",
        "  reward_funcs is reward here.",
        "  bf16 is dtype here. It is auto, fp32 or bf16.",
    ]
