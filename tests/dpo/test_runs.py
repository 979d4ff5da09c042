"""`mlxcluster train --algo dpo`: validation, resuming, chained stages, lost ranks and memory."""

import math
import multiprocessing
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import mlxcluster.trl as ported
from applications.dpo.loss import PairLoss, against, with_prompt
from mlxcluster import ClusterError
from mlxcluster.algorithms.nodes import PROCESS_BYTES, Node
from mlxcluster.cli.train_arguments import parse_train_arguments
from mlxcluster.lm.backward import Backward
from mlxcluster.lm.budget import Budget, Room, Schedule
from mlxcluster.lm.datum import Datum, Rows
from mlxcluster.training.pairs import Pair
from tests.pipelines.parts import weights
from tests.support import needs, needs_mlx
from tests.support.jobs import until
from tests.support.language_models import relative_error, torch_log_probs, with_transformers
from tests.support.runs import column, lines, steps, train_in_threads, write_rows
from tests.support.tiny_models import END, build

ROWS = [
    {"prompt": f"Post {i}" + "!" * (i % 4), "chosen": f" Yes {i}", "rejected": " No" * (1 + i % 3)}
    for i in range(7)
]
HELD_OUT = [row | {"prompt": f"Other {i}"} for i, row in enumerate(ROWS[:3])]
SMALL = (
    "--algo dpo --data data --chat-template none --dtype fp32 --device cpu --batch-size 3 "
    "--steps 4 --optimizer sgd --momentum 0.9 --lr 0.02 --out run"
)


@pytest.fixture
def flags(cli, tiny):
    Path("data").mkdir()
    write_rows("data/train.jsonl", ROWS)
    write_rows("data/validation.jsonl", HELD_OUT)
    return f"{SMALL} --model {tiny('llama')}"


def assert_same(run, oracle):
    ours, theirs = (lines(f"{x}/metrics.jsonl") for x in (run, oracle))
    for name in ("loss", "margin", "val_loss", "val_margin"):
        found, expected = (
            {x["step"]: x[name] for x in some if name in x} for some in (ours, theirs)
        )
        assert {step: found[step] for step in expected} == pytest.approx(expected, abs=1e-4)
    ours, theirs = ({k: x for k, x in weights(y).items() if "_B" in k} for y in (run, oracle))
    assert relative_error(ours, theirs) < 1e-3


@needs("peft")
def test_after_sft_the_reference_is_that_model_and_validation_is_pefts(cli, flags, tiny):
    from transformers import AutoTokenizer

    sft = "--algo sft --completion-column rejected --steps 1 --lr 1 --val-examples 0 --out sft"
    cli.command(f"train {flags} {sft}").ok()
    result = cli.command(f"train {flags} --model sft/latest --beta 0.2").ok()
    assert "50.0% before" in result.out
    cli.resume("run --steps 5 --loss orpo").fails(2, "cannot change --loss from sigmoid to orpo")

    encode = AutoTokenizer.from_pretrained(tiny("llama")).encode

    def log_probs(run):
        model = with_transformers(tiny("llama"), f"{run}/latest/adapters")
        with torch.no_grad():
            found = [
                torch_log_probs(model, encode(row["prompt"]), [[*encode(row[side]), END]]).sum()
                for row in HELD_OUT
                for side in ("chosen", "rejected")
            ]
        return np.reshape(found, (-1, 2))

    policy = log_probs("run")
    margins = 0.2 * (policy - log_probs("sft")) @ [1, -1]
    first, *_, last = lines("run/metrics.jsonl")
    assert (first["val_loss"], first["val_accuracy"]) == pytest.approx((math.log(2), 0.5), abs=1e-5)
    assert last["val_loss"] == pytest.approx(np.logaddexp(0, -margins).mean(), rel=1e-3)
    assert last["val_accuracy"] == pytest.approx((margins > 0).mean())
    shown = cli.command("dashboard run").ok().out
    assert all(f"{name} {last[name]:.3f}" in shown for name in ("val_accuracy", "val_margin"))
    records = lines("run/validation.jsonl")[-3:]
    assert column(records, "margin") == pytest.approx(margins, rel=1e-3)
    assert column(records, "chosen_log_prob") == pytest.approx(policy[:, 0], rel=1e-4)


