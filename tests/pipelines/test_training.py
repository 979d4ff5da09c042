"""A model that is split over ranks trains as it does in one process."""

import math
import re

import pytest
from safetensors.torch import load_file

from mlxcluster.algorithms.nodes import Node
from mlxcluster.algorithms.replica import Replica
from mlxcluster.arrays import load_backend
from mlxcluster.errors import InputError, Mismatch
from tests.grpo.parts import plan_of
from tests.pipelines.parts import GRPO, assert_same_run, limit_for, weights
from tests.support import needs_mlx
from tests.support.language_models import relative_error
from tests.support.ranks import on_ranks
from tests.support.runs import column, lines, steps, train_in_threads

pytestmark = needs_mlx

MIXED = ["mlx", "torch", "mlx"]


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("dense", "--kl-beta 0.1 --updates-per-batch 2"),
        ("mixture", "--lora-targets attention,experts --micro-batch 4 --grad-accum 1"),
        ("hybrid", "--grad-checkpoint --lora-layers 2"),
    ],
)
def test_quantized_grpo_over_three_stages_is_one_mlx_process(built, kind, flags):
    flags = f"{GRPO} --model {built(kind)} --quantize 4 {flags}"
    train_in_threads(["mlx"], f"{flags} --out alone")
    train_in_threads(MIXED, f"{flags} --parallel pipeline --out run")
    assert_same_run("run", "alone")
    for name in ("loss", "grad_norm", "reward"):
        assert column(steps("run"), name) == pytest.approx(column(steps("alone"), name), abs=1e-3)


def test_a_run_resumes_with_another_split_or_none(built):
    flags = f"{GRPO} --model {built('dense')} --quantize 8 --val-examples 0"
    train_in_threads(["torch"], f"{flags} --steps 3 --out alone")
    train_in_threads(MIXED, f"{flags} --parallel pipeline --steps 1 --out run")
    train_in_threads(["torch", "mlx"], "-r run --steps 2 --parallel mp")
    train_in_threads(["mlx"], "-r run --steps 3")
    assert column(steps("run"), "world_size") == [3, 2, 1]
    assert_same_run("run", "alone")


def test_all_weights_train_on_their_own_stages(built):
    """With more ranks than layers, the first holds only the embedding and the head."""
    flags = f"{GRPO} --model {built('dense')} --lora-rank 0 --kl-beta 0.1 --val-examples 0"
    train_in_threads(["torch"], f"{flags} --out alone")
    train_in_threads([*MIXED, "torch"], f"{flags} --parallel pipeline --steps 1 --out run")
    train_in_threads(["torch", "mlx"], "-r run --steps 2")
    start = load_file(built("dense") / "model.safetensors")
    assert_same_run("run", "alone", {name: x.float().numpy() for name, x in start.items()})


def test_auto_runs_two_pipelines_side_by_side_as_the_dry_run_says(built, cli):
    flags = f"{GRPO} --model {built('heavy')} --steps 1 --backend torch --no-balance"
    limit = limit_for(flags, stages=2)
    train_in_threads(["torch"], f"{flags} --out alone")
    forecast = cli.command(f"train {flags} {limit} --local 4 --dry-run").ok().out
    ran = cli.command(f"train {flags} {limit} --local 4 --out run").ok().out
    assert_same_run("run", "alone")
    for out in (" ".join(x.split()) for x in (forecast, ran)):
        assert "2 pipelines side by side, of 2 and 2 stages, since the whole model needs" in out
    assert re.findall(r"layers (\S+)", forecast) == ["0-2", "0-2", "3-5", "3-5"]
    assert re.findall(r"rank (\d) .*layers (\S+)", ran) == [
        ("0", "0-2"), ("2", "3-5"), ("1", "0-2"), ("3", "3-5")
    ]  # fmt: skip
    assert set(column(lines("run/rollouts.jsonl"), "rank")) == {0, 1}
    for dry in ("--dry-run", ""):
        refused = cli.command(f"train {flags} {limit} --out never {dry}")
        refused.fails(2, "does not fit, by ", "--quantize 8", "1 more node like", "--max-memory 5")


def test_sft_on_two_quantized_pipelines_is_one_process(built):
    flags = (
        f"--algo sft --model {built('heavy')} --quantize 8 --data rows.jsonl --batch-size 5 "
        "--steps 1 --val-examples 3 --optimizer sgd --lr 0.05 --warmup-steps 0 --dtype fp32"
    )
    train_in_threads(["torch"], f"{flags} --out alone")
    train_in_threads(["torch", "mlx"] * 2, f"{flags} {limit_for(flags, stages=2)} --out run")
    assert relative_error(weights("run"), weights("alone")) < 1e-5
    ours, theirs = (lines(f"{run}/metrics.jsonl") for run in ("run", "alone"))
    assert ours[-1]["val_loss"] == pytest.approx(theirs[-1]["val_loss"], abs=1e-4)
    assert ours[1]["grad_norm"] == pytest.approx(theirs[1]["grad_norm"], rel=1e-3)


def test_a_rank_with_no_room_for_a_layer_is_a_spare(built):
    plan = plan_of(built("dense"))
    nodes = [Node("", math.inf), Node("", 1)]
    layout = plan.layout("float32", lambda _: nodes, None)
    assert layout.rings == [[0]]

    def load(group):
        plan.build(load_backend("torch", "cpu"), "float32").load(layout, group)

    on_ranks(2, load, backends=["torch"] * 2)


def test_a_local_judge_is_split_with_the_policy(built):
    """It has two layers, so one of the three stages only passes its activations on."""
    judge = f"--reward geval --judge-model local:{built('judge')}"
    flags = f"{GRPO} --model {built('dense')} {judge} --steps 1 --val-examples 0"
    flags += " --prompts-per-step 1 --group-size 2"
    train_in_threads(["torch"], f"{flags} --out alone")
    train_in_threads(MIXED, f"{flags} --parallel pipeline --out run")
    ours, theirs = (
        [line["rewards"]["geval"] for line in lines(f"{run}/rollouts.jsonl")]
        for run in ("run", "alone")
    )
    assert ours == pytest.approx(theirs, abs=1e-4) and len(set(theirs)) == 2


def test_ranks_that_come_to_different_splits_are_refused(built):
    """As ranks that were started by hand with different flags may."""
    plan = plan_of(built("dense"), parallel="pipeline")

    def load(group):
        nodes = [Node("", math.inf, 1 + 9 * (rank == group.rank)) for rank in range(2)]
        Replica(plan.layout("float32", lambda _: nodes, None), group)

    with pytest.raises(Mismatch, match="differ in the split of the model"):
        on_ranks(2, load)


def test_a_mixed_pipeline_refuses_a_model_that_its_libraries_disagree_on(built, monkeypatch):
    """As if a release of transformers scaled the MLP and mlx-lm did not."""
    from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP

    forward = Qwen2MLP.forward
    monkeypatch.setattr(Qwen2MLP, "forward", lambda self, x: 1.1 * forward(self, x))
    with pytest.raises(InputError, match=r"compute layer 2 of .* differently"):
        train_in_threads(MIXED[:2], f"{GRPO} --model {built('dense')} --parallel pipeline")
