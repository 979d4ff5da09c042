"""A TRL script runs once its import is changed, and trains what it trained in TRL."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset
from safetensors.numpy import load_file
from transformers import AutoTokenizer

import mlxcluster.trl as ported
from mlxcluster import ClusterError
from tests.support import ROOT
from tests.support.language_models import relative_error
from tests.support.matrices import by_default_only
from tests.support.runs import column, lines, read, steps

CHAT = [{"role": "user", "content": "Why?"}]
REPLY = [{"role": "assistant", "content": "Just so."}]
# Nothing follows the end token, where TRL would train on and we do not.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


@pytest.fixture(autouse=True)
def own_home(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("MLXCLUSTER_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def test_the_example(tiny):
    script = (ROOT / "scripts/examples/from_trl.py").read_text()
    docs = (ROOT / "docs/trl.md").read_text("utf-8")
    assert script[script.index("training_args = ") :] in docs
    script = script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny("llama").as_posix())
    Path("own.py").write_text(script.replace("max_steps=12", "max_steps=4").replace("=32", "=6"))
    trainer = runpy.run_path("own.py", run_name="__main__")["trainer"]

    rollouts, metrics = lines("brief-answers/rollouts.jsonl"), steps("brief-answers")
    assert len({line["prompt"][0]["content"] for line in rollouts}) == 8, "no row is held out"
    for line in rollouts:
        expected = -line["step"] / 4 * len(line["completion"]) / 100
        assert line["reward"] == pytest.approx(line["rewards"]["on_topic"] + expected / 2)
    assert column(metrics, "hit_rate") == column(metrics, "reward_on_topic")
    assert column(metrics, "lr") == pytest.approx([5e-4, 3.75e-4, 2.5e-4, 1.25e-4])
    rewards = np.reshape(column(rollouts, "reward"), (4, 2, 4))
    spread = rewards.std((1, 2), ddof=1, keepdims=True) + 1e-4
    expected = (rewards - rewards.mean(2, keepdims=True)) / spread
    np.testing.assert_allclose(column(rollouts, "advantage"), expected.ravel(), atol=1e-9)
    assert trainer.state.log_history == metrics
    assert Path("brief-answers/adapter_model.safetensors").is_file()

    # As if it had run on a fleet, whose ranks could not import a script that has no main guard.
    manifest = read(path := Path("brief-answers/latest/manifest.json"))
    manifest["settings"]["local"] = "2"
    path.write_text(json.dumps(manifest))
    trainer.settings["steps"] = 5
    trainer.train(resume_from_checkpoint=True)
    assert column(steps("brief-answers"), "world_size") == [1] * 5


LAYOUTS = {
    "chats": [{"messages": CHAT + REPLY}, {"messages": CHAT + REPLY + CHAT + REPLY}],
    "chat completions": [{"prompt": CHAT, "completion": REPLY}] * 2,
    "plain": [{"prompt": "It is", "completion": " blue."}, {"prompt": "A", "completion": " b"}],
    "text": [{"text": "One text.", "id": 1}, {"text": "<|im_start|>Another", "id": 2}],
}
# It cuts an answer.
MAX_LENGTH = {"chats": 56, "chat completions": 26, "plain": 8, "text": 9}


@pytest.mark.parametrize("layout", by_default_only(["chats", "plain"], LAYOUTS))
def test_one_sft_script_gives_the_same_weights_under_both_imports(tiny, layout):
    def script(library, out):
        args = library.SFTConfig(
            out,
            num_train_epochs=3,
            max_length=MAX_LENGTH[layout],
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            learning_rate=1e-3,
            adam_beta1=0.5,
            adam_beta2=0.8,
            adam_epsilon=1e-3,
            gradient_checkpointing=False,
            bf16=False,
            use_cpu=True,
            report_to="none",
        )
        data = Dataset.from_list(LAYOUTS[layout])
        trainer = library.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer)
        trainer.train()
        trainer.save_model(f"{out}-final")
        trained = load_file(f"{out}-final/model.safetensors")
        return {name: x - initial[name] for name, x in trained.items()}

    # With a pad token in its config, torch would leave that token's embedding untrained.
    model = str(shutil.copytree(tiny("llama"), "model"))
    Path("model/config.json").write_text(
        json.dumps(read("model/config.json") | {"pad_token_id": None})
    )
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = TEMPLATE
    initial = load_file(f"{model}/model.safetensors")
    theirs = script(pytest.importorskip("trl"), "theirs")
    assert relative_error(script(ported, "ours"), theirs) < 1e-3


def grpo(tiny, prompt=CHAT, peft_config=None, columns=(), **values):
    rows, args = [{"prompt": prompt, **dict(columns)}] * 40, ported.GRPOConfig(**values)
    return ported.GRPOTrainer(tiny("llama"), len, args, rows, peft_config=peft_config).settings


def test_the_defaults_are_trls():
    trl = pytest.importorskip("trl")
    for ours in (ported.GRPOConfig, ported.SFTConfig, ported.DPOConfig, ported.DistillationConfig):
        theirs = getattr(trl, ours.__name__)
        assert {name: getattr(theirs, name) or 0 for name in ours.DEFAULTS} == ours.DEFAULTS


def test_values_that_need_converting(tiny, caplog):
    from peft import LoraConfig

    settings = grpo(
        tiny,
        "Plain text",
        LoraConfig(r=4, task_type="CAUSAL_LM", lora_dropout=0.1),
        max_steps=20,
        num_iterations=2,
        warmup_steps=0.1,
        gradient_accumulation_steps=4,
        save_strategy="epoch",
        eval_strategy="steps",
        eval_steps=0.25,
        disable_dropout=True,
        scale_rewards=False,
        model_init_kwargs={"dtype": "bfloat16"},
        push_to_hub=False,
        use_vllm=True,
        local="mlx,torch",
    )
    expected = {"steps": 10, "updates_per_batch": 2, "warmup_ratio": 0.1, "prompts_per_step": 4}
    expected |= {"checkpoint_steps": 10, "scale_rewards": "none", "dtype": "bf16", "lora_rank": 4}
    expected |= {"lora_alpha": 8, "lora_targets": ["q_proj", "v_proj"], "local": "mlx,torch"}
    expected |= {"chat_template": "none", "clip_high": 0.2, "val_steps": 3}
    assert {name: settings[name] for name in expected} == expected
    assert "No effect: use_vllm." in caplog.text
    assert grpo(tiny, peft_config=ported.LoraConfig(inference_mode=False, lora_dropout=0.0))


def test_max_length_is_obeyed_and_packing_is_refused():
    lengths = {1024: {}, None: {"max_length": None}, 2048: {"max_seq_length": 2048}}
    for expected, given in lengths.items():
        assert ported.SFTConfig(**given).settings(1).get("max_length") == expected
    with pytest.raises(ClusterError, match=r"(?s)2 changes.*packing is TRL's.*keeps a row's start"):
        ported.SFTConfig(packing=True, truncation_mode="keep_end").settings(1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"delta": 2, "fsdp": "full_shard", "betta": 1}, "(?s)3 changes.*delta.*parallel.*betta"),
        ({"peft_config": ported.LoraConfig(use_dora=True)}, "use_dora is TRL's. It is not supp"),
        ({"peft_config": ported.LoraConfig(lora_dropout=0.1)}, "no dropout, so set it to 0"),
        ({"shuffle_dataset": False, "data_seed": 1}, "(?s)always shuffled.*data_seed is seed"),
        ({"max_completion_length": None}, "to a number"),
        ({"load_best_model_at_end": True}, "needs an eval_dataset"),
        ({"columns": {"image": "cat.png"}}, "has the column image"),
        ({"per_device_train_batch_size": 4}, "4 completions do not divide"),
        ({"steps_per_generation": 4}, "every update uses all"),
        ({"reward_weights": [1, 2]}, "as many reward_weights"),
        ({"prompt": CHAT + REPLY}, "not continued"),
        ({"prompt": "<|im_start|>user"}, "its list of messages"),
    ],
)
def test_what_would_train_otherwise_is_refused(tiny, given, message):
    with pytest.raises(ClusterError, match=message):
        grpo(tiny, **given)
