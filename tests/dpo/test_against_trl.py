"""Whole runs take the steps that TRL's trainers take on the same rows, on any fleet."""

import functools
from pathlib import Path

import pytest

from tests.pipelines.parts import weights
from tests.support import needs_mlx
from tests.support.language_models import relative_error
from tests.support.runs import column, steps, train_in_threads, write_rows
from tests.support.tiny_models import TOOL_TEMPLATE

trl = pytest.importorskip("trl")

STEPS, BETA = 3, 0.3
LR = {"sigmoid": 0.01, "ipo": 0.02, "orpo": 0.1}
TEXTS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green, mostly."},
    {"prompt": "The sky is", "chosen": " far above us", "rejected": " low"},
    {"prompt": "Two and two, added up, make", "chosen": " four", "rejected": " five"},
]
IMPLICIT = [{k: row["prompt"] + row[k] for k in ("chosen", "rejected")} for row in TEXTS]
CHATS = [
    {k: [{"role": "user" if k == "prompt" else "assistant", "content": x}] for k, x in row.items()}
    for row in TEXTS
]
LAYOUTS = {"text": TEXTS, "implicit": IMPLICIT, "chats": CHATS}
# It cuts the answers of the last row.
MAX_LENGTH = {"text": 30, "implicit": 30, "chats": 48}
ADAPTER = "start/latest/adapters"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("dpo")


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def train(model, backends, loss, layout, out, flags=""):
    """Each step has all the rows. The template writes nothing after a turn's end, as we train."""
    Path(layout).mkdir(exist_ok=True)
    write_rows(f"{layout}/train.jsonl", LAYOUTS[layout])
    write_rows(f"{layout}/test.jsonl", [])
    Path("template.jinja").write_text(TOOL_TEMPLATE)
    train_in_threads(
        backends,
        f"--algo dpo --model {model} --data {layout} --loss {loss} --beta {BETA} --dtype fp32 "
        f"--chat-template {'template.jinja' if layout == 'chats' else 'none'} --val-examples 0 "
        f"--batch-size {len(TEXTS)} --steps {STEPS} --optimizer sgd --lr {LR[loss]} "
        f"--max-length {MAX_LENGTH[layout]} --max-grad-norm 0 --out {out} {flags}",
    )


@functools.cache
def with_trl(model, loss, layout, adapter):
    """Its metrics at each step, and its tensors before and after. It tokenizes by itself."""
    from datasets import Dataset
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.experimental import orpo

    policy = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    policy.get_input_embeddings().padding_idx = None
    if adapter:
        policy = PeftModel.from_pretrained(policy, adapter, is_trainable=True)
    tokenizer = AutoTokenizer.from_pretrained(model, bos_token=None)
    tokenizer.chat_template = TOOL_TEMPLATE

    def tensors():
        trained = {name: x for name, x in policy.named_parameters() if x.requires_grad}
        return {
            name.replace(".default", ""): x.detach().numpy().copy() for name, x in trained.items()
        }

    options = {"per_device_train_batch_size": len(TEXTS), "max_steps": STEPS, "beta": BETA}
    options |= {"optim": "sgd", "learning_rate": LR[loss], "lr_scheduler_type": "constant"}
    options |= {"max_grad_norm": 1e9, "logging_steps": 1, "save_strategy": "no", "bf16": False}
    options |= {"use_cpu": True, "report_to": "none", "gradient_checkpointing": False}
    options["max_length"] = MAX_LENGTH[layout]
    if loss == "orpo":
        kind, config = orpo.ORPOTrainer, orpo.ORPOConfig("trl", **options)
    else:
        kind, config = trl.DPOTrainer, trl.DPOConfig("trl", loss_type=loss, **options)
    rows, before = Dataset.from_list(LAYOUTS[layout]), tensors()
    trainer = kind(policy, args=config, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    return trainer.state.log_history[:STEPS], before, tensors()


def mixed(*case):
    return pytest.param(*case, marks=needs_mlx)


@pytest.mark.parametrize(
    ("loss", "layout", "backends", "flags"),
    [
        ("sigmoid", "chats", "torch", ""),
        ("sigmoid", "chats", "torch,torch,torch,torch", "--grad-checkpoint"),
        ("sigmoid", "text", "torch-as-gpu", "--lora-rank 0"),
        ("ipo", "implicit", "torch-as-gpu", ""),
        ("orpo", "text", "torch-as-gpu", "--grad-accum 2"),
        mixed("sigmoid", "chats", "mlx-as-gpu", "--grad-accum 3"),
        mixed("sigmoid", "chats", "mlx,torch", "--parallel pipeline"),
        mixed("sigmoid", "text", "torch,mlx", "--lora-rank 0 --parallel pipeline"),
        mixed("sigmoid", "text", "torch,mlx", "--lora-rank 0 --parallel fsdp --fsdp-stage 2"),
        mixed("ipo", "implicit", "mlx-as-gpu,torch", ""),
        mixed("orpo", "text", "mlx-as-gpu,torch", ""),
        mixed("orpo", "text", "mlx,torch", "--parallel pipeline"),
    ],
)
def test_losses_rewards_and_updates_are_trls(tiny, tmp_path, loss, layout, backends, flags):
    model, adapter = tiny("llama"), None if "--lora-rank 0" in flags else ADAPTER
    if not Path(ADAPTER).exists():
        train(model, ["torch"], loss, layout, "start", "--steps 1 --lr 0 --lora-rank 8")
    train(model, backends.split(","), loss, layout, tmp_path, flags)

    theirs, before, after = with_trl(model, loss, layout, adapter)
    names = {"loss": "loss", "grad_norm": "grad_norm", "margin": "rewards/margins"}
    names |= {"chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected"}
    for name, their_name in names.items():
        expected = pytest.approx(column(theirs, their_name), rel=2e-4, abs=2e-5)
        assert column(steps(tmp_path), name) == expected, name
    accuracies = column(theirs, "rewards/accuracies")
    accuracies[0] = accuracies[0] if loss == "orpo" else 0.5  # TRL counts a tie as wrong.
    assert column(steps(tmp_path), "accuracy") == pytest.approx(accuracies)
    ours = weights(tmp_path)
    changes = [{name: x[name] - before[name] for name in after} for x in (ours, after)]
    assert relative_error(*changes) < 1e-3
