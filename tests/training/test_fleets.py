"""The fleet does not matter, and checkpoints travel between fleets."""

import numpy as np
import pytest

from mlxcluster.arrays import NUMPY
from mlxcluster.errors import Mismatch
from mlxcluster.optim import State
from mlxcluster.training.replicas import realign
from tests.support import needs_mlx
from tests.support.matrices import by_default_only, long_matrix
from tests.support.ranks import on_ranks
from tests.support.runs import column, completions, steps, validations

# SGD with no clipping, because Adam hides a gradient of the wrong scale.
PLAIN = "--optimizer sgd --lr 0.1 --max-grad-norm 0 --kl-beta 0.1 --updates-per-batch 2"
MIXED = "torch,mlx,torch,mlx"


def assert_same_run(run, expected):
    assert completions(run) == completions(expected)
    for name in ("step", "grad_norm", "loss", "reward", "lr", "completion_tokens"):
        assert column(steps(run), name) == pytest.approx(column(steps(expected), name), rel=1e-3)
    assert validations(run)[-1] == validations(expected)[-1]


@needs_mlx
@pytest.mark.parametrize("fleet", by_default_only([MIXED], ["mlx", MIXED, "torch,torch"]))
def test_any_fleet_repeats_one_process(cli, fleet):
    cli.train(f"{PLAIN} --backend torch --out alone").ok()
    result = cli.train(f"{PLAIN} --local {fleet} --micro-batch 3 --checkpoint-steps 2").ok()
    assert_same_run("run", "alone")

    size, last = fleet.count(",") + 1, steps("run")[-1]
    assert (last["world_size"], last["bytes_sent"] > 0) == (size, size > 1)
    assert last["drift"] < 1e-6
    assert result.out.count("step 3/3  reward") == 1


@needs_mlx
@pytest.mark.parametrize(
    ("family", "rank"), [("llama", 8), ("gpt2", 0), pytest.param("lfm2", 0, marks=long_matrix)]
)
def test_a_run_stopped_on_mlx_goes_on_on_two_torch_ranks(cli, tiny, family, rank):
    flags = (
        f"--model {tiny(family)} --lora-rank {rank} --steps 5 --checkpoint-steps 2 --backend mlx"
    )
    flags += " --lr 1e-3 --adam-eps 1e-4 --lr-schedule cosine --warmup-steps 1 --kl-beta 0.1"
    cli.train(f"{flags} --out unbroken").ok()
    cli.resume("unbroken/step-000002 --local torch,torch --out resumed").ok()
    assert_same_run("resumed", "unbroken")
    assert column(steps("resumed"), "world_size") == [1, 1, 2, 2, 2]


@needs_mlx
def test_a_mixed_fleet_trains_a_model_with_its_own_attention_in_bfloat16(cli, tiny):
    result = cli.train(f"--model {tiny('gemma2')} --local mlx,torch --dtype bf16").ok()
    assert "cache does not work" not in result.err
    assert all(0 < line["grad_norm"] < 1e3 for line in steps("run"))
    assert steps("run")[-1]["drift"] < 1e-6


def replica(scale):
    return State({"w": np.float32([3, 4]) * scale}, {"mean": {"w": np.float32([1, 1]) * scale}})


def test_ranks_adopt_the_leaders_weights_and_moments():
    states = [replica(1), replica(1 + 1e-5)]
    found = on_ranks(2, lambda group: realign(states[group.rank], "w", group, NUMPY))
    for state, drifts in zip(states, found, strict=True):
        assert (state.params["w"].tolist(), state.moments["mean"]["w"].tolist()) == ([3, 4], [1, 1])
        assert drifts == pytest.approx([0, 1e-5], rel=0.02)


def test_replicas_that_are_the_same_send_no_weights():
    def work(group):
        before, state = group.bytes_sent, State({"w": np.ones(1 << 18, np.float32)}, {})
        return realign(state, "w", group, NUMPY), group.bytes_sent - before < 1000

    assert on_ranks(2, work) == [([0, 0], True)] * 2


def test_drift_past_the_bound_fails_the_run_on_every_rank():
    errors = on_ranks(2, lambda g: realign(replica(1 + 2e-4 * g.rank), "w", g, NUMPY), raises=True)
    for error in errors:
        assert isinstance(error, Mismatch)
        assert "rank 1" in str(error)
        assert "drifted 2.0e-04" in str(error)
