"""Whole runs take the steps that TRL's loss gives on the same tokens, on any fleet."""

import pytest
import torch

from applications.distill.loss import reverse_kl
from applications.distill.teacher import Teacher
from mlxcluster.arrays import load_backend
from tests.pipelines.parts import weights
from tests.support import needs_mlx
from tests.support.language_models import relative_error
from tests.support.runs import column, steps, train_in_threads

pytest.importorskip("trl")


def with_trl(student, teacher, adapter, batches):
    """Each step's loss and KL, and the change of the tensors."""
    from datasets import Dataset
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.experimental.iw_opd import IWOPDConfig, IWOPDTrainer

    policy, teacher = (AutoModelForCausalLM.from_pretrained(x) for x in (student, teacher))
    policy.get_input_embeddings().padding_idx = None
    if adapter:
        policy = PeftModel.from_pretrained(policy, adapter, is_trainable=True)
    options = {"iw_opd_gamma": 0, "temperature": 0.8, "use_cpu": True, "bf16": False}
    config = IWOPDConfig("trl", report_to="none", gradient_checkpointing=False, **options)
    rows, tokenizer = Dataset.from_list([{"messages": []}]), AutoTokenizer.from_pretrained(student)
    trainer = IWOPDTrainer(policy, policy, config, train_dataset=rows, processing_class=tokenizer)
    trainer.teacher_model = teacher  # It would refuse a padded embedding.
    trained = {
        k.replace(".default", ""): x for k, x in policy.named_parameters() if x.requires_grad
    }
    before = {name: x.detach().numpy().copy() for name, x in trained.items()}
    optimizer, losses, kls = torch.optim.SGD(trained.values(), lr=0.05), [], []
    for samples in batches:
        width = max(len(prompt + completion) for prompt, completion in samples)

        def padded(rows, fill, width=width):
            return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows])

        inputs = {
            "input_ids": padded((p + c for p, c in samples), 0),
            "attention_mask": padded(([1] * len(p + c) for p, c in samples), 0),
            "labels": padded(((-100,) * len(p) + c for p, c in samples), -100),
        }
        optimizer.zero_grad()
        (loss := trainer.compute_loss(policy.train(), inputs)).backward()
        optimizer.step()
        losses.append(loss.item())
        kls.append(-trainer._metrics["train"]["iw_opd/mean_advantage"][-1])
    return losses, kls, before, {k: x.detach().numpy() - before[k] for k, x in trained.items()}


def mixed(*case):
    return pytest.param(*case, marks=needs_mlx)


@pytest.mark.parametrize(
    ("backends", "more"),
    [
        ("torch-as-gpu", ""),
        ("torch,torch,torch", "--lora-rank 0 --teacher-on 0"),
        mixed("mlx-as-gpu,torch", "--micro-batch 2"),
        mixed("mlx,torch", "--parallel pipeline"),
        mixed("torch,mlx,torch,mlx", "--teacher-on 1,2"),
    ],
)
def test_the_loss_the_kl_and_the_updates_are_trls(
    tiny, teacher, flags, monkeypatch, backends, more
):
    adapter = None if "--lora-rank 0" in more else "start/latest/adapters"
    if adapter:
        train_in_threads(["torch"], f"{flags} --steps 1 --lr 0 --val-examples 0 --out start")
    batches, score = {}, Teacher.score

    def noted(self, samples):
        batches[tuple(samples)] = None
        return score(self, samples)

    monkeypatch.setattr(Teacher, "score", noted)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    train_in_threads(backends.split(","), f"{flags} {more} --val-examples 0 --out run")

    losses, kls, before, change = with_trl(tiny("llama"), teacher, adapter, batches)
    assert column(steps("run"), "loss") == pytest.approx(losses, rel=2e-4)
    assert column(steps("run"), "kl") == pytest.approx(kls, rel=2e-4)
    ours = weights("run")
    assert relative_error({name: ours[name] - before[name] for name in change}, change) < 1e-3


def test_the_expected_gradient_is_that_of_the_kl_over_the_whole_vocabulary():
    """Which is the default loss of TRL's DistillationTrainer."""
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    ours, theirs = torch.randn(2, 1, 1, 9, generator=torch.Generator().manual_seed(0))
    ours, head = ours.clone().requires_grad_(), torch.eye(9)
    exact, *_ = _chunked_divergence_loss(ours, theirs, head, head, torch.ones(1, 1), beta=1.0)

    xp, expected = load_backend("torch", "cpu"), 0
    for student, teacher in zip(*(x.flatten().log_softmax(0) for x in (ours, theirs)), strict=True):
        loss = reverse_kl(xp, student[None], {"teacher_log_probs": teacher[None]})["loss"]
        expected += student.exp().detach() * loss
    torch.testing.assert_close(*(torch.autograd.grad(x, ours) for x in (expected, exact)))
