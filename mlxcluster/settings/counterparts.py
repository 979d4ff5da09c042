"""TRL's and mlx-lm's names for the settings of `mlxcluster train`.

This one table answers an unknown flag, keyword or key, translates the configs of `mlxcluster.trl`,
and is written out as docs/counterparts.md. A name that we spell and mean alike needs no row.
"""

from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

TRL, MLX_LM = "TRL", "mlx-lm"


@dataclass(frozen=True)
class Counterpart:
    theirs: str  # Names, or patterns with *, with spaces between them.
    ours: str = ""  # Empty if we have no such setting.
    note: str = ""  # Any difference of meaning.
    algo: str = ""  # By default every one that has `ours`.
    same_value: bool = False  # Whether ours takes their value in spite of the note.
    # With no setting of ours: the values that ask for nothing. By default False, 0 and empty.
    off: tuple[Any, ...] = ()
    # With no setting of ours: whether it changes no result, so that a script may run without it.
    is_optional: bool = False

    @property
    def takes_their_value(self) -> bool:
        return self.same_value or not self.note

    def is_named(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.theirs.split())


def _optional(theirs: str, note: str) -> Counterpart:
    return Counterpart(theirs, note=note, is_optional=True)


_WHOLE_BATCH = "It counts the {} of a whole step, over all ranks: {}."
_TRL_BATCH = "per_device_train_batch_size x gradient_accumulation_steps x processes"
_LORA = "The default is LoRA of rank 8, and 0 trains all weights."

