"""Every application that trains on text tells the dashboard how many tokens it gets through."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from mlxcluster.cluster import telemetry
from mlxcluster.training import loop
from tests.support.runs import lines, write_rows

ROWS = [
    {"prompt": "Short?", "completion": "Yes."},
    {"prompt": "A longer one?", "completion": "No, not at all."},
]


@pytest.fixture
def shown(monkeypatch):
    """The rates that the dashboard gets, where every step takes one second."""
    rates = []
    clock = SimpleNamespace(perf_counter=itertools.count().__next__, time=loop.time.time)
    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(telemetry, "update", lambda **row: rates.append(row.get("tokens_per_s")))
    return lambda: list(filter(None, rates))


def train(cli, flags):
    cli.command(f"train {flags} --steps 1 --val-examples 0 --backend torch --device cpu").ok()


def test_pretraining_counts_every_token(cli, shown):
    Path("corpus.txt").write_text("Some words. " * 100)
    train(cli, "--algo pretrain --model gpt2-tiny --data corpus.txt --seq-len 16 --batch-size 5")
    assert shown() == [16 * 5]


@pytest.mark.parametrize("parallel", ["dp", "pipeline"])
def test_sft_counts_the_tokens_that_the_model_reads_and_no_padding(cli, tiny, shown, parallel):
    Path("data").mkdir()
    write_rows("data/train.jsonl", ROWS)
    write_rows("data/test.jsonl", [{"prompt": "Another?", "completion": "Perhaps."}])
    train(
        cli, f"--algo sft --model {tiny('llama')} --data data --batch-size 2 --parallel {parallel}"
    )
    read = "<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n{completion}"
    tokenizer = AutoTokenizer.from_pretrained(tiny("llama"))
    assert shown() == [sum(len(tokenizer.encode(read.format(**row))) for row in ROWS)]


def test_grpo_counts_the_tokens_that_it_samples(cli, shown):
    cli.train("--steps 1 --val-examples 0 --backend torch").ok()
    assert shown() == [sum(line["tokens"] for line in lines("run/rollouts.jsonl"))]
