"""Which model to train, and which part of it."""

from dataclasses import dataclass

from mlxcluster.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """Model."""

    model: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A hub name, a model folder, a checkpoint, or an mlx-lm or PEFT adapter to build on.",
        metavar="NAME",
    )
    lora_rank: int = setting(8, "LoRA's rank; 0 trains all weights.", at_least=0, at_most=4096)
    lora_alpha: float = setting(16.0, "LoRA's update is scaled by alpha / rank.", above=0)
    lora_layers: int | None = setting(
        None, "Put LoRA on only this many of the last blocks, to save memory and time.", at_least=1
    )
    grad_checkpoint: bool = setting(
        False, "Hold one block's activations at a time, for one more forward pass."
    )