_TRL = [
    Counterpart("model_name_or_path", "model"),
    Counterpart("train_dataset dataset_name", "data", "A lone table is split 80/10/10."),
    Counterpart("eval_dataset", "data", "As its split validation."),
    Counterpart("dataset_config", "data", "After a colon, as in openai/gsm8k:main."),
    Counterpart("dataset_train_split", "train_split"),
    Counterpart("dataset_test_split", "validation_split"),
    Counterpart("dataset_text_field", "text_column"),
    Counterpart(
        "chat_template_path processing_class",
        "chat_template",
        "It takes a Jinja file.",
        same_value=True,
    ),
    Counterpart("chat_template_kwargs", "chat_template_kwargs", "A file has it as JSON in quotes."),
    Counterpart("output_dir", "out"),
    Counterpart("resume_from_checkpoint", "resume_checkpoint"),
    Counterpart("max_steps", "steps"),
    Counterpart("data_seed", "seed", "That one seed also decides the data order."),
    Counterpart("num_train_epochs", "epochs"),
    Counterpart(
        "per_device_train_batch_size gradient_accumulation_steps generation_batch_size",
        "prompts_per_step",
        _WHOLE_BATCH.format("prompts", f"{_TRL_BATCH} / num_generations"),
    ),
    Counterpart(
        "per_device_train_batch_size gradient_accumulation_steps",
        "batch_size",
        _WHOLE_BATCH.format("examples", _TRL_BATCH),
    ),
    Counterpart("learning_rate", "lr"),
    Counterpart(
        "lr_scheduler_type",
        "lr_schedule",
        "The default is constant, and TRL's linear.",
        same_value=True,
    ),
    Counterpart(
        "warmup_steps",
        "warmup_steps",
        "A fraction is warmup_ratio. The first of N steps has 1/N of the rate, and in TRL 0.",
    ),
    Counterpart("optim", "optimizer", "It is adamw or sgd, with moments in fp32."),
    Counterpart("adam_epsilon", "adam_eps"),
    Counterpart("weight_decay", "weight_decay", "It also decays biases and norms, if they train."),
    Counterpart("bf16 fp16 torch_dtype", "dtype", "It is auto, fp32 or bf16."),
    Counterpart("dtype", "dtype", "float32 is fp32, and bfloat16 is bf16."),
    Counterpart("use_cpu", "device", "Set it to cpu."),
    Counterpart("gradient_checkpointing activation_checkpointing", "grad_checkpoint"),
    Counterpart("eval_steps eval_strategy", "val_steps", "With 0, only at the start and the end."),
    Counterpart("save_steps save_strategy", "checkpoint_steps", "With 0, only at the end."),
    Counterpart("save_total_limit", "keep_checkpoints"),
    Counterpart(
        "load_best_model_at_end", "keep_best", "It keeps that step as best/.", same_value=True
    ),
    Counterpart("report_to", "wandb", "It is true or false. Metrics also go to metrics.jsonl."),
    Counterpart("project", "wandb_project"),
    Counterpart("peft_config use_peft", "lora_rank", _LORA),
    Counterpart("lora_r", "lora_rank"),
    Counterpart("layers_to_transform", "lora_layers", "It counts the last blocks."),
    Counterpart("lora_target_modules", "lora_targets", "The default is all-linear."),
    Counterpart("*target_parameters", "lora_targets", "A mixture's are named experts."),
    Counterpart(
        "load_in_4bit load_in_8bit quantization_config bnb_4bit_* use_bnb_nested_quant",
        "quantize",
        "It is 4 or 8, in MLX's format rather than bitsandbytes'.",
    ),
    Counterpart(
        "fsdp fsdp_config deepspeed parallelism_config",
        "parallel",
        "By default a model that does not fit is split by itself.",
    ),
    Counterpart("reward_funcs reward_model_name_or_path", "reward"),
    Counterpart("reward_weights", "reward", "Each has its own weight, as in length:0.5."),
    Counterpart("num_generations", "group_size"),
    Counterpart("max_completion_length", "max_tokens"),
    Counterpart(
        "max_length max_seq_length",
        "max_length",
        "By default rows are whole, and TRL cuts them at 1024.",
        same_value=True,
    ),
    Counterpart("truncation_mode", note="max_length keeps a row's start.", off=("keep_start",)),
    Counterpart("tools environment_factory max_tool_calling_iterations", algo="distill"),
    Counterpart("teacher_model teacher_model_name_or_path", "teacher"),
    Counterpart("beta", note="The loss is the reverse KL, as with 1.", algo="distill", off=(1,)),
    Counterpart(
        "top_p repetition_penalty",
        note="The loss needs samples of the student's whole distribution.",
        algo="distill",
        off=(1,),
    ),
    Counterpart(
        "top_k min_p",
        note="The loss needs samples of the student's whole distribution.",
        algo="distill",
    ),
    Counterpart(
        "max_prompt_length",
        "max_prompt_tokens",
        "A longer prompt loses its middle.",
        same_value=True,
    ),
    Counterpart("beta", "kl_beta"),
    Counterpart("epsilon", "clip"),
    Counterpart(
        "epsilon_high",
        "clip_high",
        "For cispo the default is 5, and TRL's is epsilon.",
        same_value=True,
    ),
    Counterpart(
        "loss_type", "loss", "It is dapo, grpo, dr_grpo or cispo.", algo="grpo", same_value=True
    ),
    Counterpart(
        "num_iterations",
        "updates_per_batch",
        "A step holds all those updates, where TRL counts each as a step.",
        same_value=True,
    ),
    Counterpart("scale_rewards", "scale_rewards", "True is group, and false is none."),
    Counterpart("mask_truncated_completions", "mask_truncated"),
    Counterpart(
        "assistant_only_loss completion_only_loss",
        "train_on",
        "By default only the assistant's turns are trained. TRL's default for chats is all.",
    ),
    Counterpart("loss_type", note="SFT's loss is nll.", algo="sft", off=("nll", "chunked_nll")),
    Counterpart(
        "loss_type",
        "loss",
        "It is one of sigmoid, ipo and orpo, which is TRL's ORPOTrainer.",
        algo="dpo",
        same_value=True,
    ),
    Counterpart("ref_model", note="The reference is the model as it was at step 0."),
    Counterpart("f_divergence_type", off=("reverse_kl",)),
    Counterpart("f_alpha_divergence_coef discopop_tau", off=(0.5, 0.05)),
    Counterpart("loss_weights label_smoothing use_weighting is_encoder_decoder"),
    Counterpart("ld_alpha off_policy_mask_threshold", off=(None,)),
    _optional("precompute_ref_*", "A rank scores the reference once for each pair."),
    Counterpart("steps_per_generation", note="Every update uses all of a step's completions."),
    Counterpart("multi_objective_aggregation", off=("sum_then_normalize",)),
    Counterpart("top_entropy_quantile", off=(1,)),
    Counterpart("use_bias_correction_kl", note="The KL is always corrected.", off=(True,)),
    Counterpart(
        "delta sapo_* vespo_* entropy_* use_adaptive_entropy "
        "sync_ref_model ref_model_* router_aux_loss_coef label_smoothing_factor neftune_* "
        "generation_kwargs vllm_structured_outputs_regex lr_scheduler_kwargs optim_* optimizer_* "
        "optimizers use_rslora use_dora *modules_to_save eos_token dataset_kwargs callbacks "
        "data_collator compute_* preprocess_logits_for_metrics rollout_func ignore_data_skip "
        "cast_lm_head_to_fp32 generate_during_eval"
    ),
    Counterpart("inference_mode lora_bias exclude_modules *_pattern"),
    Counterpart("bias", note="LoRA trains no bias.", off=("none",)),
    Counterpart("init_lora_weights", off=(True,)),
    Counterpart("lora_dropout", note="There is no dropout, so set it to 0."),
    Counterpart(
        "packing eval_packing",
        note="A batch counts rows, which are packed by themselves. For steps of as many tokens, "
        "multiply the batch size by the rows that fit in max_length.",
    ),
    Counterpart("shuffle_dataset", note="Rows are always shuffled.", off=(True,)),
    Counterpart("train_sampling_strategy", note="Rows are always shuffled.", off=("random",)),
    Counterpart("dataloader_drop_last", note="A last batch is filled from the next epoch."),
    Counterpart(
        "num_generations_eval", note="Validation samples one completion of each prompt.", off=(1,)
    ),
    Counterpart("environment_factory", "environment", "mlxcluster.train also takes TRL's name."),
    Counterpart("formatting_func", "prompt_template", "Or map it over the rows first."),
    Counterpart(
        "*model_init_kwargs *model_revision revision",
        note="For another revision, download it to a folder.",
    ),
    Counterpart(
        "push_to_hub hub_* log_completions_hub_repo",
        note="Upload what mlxcluster export writes.",
    ),
    Counterpart(
        "metric_for_best_model greater_is_better",
        note="The best step is by val_reward, or else val_accuracy, val_loss or val_kl.",
    ),
    _optional("packing_strategy padding_* pad_*", "Micro-batches are packed by themselves."),
    _optional("disable_dropout", "There is no dropout."),
    _optional("trust_remote_code", "A model's own code is never run."),
    _optional(
        "use_vllm vllm_* use_transformers_* transformers_* cache_implementation ds3_*",
        "Every rank samples with the weights that it trains.",
    ),
    _optional(
        "logging_* log_* num_completions_to_print run_name disable_tqdm trackio_* include_* "
        "skip_memory_metrics debug",
        "Every step is logged to metrics.jsonl, and every completion to rollouts.jsonl.",
    ),
    _optional(
        "per_device_eval_batch_size eval_* batch_eval_metrics prediction_loss_only *_full_eval "
        "do_* save_on* enable_jit_checkpoint restore_callback_* dataloader_* dataset_num_proc "
        "dataset_streaming remove_unused_columns label_names ddp_* local_rank accelerator_config "
        "average_tokens_across_devices ignore_bias_buffers auto_find_batch_size torch_* tf32 "
        "*liger_kernel* use_cache attn_implementation *_checkpointing_kwargs activation_offloading "
        "full_determinism lora_task_type fan_in_fan_out reward_processing_classes device_map "
        "length_column_name",
        "It is not needed.",
    ),
]