@needs_mlx
@pytest.mark.parametrize("loss", ["sigmoid", "orpo"])
def test_a_quantized_hybrid_resumes_as_a_mixed_pipeline(flags, tmp_path, loss):
    model = build("lfm2", tmp_path / "wide", "bfloat16", hidden_size=64, intermediate_size=128)
    flags += f" --model {model} --quantize 4 --loss {loss}"
    train_in_threads(["torch"], f"{flags} --out alone")
    train_in_threads(["torch"], f"{flags} --steps 2")
    train_in_threads(["mlx", "torch"], "-r run --steps 4 --parallel pipeline")
    assert_same("run", "alone")


def test_with_all_weights_a_resume_keeps_the_reference_of_step_0(flags):
    flags += " --lora-rank 0 --val-examples 0"
    train_in_threads(["torch"], f"{flags} --steps 2 --out alone")
    train_in_threads(["torch"], f"{flags} --steps 1")
    train_in_threads(["torch"], "-r run --steps 2")
    margin = steps("alone")[-1]["margin"]
    assert abs(margin) > 0.01 and steps("run")[-1]["margin"] == pytest.approx(margin, abs=1e-5)


@needs_mlx
@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
def test_a_mixed_pipeline_outlives_a_stage(cli, flags):
    def kill_one():
        until(lambda: steps("run"))
        max(multiprocessing.active_children(), key=lambda rank: rank.pid).kill()

    flags += " --steps 24 --lr 0.005"
    (killer := threading.Thread(target=kill_one)).start()
    cli.command(f"train {flags} --local torch,mlx,torch --parallel pipeline").ok()
    killer.join()
    sizes = column(steps("run"), "world_size")
    assert (sizes[0], sizes[-1]) == (3, 2)
    cli.command(f"train {flags} --backend torch --out alone").ok()
    assert_same("run", "alone")


def test_short_of_memory_blocks_are_recomputed_and_a_pair_stays_whole(cli, flags, monkeypatch):
    cli.command(f"train {flags} --backend torch --out alone").ok()
    top, sizes = Backward.top, iter([1 << 56])

    def greedy(*arguments):
        np.zeros(next(sizes, 1))
        return top(*arguments)

    monkeypatch.setattr(Backward, "top", greedy)
    result = cli.command(f"train {flags} --backend torch").ok()
    assert "From now on it recomputes blocks" in result.err
    assert_same("run", "alone")


def test_memory_is_planned_for_both_answers(flags):
    plan = parse_train_arguments(flags.split()).plan()
    node = Node("", 2 * PROCESS_BYTES, 1, PROCESS_BYTES)
    layout = plan.layout("float32", lambda _: [node], None)
    stage = layout.footprint.of(layout.footprint.whole)
    prompt, row = plan.demand.prompt_tokens, plan.demand.row_tokens
    least = stage.learning(prompt, 2, row, recomputes=True)
    assert layout.least_bytes[0] - layout.held_bytes[0] == pytest.approx(least)
    for_one = Room(stage, stage.learning(prompt, 1, row, recomputes=False))
    assert Budget(plan.demand, [for_one], Schedule()).to_learn(prompt, [[row, row]])[:2] == (
        2,
        True,
    )


def test_a_dry_run_shows_a_pair_and_counts_the_rows_that_are_none(cli, flags):
    odd = [{"chosen": " No", "rejected": " No"}, {"rejected": None}, {"chosen": "la " * 9000}]
    write_rows("data/train.jsonl", [*(ROWS[0] | row for row in odd), ROWS[1]])
    result = cli.command(f"train {flags} --dry-run").ok()
    assert "Post 1!⟦ Yes 1<|im_end|>⟧" in result.out
    assert "Post 1!⟦ No No<|im_end|>⟧" in result.out
    for line, fate in enumerate(("the same tokens", "no answer", "do not fit"), 1):
        [warning] = (x for x in result.err.splitlines() if fate in x)
        assert f"line {line}" in warning
    assert not Path("run").exists()


