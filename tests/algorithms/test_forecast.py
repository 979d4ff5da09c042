"""What `--dry-run` foretells, against what a step really sends and how layers are really cut."""

import itertools
import math
import re

import numpy as np
import pytest

from mlxcluster.algorithms.forecast import forecast, stages
from mlxcluster.algorithms.nodes import Node
from mlxcluster.algorithms.partition import partition
from mlxcluster.algorithms.settings import ParallelSettings
from mlxcluster.arrays import capacity, load_backend
from mlxcluster.cli.train_arguments import parse_train_arguments
from mlxcluster.models.decoder import TokenBatch
from mlxcluster.models.language import built_in
from mlxcluster.models.segments import Context
from tests.algorithms.toy import on_fleet
from tests.support import ROOT

GPT = built_in("gpt2-tiny", 8, 0).model
TOKENS = np.random.default_rng(0).integers(256, size=(6, 9), dtype="int32")
WAYS = [
    *({"parallel": name} for name in ("dp", "syncps", "pipeline", "ep")),
    *({"parallel": "fsdp", "fsdp_stage": stage} for stage in (1, 3)),
    {"parallel": "diloco", "local_steps": 2, "compress": "int8"},
]


@pytest.mark.parametrize("way", WAYS, ids=lambda way: "-".join(map(str, way.values())))
def test_the_traffic_is_within_a_tenth_of_the_forecast(way, monkeypatch):
    monkeypatch.setattr(capacity, "sustained_flops", lambda *_: 1.0)
    model = built_in("moe-tiny", 8, 0).model if way["parallel"] == "ep" else GPT

    def work(rank):
        def batch(step, examples, weights):
            return Context(rank.xp, TokenBatch(TOKENS[examples, :-1], TOKENS[examples, 1:]), True)

        rank.batch, before = batch, rank.group.bytes_sent
        rank.train(2).group.barrier()
        return (rank.group.bytes_sent - before) / 2

    sent = on_fleet(work, ["torch"] * 3, model=model, batch_size=6, balance=False, **way)
    needs = forecast(model, ParallelSettings(**way), 6, "float32", [Node("", math.inf)] * 3)
    assert sent == pytest.approx([need.sent_bytes for need in needs], rel=0.1, abs=5000)


@pytest.mark.parametrize(
    ("nodes", "blocks"),
    [
        ([Node("", math.inf), Node("", math.inf)], [2, 2]),
        ([Node("", math.inf, 4.0), Node("", math.inf)], [3, 1]),
        ([Node("", 10e6, 4.0), Node("", math.inf)], [1, 3]),
    ],
)
def test_layers_go_by_speed_as_far_as_memory_allows(nodes, blocks):
    chains = stages(GPT, ParallelSettings(parallel="pipeline"), 6, "float32", nodes)
    assert [sum(".h." in segment.name for segment in chain) for chain in chains] == blocks


def test_no_cut_is_better_than_the_one_that_is_chosen():
    random = np.random.default_rng(0)
    for work, unit_seconds in zip(random.random((20, 7)), random.random((20, 3)), strict=True):

        def cost(node, part, work=work, unit_seconds=unit_seconds):
            return work[part].sum() * unit_seconds[node]

        cuts = (
            [range(a), range(a, b), range(b, 7)] for a, b in itertools.combinations(range(1, 7), 2)
        )
        best = min(max(map(cost, range(3), cut)) for cut in cuts)
        assert max(map(cost, range(3), partition(3, 7, cost))) == best


@pytest.mark.parametrize("flags", ["", "--parallel fsdp --fsdp-stage 1 --local=2"])
def test_a_dry_run_is_refused_under_a_limit_that_the_run_is_refused_under(cli, flags):
    cli.train(f"--dry-run --max-memory 5MB {flags}").fails(2, "does not fit", "--max-memory 50")


def test_a_dry_run_keeps_a_machine_s_own_limit_to_that_machine(cli, monkeypatch):
    monkeypatch.setenv("MLXCLUSTER_MAX_MEMORY", "5MB")
    cli.train("--dry-run").fails(2, "MLXCLUSTER_MAX_MEMORY")
    out = " ".join(cli.train("--dry-run -n 2 --max-memory 8GB").ok().out.split())
    assert "Over its --max-memory, and so would leave: rank 0 (" in out
    assert re.search(r"1 \(joins\) embedding and head,[^)]* 8 GB", out)


def test_a_dry_run_takes_other_machines_to_be_as_good_at_bf16_as_this_one(cli, monkeypatch):
    monkeypatch.setattr(type(load_backend("torch", "cpu")), "fast_bfloat16", lambda _: True)
    auto, half, full = (
        cli.train(f"--dry-run -n 2 --backend torch --dtype {dtype}").ok().out.split("Holds")[1]
        for dtype in ("auto", "bf16", "fp32")
    )
    assert _needs(auto) == _needs(half) != _needs(full)


def _needs(table):
    return re.search(r"[\d.]+ MB", table)[0]


def test_a_dry_run_of_a_user_s_own_model_runs_its_function(cli):
    out = cli.command(
        f"train --algo fsdp --model {ROOT}/scripts/examples/model.py:bigram --dry-run"
    )
    assert "1/1 of everything" in out.ok().out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--algo fsdp", ("pretrain", "fsdp")),
        ("--algo ClassicDP --model lenet", ("classify", "dp")),
        ("--algo mp_pipeline --model moe-tiny", ("pretrain", "pipeline")),
    ],
)
def test_an_algorithm_s_name_is_short_for_the_application_that_fits(flags, expected):
    settings = parse_train_arguments(flags.split()).settings
    assert (settings.algo, settings.parallel) == expected
