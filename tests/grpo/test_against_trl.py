"""Loss and gradient equal TRL's on the same completions."""

import numpy as np
import pytest
import torch

from mlxcluster.rl.advantages import advantages
from mlxcluster.rl.rollouts import Rollouts
from tests.grpo.parts import objective_of
from tests.support.language_models import load, nudged, relative_error, torch_grads

trl = pytest.importorskip("trl")

GROUP_SIZE, MAX_TOKENS, TEMPERATURE, BETA = 4, 12, 0.8, 0.3
CLIP_HIGH, CAP = 0.3, 1.15
SEQUENCE = {"importance_sampling_level": "sequence"}
OWN_SETTINGS = {
    "cispo": {"loss": "cispo", "clip_high": 1.1},
    "gspo": {"loss": "grpo", "clip": 0.1, **SEQUENCE},
}
IN_TRL = {"loss": "loss_type", "clip": "epsilon", "clip_high": "epsilon_high"}
IN_TRL |= {name: name for name in SEQUENCE}


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def reward(completion_ids, **_):
    return [None if i == 1 else float(sum(ids) % 17) for i, ids in enumerate(completion_ids)]


def trl_trainer(folder, out, **options):
    from datasets import Dataset
    from peft import LoraConfig

    config = trl.GRPOConfig(
        output_dir=str(out),
        per_device_train_batch_size=2 * GROUP_SIZE,
        num_generations=GROUP_SIZE,
        max_completion_length=MAX_TOKENS,
        temperature=TEMPERATURE,
        beta=BETA,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        report_to="none",
        **options,
    )
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    data = Dataset.from_list([{"prompt": "unused"}] * 2)
    trainer = trl.GRPOTrainer(str(folder), reward, config, data, peft_config=lora)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer


def give_weights(trainer, xp, params):
    from peft import set_peft_model_state_dict

    tensors = {f"base_model.model.{n}": torch.tensor(xp.to_host(x)) for n, x in params.items()}
    set_peft_model_state_dict(trainer.model, tensors)


def unpadded(batch, name):
    rows = zip(batch[f"{name}_ids"], batch[f"{name}_mask"], strict=True)
    return [ids[mask.bool()].tolist() for ids, mask in rows]


@pytest.mark.sampled
@pytest.mark.parametrize("loss", ["dapo", "grpo", "dr_grpo", "stale", *OWN_SETTINGS])
def test_loss_and_gradient_with_a_trained_adapter_a_moved_ratio_and_kl(tiny, xp, tmp_path, loss):
    """A stale batch has an asymmetric clip, truncated weights, and the sampler's own record."""
    is_stale = loss == "stale"
    own = OWN_SETTINGS.get(
        loss, {"loss": "dapo", "clip_high": CLIP_HIGH} if is_stale else {"loss": loss}
    )
    model, initial = load(tiny("llama"), xp)
    sampler = nudged(xp, initial, 0.1)
    learner = nudged(xp, sampler, 0.03, seed=1)

    trainer = trl_trainer(tiny("llama"), tmp_path, **{IN_TRL[name]: x for name, x in own.items()})
    give_weights(trainer, xp, sampler)
    rows = [
        {"prompt": text} for text in ("A short post.", "Another, longer post.") for _ in range(4)
    ]
    batch = trainer._generate_and_score_completions(rows)
    # Cut to unequal lengths, or the three losses would hardly differ.
    lengths = torch.tensor([12, 3, 7, 1, 12, 12, 9, 5]).minimum(batch["completion_mask"].sum(1))
    rewards = reward(unpadded(batch, "completion"))
    batch["completion_mask"] = (
        torch.arange(batch["completion_ids"].shape[1]) < lengths[:, None]
    ).int()
    batch["num_items_in_batch"] = lengths.sum()
    ids, mask = (
        torch.cat([batch[f"prompt_{k}"], batch[f"completion_{k}"]], 1) for k in ("ids", "mask")
    )
    with torch.no_grad():
        batch["old_per_token_logps"] = trainer._get_per_token_logps_and_entropies(
            trainer.model, ids, mask, batch["completion_ids"].shape[1]
        )[0]
        give_weights(trainer, xp, learner)
        if is_stale:  # TRL applies such weights where vLLM has sampled.
            now = trainer._get_per_token_logps_and_entropies(
                trainer.model, ids, mask, batch["completion_ids"].shape[1]
            )[0]
            ratio = (now - batch["old_per_token_logps"]).exp()
            weights = ratio.clamp(max=CAP) / ratio
            batch["sampling_per_token_logps"] = batch["old_per_token_logps"] - weights.log()
            trainer.vllm_importance_sampling_mode = "token_truncate"
            trainer.use_vllm = trainer.vllm_importance_sampling_correction = True
    expected = trainer.compute_loss(trainer.model, batch)
    expected.backward()

    prompts, completions = unpadded(batch, "prompt"), unpadded(batch, "completion")
    groups = [
        Rollouts(prompts[i], completions[i : i + 4], *advantages([rewards[i : i + 4]]))
        for i in (0, 4)
    ]
    np.testing.assert_allclose(
        [a for g in groups for a in g.advantages], batch["advantages"], atol=1e-5
    )
    settings = own | {"temperature": TEMPERATURE, "kl_beta": BETA, "micro_batch": 3}
    if is_stale:
        settings |= {"rollout_lag": 1, "importance_cap": CAP}
        old = [x[:n].tolist() for x, n in zip(batch["old_per_token_logps"], lengths, strict=True)]
        groups[0].old_log_probs, groups[1].old_log_probs = old[:4], old[4:]
    objective = objective_of(model, initial, tiny("llama"), MAX_TOKENS, **settings)
    if not is_stale:
        objective.gradient_sums(sampler, groups)
    grads, scalars, weight, *_ = objective.gradient_sums(learner, groups)

    assert 0.05 < scalars["clipped"] / weight < 0.6, "the clip should act on some tokens"
    assert not is_stale or 0.05 < scalars["capped"] / weight < 0.6
    assert scalars["kl"] / weight > 0.01
    assert scalars["loss"] / weight == pytest.approx(expected.item(), rel=1e-4)
    ours = {name: xp.to_host(grad) / weight for name, grad in grads.items()}
    assert relative_error(ours, torch_grads(trainer.model)) < 1e-4
