"""A TRL script. Its one change is the import, which was `from trl import ...`.

python from_trl.py
mlxcluster run from_trl.py --local mlx,torch
"""

from datasets import Dataset

from mlxcluster.trl import GRPOConfig, GRPOTrainer, LoraConfig

TOPICS = ["rain", "bread", "trains", "the moon", "bees", "tides", "chess", "glass"]
dataset = Dataset.from_list(
    [{"prompt": [{"role": "user", "content": f"Tell me about {x}."}], "topic": x} for x in TOPICS]
)


def on_topic(completions, topic, log_metric, **kwargs):
    hits = [float(x in chat[0]["content"]) for chat, x in zip(completions, topic, strict=True)]
    log_metric("hit_rate", sum(hits) / len(hits))
    return hits


def brief(completions, trainer_state, **kwargs):
    progress = (trainer_state.global_step + 1) / trainer_state.max_steps
    return [-progress * len(chat[0]["content"]) / 100 for chat in completions]


training_args = GRPOConfig(
    output_dir="brief-answers",
    max_steps=12,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_generations=4,
    max_completion_length=32,
    learning_rate=5e-4,
    reward_weights=[1.0, 0.5],
    scale_rewards="batch",
)
trainer = GRPOTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    reward_funcs=[on_topic, brief],
    args=training_args,
    train_dataset=dataset,
    peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
)
trainer.train()
trainer.save_model(training_args.output_dir)
