"""Each architecture on each path, against transformers, on sequences longer than any window.

Every fleet is an MLX rank and a torch rank, as threads of this process. Runs take one step of plain
SGD, so that the weights which they save show the gradient.
"""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import needs, needs_mlx, tiny_models
from tests.support.language_models import relative_error, torch_log_probs, with_transformers
from tests.support.runs import lines, steps, train_in_threads, write_rows
from tests.support.serving import check_replies, greedy_reply, serving

pytestmark = [needs_mlx, needs("peft")]

LR, TOP_P = 0.05, 0.2
ONE_STEP = (
    f"--steps 1 --optimizer sgd --lr {LR} --lr-schedule constant --warmup-steps 0 "
    "--max-grad-norm 0 --dtype fp32 --device cpu --val-examples 0 "
    "--chat-template template.jinja --data rows.jsonl"
)
ROWS = [
    {"prompt": "Name a river.", "completion": "The Nile, say."},
    {"prompt": "Sum: 2+3", "completion": "It is five."},
]
# It writes down what was sampled.
REWARD = """
import json

def remainder(prompts, completion_ids, **columns):
    rewards = [float(sum(ids) % 5) for ids in completion_ids]
    with open("groups.jsonl", "a") as file:
        file.write(json.dumps([prompts[0], completion_ids, rewards]) + "\\n")
    return rewards
"""


@pytest.fixture(scope="module", params=tiny_models.ARCHITECTURES)
def model(request, tmp_path_factory):
    """One model in both styles. Neighbours in the list put their ranks in opposite orders."""
    family = request.param
    folders = {
        style: tiny_models.build(family, tmp_path_factory.mktemp(family), style=style)
        for style in tiny_models.STYLES
    }
    is_odd = list(tiny_models.ARCHITECTURES).index(family) % 2
    return SimpleNamespace(**folders, fleet=["torch", "mlx"] if is_odd else ["mlx", "torch"])


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("rows.jsonl", ROWS)
    Path("template.jinja").write_text(tiny_models.CHAT_TEMPLATE)
    Path("reward.py").write_text(REWARD)


def one_step(fleet, flags):
    train_in_threads(fleet, f"{ONE_STEP} --out run {flags}")
    return Path("run/latest").resolve()


def tokens_of(folder, text):
    return AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=False)


def prompt_tokens(folder, prompt):
    return tokens_of(folder, f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")


def sft_loss(reference, folder):
    log_probs = [
        torch_log_probs(
            reference,
            prompt_tokens(folder, row["prompt"]),
            [tokens_of(folder, f"{row['completion']}<|im_end|>")],
        )
        for row in ROWS
    ]
    return -torch.cat(log_probs).mean()


def before_its_step(folder, checkpoint):
    """PEFT's model at step 0, and the gradient that the run found. Only `lora_B` has moved."""
    reference, gradient = with_transformers(folder, checkpoint / "adapters"), {}
    for name, weight in reference.named_parameters():
        if "lora_B" in name:
            gradient[name] = -weight.detach().numpy() / LR
            weight.data.zero_()
    return reference, gradient


def assert_is_gradient(ours, reference, loss):
    loss.backward()
    theirs = {
        name: 0 * ours[name] if weight.grad is None else weight.grad.numpy()
        for name, weight in reference.named_parameters()
        if name in ours
    }
    assert relative_error(ours, theirs) < 1e-3


def test_grpo_on_a_mixed_fleet(model):
    checkpoint = one_step(
        model.fleet,
        f"--algo grpo --model {model.hub} --reward reward.py:remainder --prompts-per-step 2 "
        f"--group-size 3 --max-tokens 10 --top-p {TOP_P} --lora-rank 2",
    )
    reference, gradient = before_its_step(model.hub, checkpoint)
    terms = []
    for text, completions, rewards in lines("groups.jsonl"):
        prompt = prompt_tokens(model.hub, text)
        advantages = (rewards - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-4)
        for tokens, advantage in zip(completions, advantages, strict=True):
            logits = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            log_probs = logits.log_softmax(-1)
            sampled = log_probs[range(len(tokens)), tokens]
            likelier = log_probs.exp() * (log_probs > sampled[:, None])
            assert likelier.sum(-1).max() < TOP_P + 1e-3
            terms.append(-advantage * sampled)
    assert len(terms) == 6
    assert_is_gradient(gradient, reference, torch.cat(terms).mean())


def test_lora_under_pipeline_is_then_served_under_mp_and_exported(model, cli):
    base = model.transformers
    flags = "--algo sft --parallel pipeline --batch-size 2 --lora-rank 2 --lora-targets all"
    checkpoint = one_step(model.fleet, f"--model {base} {flags}")
    reference, gradient = before_its_step(base, checkpoint)
    loss = sft_loss(reference, base)
    assert steps("run")[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert_is_gradient(gradient, reference, loss)

    tuned = with_transformers(base, checkpoint / "adapters")
    prompts = [list(range(40, 59)), [90, 80, 70, 60, 50, 40]]
    cases = [(prompt, greedy_reply(tuned, prompt, 4)) for prompt in prompts]
    with serving(checkpoint, ",".join(reversed(model.fleet)), parallel="mp") as client:
        assert client.get("/config")["nodes"][1]["layers"]
        check_replies(client, base, cases, concurrent=True)

    cli.command(f"export {checkpoint} --out fused --dtype fp32 --backend {model.fleet[0]}").ok()
    fused, report = AutoModelForCausalLM.from_pretrained("fused", output_loading_info=True)
    assert not report["missing_keys"]
    assert sft_loss(fused, base).item() == pytest.approx(sft_loss(tuned, base).item(), abs=1e-4)


def test_all_weights_under_fsdp(model):
    flags = "--algo sft --parallel fsdp --batch-size 2 --lora-rank 0"
    checkpoint = one_step(model.fleet, f"--model {model.hub} {flags}")
    reference, after = (
        with_transformers(model.hub),
        dict(with_transformers(checkpoint).state_dict()),
    )
    loss = sft_loss(reference, model.hub)
    assert steps("run")[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    gradient = {
        name: (weight - after[name]).detach().numpy() / LR
        for name, weight in reference.named_parameters()
    }
    assert_is_gradient(gradient, reference, loss)
