"""However the ranks share a step out, it is the one-process step."""

import importlib.util
import itertools
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

from applications.grpo.workload import GrpoWorkload
from mlxcluster.arrays import capacity, load_backend
from mlxcluster.rl.throughput import FIRST_PATIENCE
from mlxcluster.rl.worker import RolloutWorker
from mlxcluster.training import sampler
from tests.grpo.parts import loaded, plan_of, workload_of
from tests.support.language_models import (
    nudged,
    relative_error,
    torch_log_probs,
    with_transformers,
)
from tests.support.matrices import long_matrix
from tests.support.ranks import on_ranks

BY_PLACE = """
def by_place(completion_ids):
    assert len(completion_ids) in (1, 8), "a reward sees a whole group"
    return [float(sorted(completion_ids).index(ids)) for ids in completion_ids]

def often_tied(completion_ids):
    return [x * (completion_ids[0][0] % 2) for x in by_place(completion_ids)]
"""


def steps(plan, backend, group=None, count=3):
    """Each step's gradient over all ranks, its weight, its lines, and this rank's rows."""
    xp = load_backend(backend, "cpu")
    workload, found, each = loaded(plan, xp, group), [], plan.examples_per_step
    params = workload.initial_params
    for step in range(1, count + 1):
        params = nudged(xp, params, 0.02, seed=step)
        draws = sampler.draws(0, plan.examples, (step - 1) * each, each)
        batch, records = workload.collect(params, step, draws, group)
        sums = workload.gradient_sums(params, batch)
        totals = {name: xp.to_host(x) for name, x in sums.grads.items()}, sums.weight
        totals = group.all_reduce(totals) if group else totals
        lines = [line for lines in records for line in lines]
        found.append((*totals, lines, sum(len(part.completions) for part in batch)))
    return found, workload.score(params, range(3))


def ranks_of(lines):
    return [line.pop("rank") for line in lines]


@pytest.mark.parametrize(
    "options",
    [
        {"prompts_per_step": 1, "kl_beta": 0.1},
        {"prompts_per_step": 1, "rollout_lag": 2, "mask_truncated": True, "loss": "grpo"},
        pytest.param(
            {"prompts_per_step": 2, "rollout_lag": 2, "mask_truncated": True, "loss": "grpo"},
            marks=long_matrix,
        ),
        {"prompts_per_step": 5, "rollout_lag": 1, "balance": True, "resample_tied": 2},
    ],
)
def test_three_ranks_split_a_group_and_repeat_one_process(tiny, tmp_path, options):
    (tmp_path / "own.py").write_text(BY_PLACE)
    reward = "often_tied" if "resample_tied" in options else "by_place"
    given = {"reward": (f"{tmp_path}/own.py:{reward}",), "balance": False, "max_tokens": 24}
    plan = plan_of(tiny("llama"), max_prompt_tokens=40, **given | options)
    backends = ["torch", "mlx" if importlib.util.find_spec("mlx") else "torch", "torch"]
    alone, validated = steps(plan, "torch", count=4)
    fleet = on_ranks(3, lambda group: steps(plan, backends[group.rank], group, 4))

    shared = False
    for step, (grads, weight, lines, _) in enumerate(alone):
        their_grads, their_weight, their_lines, _ = fleet[2][0][step]
        shared |= len(set(ranks_of(their_lines)[:8])) > 1
        assert (their_lines, their_weight) == (lines, pytest.approx(weight))
        assert relative_error(their_grads, grads) < 1e-4
    assert shared or options["prompts_per_step"] > 1, "no group was split"
    assert [[x["completion"] for x in some] for some in fleet[1][1]] == [
        [x["completion"] for x in some] for some in validated
    ]


def test_a_slow_rank_is_left_with_little(tiny):
    class Slow(GrpoWorkload):
        def load(self, *arguments):
            super().load(*arguments)
            model = self._model
            model.predictor.generate = self._slowed(model.predictor.generate)
            model.forward_backward = self._slowed(model.forward_backward)

        def _slowed(self, f):
            def slowed(*arguments):
                began, result = time.perf_counter(), f(*arguments)
                time.sleep(0.3 + 2 * (time.perf_counter() - began))
                return result

            return slowed

    plan = plan_of(tiny("llama"), prompts_per_step=4)
    slow = replace(plan, build=lambda *rest: Slow(*plan.build.args, *rest))
    [(found, _), _] = on_ranks(2, lambda g: steps([slow, plan][g.rank], "torch", g, count=4))
    _, _, lines, learned = found[-1]
    assert ranks_of(lines).count(0) <= 10
    assert learned <= 10


