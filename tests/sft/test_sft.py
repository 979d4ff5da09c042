from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import BACKENDS, fleets, needs
from tests.support.language_models import with_transformers
from tests.support.runs import column, lines, steps, write_rows

ROWS = [
    {"prompt": "Short?", "completion": "Yes."},
    {"prompt": "A longer one?", "completion": "No, not at all."},
]
HELD_OUT = [{"prompt": "Another?", "completion": "Perhaps so."}]


def sft(cli, model, flags):
    return cli.command(
        f"train --algo sft --model {model} --dtype fp32 --device cpu --out run {flags}"
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_loss_and_gradient_equal_transformers_on_a_padded_batch(cli, tiny, tmp_path, backend):
    """The pad token is the end token: padding and prompts add no loss, and the real end does."""
    (tmp_path / "data").mkdir()
    write_rows("data/train.jsonl", [*ROWS, {"prompt": "Unanswered?", "completion": " "}])
    write_rows("data/test.jsonl", HELD_OUT)
    flags = f"--data data --task custom --lora-rank 0 --batch-size 2 --steps 1 --backend {backend}"
    assert "no answer are skipped: 1" in sft(cli, tiny("llama"), flags).ok().err

    tokenizer, model = (
        AutoTokenizer.from_pretrained(tiny("llama")),
        with_transformers(tiny("llama")),
    )

    def loss_of(rows):
        prompts = [
            f"<|im_start|>user\n{r['prompt']}<|im_end|>\n<|im_start|>assistant\n" for r in rows
        ]
        texts = [f"{p}{row['completion']}<|im_end|>" for p, row in zip(prompts, rows, strict=True)]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        for row, prompt in zip(labels, prompts, strict=True):
            row[: len(tokenizer.encode(prompt))] = -100
        return model(**batch, labels=labels).loss

    loss = loss_of(ROWS)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    before, step, after = lines("run/metrics.jsonl")
    assert [before["val_loss"], step["loss"]] == pytest.approx(
        [loss_of(HELD_OUT).item(), loss.item()], rel=1e-5
    )
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert after["val_loss"] < before["val_loss"]


@pytest.mark.parametrize("fleet", fleets("mlx,torch,torch"))
def test_a_fleet_repeats_one_process(cli, tiny, fleet):
    flags = "--data posts.jsonl --batch-size 4 --steps 3 --optimizer sgd --lr 0.1"
    sft(cli, tiny("gpt2"), f"{flags} --out alone").ok()
    sft(cli, tiny("gpt2"), f"{flags} --local {fleet}").ok()
    for name in ("loss", "grad_norm"):
        assert column(steps("run"), name) == pytest.approx(column(steps("alone"), name), rel=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("lora", ["--lora-rank 0", "--lora-rank 4 --lora-layers 1"])
def test_a_sharded_model_trains_like_a_whole_one_and_either_resumes_the_other(
    cli, tiny, backend, lora
):
    flags = f"--data posts.jsonl --optimizer sgd --lr 0.1 {lora} --backend torch"
    sft(cli, tiny("llama"), f"{flags} --steps 4 --out whole").ok()
    sft(cli, tiny("llama"), f"{flags} --steps 2 --parallel fsdp --backend {backend}").ok()
    cli.resume("run --steps 3 --parallel diloco --outer-lr 1 --outer-momentum 0").ok()
    cli.resume("run --steps 4 --parallel fsdp").ok()
    for name in ("loss", "grad_norm"):
        assert column(steps("run"), name) == pytest.approx(column(steps("whole"), name), rel=1e-4)
    assert lines("run/metrics.jsonl")[-1] == pytest.approx(lines("whole/metrics.jsonl")[-1], 1e-4)


@needs("peft")
def test_grpo_after_sft_saves_both_stages(cli, tiny):
    sft(cli, tiny("llama"), "--data posts.jsonl --steps 3 --lr 0.01 --out first").ok()
    cli.train("--model first/latest --lr 0 --steps 1").ok()
    tokens = torch.arange(40, 60)[None]
    base, first, second = (
        with_transformers(tiny("llama"), adapter)(tokens).logits
        for adapter in (None, "first/latest/adapters", "run/latest/adapters")
    )
    torch.testing.assert_close(second, first, atol=1e-4, rtol=0)
    assert (first - base).abs().max() > 0.1


def test_long_answers_are_counted_and_missing_ones_explained(cli, tiny):
    assert (
        "lose their end"
        in sft(cli, tiny("llama"), "--data posts.jsonl --max-tokens 3 --dry-run").ok().err
    )
    write_rows("bare.jsonl", [{"prompt": "P"}])
    sft(cli, tiny("llama"), "--data bare.jsonl").fails(2, "sft needs reference answers")


def test_a_checkpoint_that_a_later_stage_builds_on_is_not_pruned(cli, tiny):
    sft(cli, tiny("llama"), "--data posts.jsonl --steps 1 --lora-rank 0 --out first").ok()
    cli.train("--model first/latest --steps 1").ok()
    cli.resume("first --steps 3 --checkpoint-steps 1 --keep-checkpoints 1").ok()
    assert sorted(path.name for path in Path("first").glob("step-*")) == [
        "step-000001",
        "step-000003",
    ]
    cli.command("generate run --prompt Hi").ok()
