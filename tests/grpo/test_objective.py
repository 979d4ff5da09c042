"""The corners of GRPO in which other trainers have gone wrong."""

import numpy as np
import pytest

from mlxcluster.rl.advantages import advantages
from mlxcluster.rl.rollouts import Rollouts
from mlxcluster.training.sampler import Draw
from tests.grpo.parts import objective_of, workload_of
from tests.support.language_models import (
    COMPLETIONS,
    PROMPT,
    load,
    relative_error,
    torch_grads,
    torch_log_probs,
    with_transformers,
)
from tests.support.tiny_models import END, MORE_ENDS


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([1.0, 2.0, 3.0], [-1 / 1.0001, 0, 1 / 1.0001]),
        ([0.0, 2.0], [-1 / (2**0.5 + 1e-4), 1 / (2**0.5 + 1e-4)]),
        ([0.1, 0.1, 0.1], [0, 0, 0]),
        ([5.0, 5.0], [0, 0]),
        ([1.0, None, 2.0, 3.0], [-1 / 1.0001, 0, 0, 1 / 1.0001]),
        ([None, 4.0], [0, 0]),
    ],
)
def test_advantages_by_hand(rewards, expected):
    assert advantages([rewards]) == [pytest.approx(expected, abs=1e-12)]


def test_with_one_update_the_loss_is_zero_and_the_gradient_is_reinforces(tiny, xp):
    """Completions end in the token that is also the pad token. It counts; padding does not."""
    [scores] = advantages([[1.0, 0.0, 3.0, 2.0]])
    model, params = load(tiny("llama"), xp, lora_rank=0)
    objective = objective_of(model, params, tiny("llama"), 6, loss="grpo")
    grads, scalars, weight, *_ = objective.gradient_sums(
        params, [Rollouts(PROMPT, COMPLETIONS, scores)]
    )

    reference = with_transformers(tiny("llama"))
    for completion, score in zip(COMPLETIONS, scores, strict=True):
        (-score * torch_log_probs(reference, PROMPT, [completion]).mean()).backward()
    assert COMPLETIONS[-1] == [END]
    assert (scalars["loss"], weight) == (pytest.approx(0, abs=1e-6), 4)
    assert (
        relative_error({n: xp.to_host(g) for n, g in grads.items()}, torch_grads(reference)) < 1e-4
    )


def test_tied_groups_count_in_the_denominator_and_add_no_gradient(tiny, xp):
    model, params = load(tiny("llama"), xp)
    batch = [Rollouts(PROMPT, COMPLETIONS, [0.0] * 4), Rollouts(PROMPT, [], [])]
    grads, scalars, weight, *_ = objective_of(model, params, tiny("llama"), 6).gradient_sums(
        params, batch
    )
    assert (scalars["loss"], weight) == (0, sum(map(len, COMPLETIONS)))
    assert not any(xp.to_host(grad).any() for grad in grads.values())


def collected(tiny, xp, **settings):
    workload, params = workload_of(tiny("llama"), xp, **settings)
    return workload, params, *workload.collect(params, 1, [Draw(0, 0), Draw(1, 1)])


def test_any_end_token_stops_a_row_and_is_its_last_trained_token(tiny, xp):
    _, _, batch, records = collected(tiny, xp)
    rows = [
        (c, r)
        for b, rs in zip(batch, records, strict=True)
        for c, r in zip(b.completions, rs, strict=True)
    ]
    assert any(tokens[-1] in MORE_ENDS for tokens, _ in rows)
    for tokens, record in rows:
        assert not {*tokens[:-1]} & {END, *MORE_ENDS}
        assert record["truncated"] == (tokens[-1] not in {END, *MORE_ENDS})
        assert record["tokens"] == len(tokens)


@pytest.mark.sampled
@pytest.mark.parametrize("loss", ["dapo", "grpo", "dr_grpo"])
def test_masked_completions_leave_the_denominator(tiny, xp, loss):
    workload, params, batch, records = collected(tiny, xp, mask_truncated=True, loss=loss)
    ended = [line["tokens"] for group in records for line in group if not line["truncated"]]
    assert 0 < len(ended) < 16
    expected = {"dapo": sum(ended), "grpo": len(ended), "dr_grpo": 8 * len(ended)}[loss]
    assert workload.gradient_sums(params, batch).weight == expected


def test_temperature_and_top_p_leave_the_first_ratio_at_one(tiny, xp):
    options = {"temperature": 0.6, "top_p": 0.5, "clip": 1e-4, "updates_per_batch": 2}
    workload, params, batch, _ = collected(tiny, xp, **options)
    at_ratio_one = -sum(
        a * len(c) for g in batch for a, c in zip(g.advantages, g.completions, strict=True)
    )
    for _ in range(2):  # The second pass takes its ratio against what the first one stored.
        scalars = workload.gradient_sums(params, batch).scalars
        assert scalars == {"loss": pytest.approx(at_ratio_one, rel=1e-5), "clipped": 0}

    group, reference = batch[0], with_transformers(tiny("llama"))
    full_softmax = torch_log_probs(reference, group.prompt, group.completions, temperature=0.6)
    np.testing.assert_allclose(
        np.concatenate(group.old_log_probs), full_softmax.detach(), atol=1e-4
    )