@pytest.mark.parametrize("recovers", [False, True])
def test_an_idle_rank_samples_only_once_its_hardware_is_faster(tiny, monkeypatch, recovers):
    own = threading.local()
    monkeypatch.setattr(capacity, "sustained_flops", lambda *_: next(own.flops))
    plan = plan_of(tiny("llama"), prompts_per_step=1)

    def run(group):
        first, later = (1.0, 1e6 if recovers else 1.0) if group.rank else (1e6, 1e6)
        own.flops = itertools.chain([first], itertools.repeat(later))
        return steps(plan, "torch", group, FIRST_PATIENCE + 1)[0]

    sampled = [ranks_of(lines).count(1) for _, _, lines, _ in on_ranks(2, run)[0]]
    assert sampled == [0] * FIRST_PATIENCE + [int(recovers)]


def test_with_a_lag_the_first_step_is_balanced_as_evenly_as_any(tiny, monkeypatch):
    monkeypatch.setattr(capacity, "sustained_flops", lambda *_: 1e15)
    plan = plan_of(tiny("llama"), prompts_per_step=8, rollout_lag=1, kl_beta=0.1)
    for [(*_, learned)], _ in on_ranks(2, lambda group: steps(plan, "torch", group, count=1)):
        assert 8 <= learned <= 56


def test_a_lagged_batch_was_sampled_by_the_older_policy_and_remembers_it(tiny, xp, tmp_path):
    options = {"lora_rank": 0, "temperature": 0.7, "prompts_per_step": 1}
    lagged, initial = workload_of(tiny("llama"), xp, rollout_lag=2, **options)
    plain, _ = workload_of(tiny("llama"), xp, **options)
    policies = {step: nudged(xp, initial, 0.05, seed=step) for step in range(1, 5)}
    for step, sampled_in in {1: 1, 2: 1, 3: 1, 4: 2}.items():
        draws = sampler.draws(0, 32, step - 1, 1)
        [group], records = lagged.collect(policies[step], step, draws)
        [expected], _ = plain.collect(policies[sampled_in], step, draws)
        assert (group.prompt, group.completions) == (expected.prompt, expected.completions)
        assert lagged.measure(records)["lag"] == step - sampled_in

    lagged.save(lambda name: xp.to_host(policies[2][name]), tmp_path)
    then = torch_log_probs(with_transformers(tmp_path), group.prompt, group.completions, 0.7)
    np.testing.assert_allclose(np.concatenate(group.old_log_probs), then.detach(), atol=1e-4)


@pytest.mark.parametrize("length", [{"steps": 2}, {"epochs": 0.05}])
def test_nothing_is_sampled_for_steps_past_the_end(tiny, monkeypatch, length):
    plan = plan_of(tiny("llama"), rollout_lag=3, prompts_per_step=1, **length)
    workload, sampled = loaded(plan, load_backend("torch", "cpu")), []
    sample = RolloutWorker.sample
    monkeypatch.setattr(RolloutWorker, "sample", lambda *x: sampled.extend(x[2]) or sample(*x))
    workload.collect(workload.initial_params, 1, sampler.draws(0, plan.examples, 0, 1))
    assert [request.step for request, _ in sampled] == [*range(1, plan.total_steps + 1)]


def test_ranks_that_would_assign_work_differently_are_refused(tiny):
    plans = [plan_of(tiny("llama"), group_size=size) for size in (4, 8)]

    def check(group):
        loaded(plans[group.rank], load_backend("torch", "cpu"), group)

    for error in on_ranks(2, check, raises=True):
        assert "Ranks differ in --group-size" in str(error)


def test_only_tied_groups_are_sampled_again(tiny, tmp_path):
    (tmp_path / "own.py").write_text(
        "def rare(completion_ids): return [float(ids[0] % 5 == 0) for ids in completion_ids]"
    )
    options = {"reward": (f"{tmp_path}/own.py:rare",), "group_size": 2, "prompts_per_step": 12}
    [(*_, once, _)], _ = steps(plan_of(tiny("llama"), **options), "torch", count=1)
    [(*_, again, _)], _ = steps(
        plan_of(tiny("llama"), resample_tied=3, **options), "torch", count=1
    )
    for before, after in zip(once, again, strict=True):
        tries = after.pop("resampled")
        assert after == before if before["advantage"] else tries > 0
        assert after["advantage"] or tries == 3
    assert sum(x["advantage"] > 0 for x in again) > sum(x["advantage"] > 0 for x in once) > 0
