"""TRL, PEFT and transformers, to time ours against. Each function gives a record for each step."""

import pkgutil
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers

LORA: dict[str, Any] = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}


class StepTimer(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, device: str) -> None:
        self._device = device
        self.records: list[dict[str, float]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = _now(self._device)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.records.append({"step_seconds": _now(self._device) - self._began})

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if tokens := logs.get("completions/mean_length"):
            self.records[-1]["completion_tokens"] = tokens


def grpo(
    folder: str,
    device: str,
    dtype: str,
    prompts: Sequence[Any],
    reward: str,
    options: Mapping[str, Any],
    tools: list[Callable[..., Any]] | None = None,
) -> list[dict[str, float]]:
    """`reward` is `module:name`, and `options` are GRPOConfig's. The adapter goes to its folder."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    timer = StepTimer(device)
    config = GRPOConfig(
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        model_init_kwargs={"dtype": dtype},
        bf16=dtype == "bfloat16" and device.startswith("cuda"),
        use_cpu=device == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **options,
    )
    trainer = GRPOTrainer(
        folder,
        pkgutil.resolve_name(reward),
        config,
        Dataset.from_list([{"prompt": prompt} for prompt in prompts]),
        peft_config=LoraConfig(**LORA),
        callbacks=[timer],
        tools=tools,
    )
    trainer.train()
    trainer.model.save_pretrained(config.output_dir)
    return timer.records


def sft(
    folder: str,
    device: str,
    dtype: str,
    rows: Sequence[Mapping[str, str]],
    batch_size: int,
    lr: float,
) -> list[dict[str, float]]:
    from peft import LoraConfig, get_peft_model

    model, tokenizer = _load(folder, device, dtype)
    model = get_peft_model(model, LoraConfig(**LORA)).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr, fused=True)
    records = []
    for start in range(0, len(rows), batch_size):
        began = _now(device)
        chats = [
            [
                {"role": "user", "content": row["prompt"]},
                {"role": "assistant", "content": row["completion"]},
            ]
            for row in rows[start : start + batch_size]
        ]
        batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt").to(device)
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        model(**batch, labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        records.append({"step_seconds": _now(device) - began})
    return records


def generate(
    folder: str,
    device: str,
    dtype: str,
    batches: Sequence[Sequence[str]],
    max_tokens: int,
    temperature: float,
) -> list[dict[str, float]]:
    model, tokenizer = _load(folder, device, dtype)
    options = {"do_sample": temperature > 0, "temperature": temperature or None}
    options |= {"max_new_tokens": max_tokens, "pad_token_id": tokenizer.pad_token_id}
    records = []
    for texts in batches:
        began = _now(device)
        batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(device)
        written = model.generate(**batch, **options)[:, batch.input_ids.shape[1] :]
        tokens = int((written != tokenizer.pad_token_id).sum())
        records.append({"tokens": tokens, "step_seconds": _now(device) - began})
    return records


def _load(folder: str, device: str, dtype: str) -> tuple[Any, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return model.to(device), tokenizer


def _now(device: str) -> float:
    """The time at which the device has finished what it was given."""
    torch.zeros(1, device=device).item()
    return time.perf_counter()
