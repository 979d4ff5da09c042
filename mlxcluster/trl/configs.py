"""TRL's configs, with TRL's defaults, and their translation to our settings.

A value that needs arithmetic is converted here. The others go by `settings/counterparts.py`.
"""

import logging
import math
from types import SimpleNamespace
from typing import Any, ClassVar

from mlxcluster.cli.unknown_names import OF_THE_COMMAND, Names, refuse
from mlxcluster.errors import InputError
from mlxcluster.settings.counterparts import TRL, counterpart

log = logging.getLogger(__name__)

Values = dict[str, Any]

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "auto", "auto": "auto"}
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit")


class Config(SimpleNamespace):
    """It also takes our own settings, such as `local`, which win over TRL's."""

    ALGO: ClassVar[str]
    DEFAULTS: ClassVar[Values] = {
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 1,
        "num_train_epochs": 3.0,
        "max_steps": -1,
        "lr_scheduler_type": "linear",
        "warmup_steps": 0,
        "save_steps": 500,
        "save_total_limit": 0,
        "seed": 42,
    }

    def __init__(self, output_dir: Any = None, **values: Any) -> None:
        super().__init__(output_dir=output_dir or "trainer_output", **self.DEFAULTS | values)

    def settings(self, examples: int) -> Values:
        """The keywords of `mlxcluster.train`, for so many training examples."""
        given = vars(self)
        if given.get("max_completion_length", 0) is None:
            raise InputError(f"{type(self).__name__}: set max_completion_length to a number.")
        theirs = self.DEFAULTS | {name: x for name, x in given.items() if x is not None}
        if given.get("max_length", 0) is None or "max_seq_length" in theirs:
            theirs.pop("max_length", None)
        ours: Values = {"algo": self.ALGO} | self._convert(theirs)
        per_step = ours.get("prompts_per_step") or ours["batch_size"]
        ours |= _steps(theirs, math.ceil(examples / per_step))
        ours |= self._rename(theirs)
        if "steps" in ours:
            del ours["epochs"]
        return ours

    def _convert(self, theirs: Values) -> Values:
        """It removes from `theirs` what it has converted."""
        ours = self._batch(theirs) | _precision(theirs) | _lora(theirs) | _run(theirs)
        if theirs.pop("disable_dropout", False):  # In TRL that is also LoRA's.
            theirs.pop("lora_dropout", None)
        if theirs.get("data_seed") == theirs["seed"]:
            del theirs["data_seed"]
        return ours

    def _batch(self, theirs: Values) -> Values:
        return {"batch_size": _batch_size(theirs)}

    def _rename(self, theirs: Values) -> Values:
        names, renamed, own, problems = Names(self.ALGO), {}, {}, []
        known = [*names.known, *OF_THE_COMMAND]
        ignored: dict[str, list[str]] = {}  # By the reason.
        for name, value in theirs.items():
            row = counterpart(TRL, name, self.ALGO, known)
            if name in known:
                own[name] = value
            elif row and row.ours in known and row.takes_their_value:
                renamed[row.ours] = value
            elif row and row.is_optional:
                ignored.setdefault(row.note, []).append(name)
            elif not row or (value not in row.off if row.off else value):
                problems.append(names.answer(name, name, str))
        refuse(type(self).__name__, problems)
        for reason, some in ignored.items():
            log.warning(f"No effect: {', '.join(some)}. {reason}")
        return renamed | own


class SFTConfig(Config):
    ALGO = "sft"
    DEFAULTS: ClassVar[Values] = Config.DEFAULTS | {"learning_rate": 2e-5, "max_length": 1024}

    def _convert(self, theirs: Values) -> Values:
        theirs.pop("shuffle_dataset", None)  # TRL's sampler shuffles either way.
        if theirs.get("metric_for_best_model") in ("loss", "eval_loss"):
            del theirs["metric_for_best_model"]
        return super()._convert(theirs)


class DPOConfig(Config):
    ALGO = "dpo"
    DEFAULTS: ClassVar[Values] = Config.DEFAULTS | {
        "learning_rate": 1e-6,
        "max_length": 1024,
        "disable_dropout": True,
    }

    def _convert(self, theirs: Values) -> Values:
        if isinstance(losses := theirs.get("loss_type"), list | tuple):
            theirs["loss_type"] = ",".join(losses)  # The setting refuses several.
        return super()._convert(theirs)


class ORPOConfig(DPOConfig):
    DEFAULTS: ClassVar[Values] = DPOConfig.DEFAULTS | {"loss": "orpo"}


class DistillationConfig(Config):
    ALGO = "distill"
    DEFAULTS: ClassVar[Values] = Config.DEFAULTS | {
        "learning_rate": 1e-6,
        "max_completion_length": 512,
    }

    def _batch(self, theirs: Values) -> Values:
        return {"prompts_per_step": _batch_size(theirs), "group_size": 1}