def test_both_answers_get_the_same_cut_of_a_long_prompt(flags):
    row = {"prompt": " ".join(map(str, range(3000))), "chosen": "Yes" * 9, "rejected": "No"}
    write_rows("data/train.jsonl", [row])
    plan = parse_train_arguments(flags.replace("--chat-template none", "").split()).plan()
    chosen, rejected = (plan.preview[side].split("⟦") for side in ("Chosen", "Rejected"))
    assert chosen[0] == rejected[0] and " [...] " in chosen[0]
    assert [chosen[1], rejected[1]] == [f"{row[x]}<|im_end|>⟧" for x in ("chosen", "rejected")]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--data posts.jsonl", "has no chosen column"),
        ("--completion-column chosen", "--chosen-column and --rejected-column"),
        ("--rejected-column Chosen", "must name two columns"),
        ("--parallel fsdp", "Pass --parallel pipeline"),
        ("--algo orpo", "is --algo dpo --loss orpo"),
        ("--max-length 5", "two different answers that fit in --max-length 5"),
        ("--beta 0", "--beta must be above 0"),
        ("--max-tokens 1", "No training row has two different answers"),
    ],
)
def test_bad_input(cli, flags, more, cause):
    cli.command(f"train {flags} {more}").fails(2, cause)


def test_trls_trainers_are_the_command(cli, flags, tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("MLXCLUSTER_HOME", str(tmp_path / "home"))
    cli.command(f"train {flags} --loss ipo --beta 0.5 --out alone").ok()
    theirs = {"max_steps": 4, "per_device_train_batch_size": 3, "learning_rate": 0.02, "seed": 0}
    theirs |= {"optim": "sgd", "momentum": 0.9, "lr_scheduler_type": "constant", "bf16": False}
    args = ported.DPOConfig("run", loss_type=["ipo"], beta=0.5, use_cpu=True, **theirs)
    lora = ported.LoraConfig(lora_alpha=16, target_modules="all-linear", lora_dropout=0.1)
    given = {"train_dataset": ROWS, "eval_dataset": HELD_OUT, "peft_config": lora}
    ported.DPOTrainer(tiny("llama"), None, args, **given).train()
    assert_same("run", "alone")
    assert ported.ORPOTrainer(tiny("llama"), **given).settings["loss"] == "orpo"
    with pytest.raises(ClusterError, match="The reference is the model as it was at step 0"):
        ported.DPOTrainer(tiny("llama"), "another", args, **given)


def test_a_script_that_asks_for_the_best_model_saves_that(flags, tiny, monkeypatch, tmp_path):
    """The held-out pairs are the other way round, so training only makes it worse."""
    monkeypatch.setenv("MLXCLUSTER_HOME", str(tmp_path / "home"))
    theirs = {"max_steps": 1, "per_device_train_batch_size": 1, "learning_rate": 1e-3}
    args = ported.DPOConfig("run", load_best_model_at_end=True, backend="torch", **theirs)
    row = ROWS[0]
    opposite = {"prompt": "Other", "chosen": row["rejected"], "rejected": row["chosen"]}
    trainer = ported.DPOTrainer(
        tiny("llama"), None, args, train_dataset=[row], eval_dataset=[opposite]
    )
    trainer.train()
    trainer.save_model("saved")
    saved, first, last = (
        Path(folder, "model.safetensors").read_bytes()
        for folder in ("saved", "run/step-000000", "run/latest")
    )
    assert saved == first != last


def test_an_answer_that_is_certain_or_hopeless_has_a_finite_gradient(xp):
    """With mean log-probabilities of 0 and -1000, the odds are infinite and 0."""
    pair = Pair(None, Datum.completing([1, 2], [3]), Datum.completing([1, 2], [4]))
    for kind, data in (("orpo", with_prompt(pair, 2)), ("sigmoid", against(pair, [0, 0]))):
        extras = {name: xp.asarray(x) for name, x in Rows(data).extras.items()}
        for answers in ([0, -1000], [-1000, 0]):

            def objective(inputs, kind=kind, extras=extras):
                return PairLoss(xp, kind, 1.0)(inputs["x"], extras)["loss"], {}

            x = xp.asarray(np.float32([-1] * (kind == "orpo") + answers))
            (loss, _), grads = xp.value_and_grad(objective, {"x": x})
            assert np.isfinite([float(loss), *xp.to_host(grads["x"])]).all()
            assert (float(loss) > 999) == (answers[0] < 0)
