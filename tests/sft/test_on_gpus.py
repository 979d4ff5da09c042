"""Whole SFT runs on a GPU's code: their results, their waits, and running out of memory."""

import numpy as np
import pytest
import torch

from mlxcluster.algorithms import Algorithm
from mlxcluster.training.loop import Loop
from scripts.bench.counting import mlx_counts, torch_counts
from tests.support import needs, needs_mlx
from tests.support.backends import AS_GPU
from tests.support.language_models import torch_log_probs, with_transformers
from tests.support.runs import column, steps, train_in_threads, write_rows
from tests.support.tiny_models import END, START

ROWS = [{"prompt": "Post." * (1 + 2 * i), "completion": "Yes." * (6 - i)} for i in range(6)]
LR, CLIP = 0.1, 1.0


@pytest.fixture
def sft(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    write_rows("data/train.jsonl", ROWS)
    write_rows("data/test.jsonl", [{"prompt": "Another?", "completion": "No."}])

    def run(backends, flags=""):
        given = f"--algo sft --model {tiny('llama')} --data data --task custom --dtype fp32"
        sizes = "--batch-size 6 --steps 3 --val-examples 0 --out run"
        train_in_threads(backends, f"{given} {sizes} --optimizer sgd --lr {LR} {flags}")

    return run


def assert_trains_as_transformers(folder, adapter=None):
    """Each step has all the rows."""
    from transformers import AutoTokenizer

    reference, encode = (
        with_transformers(folder, adapter),
        AutoTokenizer.from_pretrained(folder).encode,
    )
    trained = [x for x in reference.parameters() if x.requires_grad]
    optimizer, losses, norms = torch.optim.SGD(trained, LR), [], []
    for _ in range(3):
        log_probs = []
        for row in ROWS:
            prompt = [START, *encode(f"user\n{row['prompt']}"), END, *encode("\n"), START]
            answer = [*encode(row["completion"]), END]
            log_probs.append(torch_log_probs(reference, prompt + encode("assistant\n"), [answer]))
        optimizer.zero_grad()
        (loss := -torch.cat(log_probs).mean()).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, CLIP).item())
        optimizer.step()
    assert column(steps("run"), "loss") == pytest.approx(losses, rel=1e-4)
    assert column(steps("run"), "grad_norm") == pytest.approx(norms, rel=1e-4)
    return reference


@needs("peft")
@pytest.mark.parametrize(
    ("backends", "flags"),
    [
        (["torch-as-gpu"], ""),
        (["torch-as-gpu"], "--grad-accum 2"),
        (["torch-as-gpu"], "--grad-checkpoint"),
        *(
            pytest.param(backends, flags, marks=needs_mlx)
            for backends, flags in [
                (["mlx-as-gpu"], ""),
                (["mlx-as-gpu", "torch"], ""),
                (["mlx-as-gpu", "torch-as-gpu"], "--parallel pipeline"),
                (["mlx-as-gpu", "torch-as-gpu"], "--parallel fsdp --fsdp-stage 1"),
            ]
        ),
    ],
)
def test_lora_trains_and_is_saved_as_with_peft(sft, tiny, backends, flags):
    sft(["torch"], "--steps 1 --lr 0 --out start")
    sft(backends, flags)
    expected = assert_trains_as_transformers(tiny("llama"), "start/latest/adapters")
    saved = with_transformers(tiny("llama"), "run/latest/adapters")
    torch.testing.assert_close(saved.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("backend", AS_GPU)
def test_running_out_of_memory_at_the_wait_does_the_step_again_on_less(
    sft, tiny, backend, monkeypatch, caplog
):
    read, sizes = Algorithm._read, iter([1 << 56, 1, 1 << 56])

    def greedy(*arguments):
        np.zeros(next(sizes, 1))
        return read(*arguments)

    monkeypatch.setattr(Algorithm, "_read", greedy)
    sft([backend], "--lora-rank 0")
    assert "takes 3 sequences at a time" in caplog.text
    assert "takes 1 sequences at a time" in caplog.text
    assert_trains_as_transformers(tiny("llama"))


@pytest.mark.parametrize("backend", AS_GPU)
def test_a_step_waits_once_and_launches_no_more_for_more_rows(sft, backend, monkeypatch):
    advance, taken = Loop._round, []

    def counted(*arguments):
        with mlx_counts(training=True) if "mlx" in backend else torch_counts() as counts:
            leavers = advance(*arguments)
        taken.append(counts)
        return leavers

    monkeypatch.setattr(Loop, "_round", counted)
    for rows in (2, 6):
        write_rows("data/train.jsonl", [row | {"completion": "Yes."} for row in ROWS[:rows]])
        sft([backend], f"--optimizer adamw --steps 2 --batch-size {rows} --out run{rows}")
    _, few, _, more = taken
    assert few.waits == more.waits == 1
    assert few.launches == more.launches > 100