class GRPOConfig(Config):
    ALGO = "grpo"
    DEFAULTS: ClassVar[Values] = Config.DEFAULTS | {
        "learning_rate": 1e-6,
        "num_generations": 8,
        "max_completion_length": 512,
        "epsilon": 0.2,
    }

    def _convert(self, theirs: Values) -> Values:
        theirs.setdefault("epsilon_high", theirs["epsilon"])
        if isinstance(scale := theirs.get("scale_rewards"), bool):
            theirs["scale_rewards"] = "group" if scale else "none"
        return super()._convert(theirs)

    def _batch(self, theirs: Values) -> Values:
        micro_batch, group_size = theirs["per_device_train_batch_size"], theirs["num_generations"]
        completions = _batch_size(theirs)
        sampled = micro_batch * theirs.pop("steps_per_generation", 0) or completions
        if theirs.pop("generation_batch_size", sampled) != completions:
            raise InputError(
                "GRPOConfig: every update uses all of a step's completions here. Remove "
                "steps_per_generation and generation_batch_size, and to reuse completions set "
                "num_iterations."
            )
        if group_size < 1 or completions % group_size:
            raise InputError(
                f"GRPOConfig: a step's {completions} completions do not divide into groups of "
                f"num_generations={group_size}. The whole fleet counts as one device, so multiply "
                "gradient_accumulation_steps by the processes that TRL had."
            )
        return {"prompts_per_step": completions // group_size, "micro_batch": micro_batch}


class LoraConfig(SimpleNamespace):
    """In place of PEFT's, which is taken too but needs torch."""

    def __init__(self, *, r: int = 8, lora_alpha: float = 8, **values: Any) -> None:
        super().__init__(r=r, lora_alpha=lora_alpha, **values)


def _batch_size(theirs: Values) -> int:
    size = theirs.pop("per_device_train_batch_size") * theirs.pop("gradient_accumulation_steps")
    if size < 1:
        raise InputError("per_device_train_batch_size and its accumulation must be at least 1.")
    return size


def _steps(theirs: Values, per_epoch: int) -> Values:
    """TRL counts updates, and a step of ours holds `num_iterations` of those."""
    per_step, total = theirs.get("num_iterations") or 1, theirs.pop("max_steps")
    ours: Values = {"steps": math.ceil(total / per_step)} if total > 0 else {}
    all_steps = ours.get("steps") or math.ceil(theirs["num_train_epochs"] * per_epoch)

    def steps(updates: float) -> int:
        """Below 1, they are a share of the run."""
        return math.ceil(updates * all_steps if 0 < updates < 1 else updates / per_step)

    if warmup := theirs.pop("warmup_steps"):
        ours |= {"warmup_ratio": warmup} if warmup < 1 else {"warmup_steps": steps(warmup)}
    if theirs["lr_scheduler_type"] == "constant_with_warmup":
        theirs["lr_scheduler_type"] = "constant"
    elif theirs["lr_scheduler_type"] == "constant":  # transformers' has no warm-up.
        ours = {name: x for name, x in ours.items() if name == "steps"}
        theirs.pop("warmup_ratio", None)
    periods = {
        "checkpoint_steps": (theirs.pop("save_strategy", "steps"), theirs.pop("save_steps")),
        "val_steps": (
            theirs.pop("eval_strategy", "no"),
            theirs.pop("eval_steps", theirs.get("logging_steps", 10)),
        ),
    }
    for name, (strategy, period) in periods.items():
        ours[name] = steps(period) if strategy == "steps" else per_epoch * (strategy != "no")
    return ours


def _precision(theirs: Values) -> Values:
    ours: Values = {}
    loading = dict(theirs.pop("model_init_kwargs", {}))
    for name in ("dtype", "torch_dtype"):
        if dtype := str(loading.pop(name, "")).removeprefix("torch."):
            ours["dtype"] = _DTYPES.get(dtype, dtype)
    theirs |= loading
    bf16, fp16 = theirs.pop("bf16", None), theirs.pop("fp16", None)
    if bf16 or fp16:
        ours["dtype"] = "bf16" if bf16 else "auto"
    elif bf16 is False:
        ours.setdefault("dtype", "fp32")
    quantization = theirs.pop("quantization_config", None)
    for bits in (4, 8):
        if getattr(quantization, f"load_in_{bits}bit", False):
            ours["quantize"] = bits
    if quantization and "quantize" not in ours:
        theirs["quantization_config"] = quantization
    return ours


def _lora(theirs: Values) -> Values:
    config = theirs.pop("peft_config", None)
    if config is None:
        return {"lora_rank": 0}
    if not type(config).__name__.endswith("LoraConfig"):
        raise InputError(f"peft_config must be a LoraConfig, not a {type(config).__name__}.")
    usual = vars(type(config)()) | {"bias": "none", "task_type": vars(config).get("task_type")}
    changed = {name: x for name, x in vars(config).items() if x != usual.get(name)}
    targets = changed.pop("target_modules", ["q_proj", "v_proj"])  # PEFT's for most models.
    theirs |= {name: x for name, x in changed.items() if name not in ("r", "lora_alpha")}
    ours = {"lora_rank": config.r, "lora_alpha": config.lora_alpha}
    if targets != "all-linear":
        ours["lora_targets"] = [targets] if isinstance(targets, str) else sorted(targets)
    return ours


def _run(theirs: Values) -> Values:
    ours: Values = {"device": "cpu"} if theirs.pop("use_cpu", False) else {}
    if optimizer := theirs.pop("optim", None):
        ours["optimizer"] = "adamw" if optimizer in _ADAMW else optimizer
    report_to = theirs.pop("report_to", [])
    trackers = {report_to} if isinstance(report_to, str) else set(report_to)
    if others := trackers - {"wandb", "none"}:
        log.warning(f"No effect: report_to {', '.join(sorted(others))}. See metrics.jsonl.")
    return ours | ({"wandb": True} if "wandb" in trackers else {})