_MLX_LM = [
    Counterpart("train", "algo", "mlx-lm's fine-tuning is sft."),
    Counterpart("hf_dataset", "data", "It takes a hub name too."),
    Counterpart("iters", "steps", "mlx-lm counts each of grad_accumulation_steps as one."),
    Counterpart(
        "grad_accumulation_steps",
        "batch_size",
        _WHOLE_BATCH.format("examples", "batch_size x grad_accumulation_steps"),
    ),
    Counterpart("learning_rate", "lr"),
    Counterpart(
        "lr_schedule",
        "lr_schedule",
        "It is constant, linear or cosine, with lr and warmup_steps beside it.",
    ),
    Counterpart("optimizer", "optimizer", "adam is adamw, whose weight_decay is 0 by default."),
    Counterpart("optimizer_config", "adam_beta1", "Also adam_beta2, adam_eps and weight_decay."),
    Counterpart("fine_tune_type", "lora_rank", f"{_LORA} There is no DoRA."),
    Counterpart("num_layers", "lora_layers", "The default is all, and mlx-lm's 16."),
    Counterpart(
        "lora_parameters",
        "lora_rank",
        "Its scale x rank is lora_alpha, and its keys are lora_targets. There is no dropout.",
    ),
    Counterpart("mask_prompt", "train_on", "True is last, and false is all."),
    Counterpart("val_batches", "val_examples", "It counts examples."),
    Counterpart("steps_per_eval", "val_steps"),
    Counterpart("save_every", "checkpoint_steps"),
    Counterpart("adapter_path", "out", "The adapter is in its latest/adapters."),
    Counterpart("resume_adapter_file", "model", "It takes the adapter's folder, to build on."),
    Counterpart("report_to", "wandb", "It is true or false."),
    Counterpart("project_name", "wandb_project"),
    Counterpart("test test_batches", note="Testing is mlxcluster eval."),
    Counterpart("max_seq_length", "max_length"),
    _optional("trust_remote_code", "A model's own code is never run."),
    _optional("steps_per_report clear_cache_threshold", "It is not needed."),
]

COUNTERPARTS = {TRL: _TRL, MLX_LM: _MLX_LM}


def counterpart(library: str, name: str, algo: str, known: Collection[str]) -> Counterpart | None:
    """The first row for a name, preferring those whose setting is among the algo's `known`."""
    rows = [row for row in COUNTERPARTS[library] if row.is_named(name) and row.algo in ("", algo)]
    rows = [row for row in rows if row.algo] or rows
    named = [row for row in rows if row.ours] or rows
    return next((row for row in named if row.ours in known), named[0] if named else None)
