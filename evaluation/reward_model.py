"""A reward model: a sequence classifier with one output, given the same text as in TRL.

transformers runs it on torch, whatever the rank's backend. A rank loads it when it first scores,
and scores one completion at a time, so that no padding changes a result.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mlxcluster.arrays import Backend
from mlxcluster.data import Example
from mlxcluster.errors import ClusterError, InputError, first_line, is_out_of_memory
from mlxcluster.lm import find_model

if TYPE_CHECKING:
    from evaluation.rewards import Completion


class RewardModel:
    def __init__(self, name: str, template_variables: dict[str, Any]) -> None:
        from transformers import AutoConfig, AutoTokenizer
        from transformers.utils import is_torch_available

        self._label, self._variables = f"The reward model {name}", template_variables
        if not is_torch_available():
            raise InputError(
                f"{self._label} runs on torch, also beside MLX, and this machine has none. "
                "Run there: pip install torch"
            )
        try:
            self.source = find_model(name)
        except InputError as error:
            raise InputError(str(error).replace("--model", "--reward")) from error
        kinds = self.source.config.get("architectures") or []
        if self.source.adapter or not any(x.endswith("ForSequenceClassification") for x in kinds):
            raise InputError(
                f"{self._label} is not a whole sequence classifier. Pass one, with any adapter "
                "merged. A language model can judge with --reward geval."
            )
        try:
            config = AutoConfig.from_pretrained(self.source.folder, trust_remote_code=False)
            self._tokenizer = AutoTokenizer.from_pretrained(
                self.source.folder, trust_remote_code=False
            )
        except Exception as error:  # transformers raises many kinds.
            raise InputError(f"{self._label} does not load: {first_line(error)}.") from error
        if config.num_labels != 1:
            raise InputError(
                f"{self._label} has {config.num_labels} outputs, not one. Call it from a reward "
                "function that picks the label."
            )
        self._context = self.source.context_tokens
        self._device, self._dtype = "cpu", "float32"
        self._model: Any = None

    def place(self, xp: Backend, dtype: str) -> None:
        """Beside the policy. torch's name for MLX's GPU is mps."""
        import transformers.utils

        has_mps = xp.device == "gpu" and transformers.utils.is_torch_mps_available()
        self._device = xp.device if xp.name == "torch" else "mps" if has_mps else "cpu"
        self._dtype = dtype

    def __call__(
        self, example: Example, completions: Sequence["Completion"], _: object = None
    ) -> list[float | None]:
        try:
            return [self._score(self._text(*each.as_trl_gives(example))) for each in completions]
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, ClusterError):
                raise
            raise ClusterError(
                f"{self._label} failed on {example.row.where}: {first_line(error)}."
            ) from error

    def _text(self, prompt: Any, completion: Any) -> str:
        if isinstance(prompt, str):
            return prompt + completion
        if not self._tokenizer.chat_template:
            raise ValueError("it has no chat template. Give the prompts as plain text")
        chat = [*prompt, *completion]
        return str(self._tokenizer.apply_chat_template(chat, tokenize=False, **self._variables))

    def _score(self, text: str) -> float:
        inputs = self._tokenizer(text, return_tensors="pt", add_special_tokens=False)
        if self._context and (tokens := inputs["input_ids"].shape[1]) > self._context:
            raise ValueError(
                f"it takes {self._context} tokens, not {tokens}. Lower --max-tokens or "
                "--max-prompt-tokens"
            )
        if self._model is None:
            self._model = self._load()
        score = self._model(**inputs.to(self._device)).logits[0, 0]
        if not score.isfinite():
            raise ValueError(f"it gave {score}. Try --dtype fp32")
        return float(score)

    def _load(self) -> Any:
        from transformers import AutoModelForSequenceClassification
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()  # It would break the line that shows the run's progress.
        model, report = AutoModelForSequenceClassification.from_pretrained(
            self.source.fetch_all(),
            dtype=self._dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if report["missing_keys"]:  # They would be random, and differ from rank to rank.
            raise ValueError(f"its files lack {min(report['missing_keys'])}")
        # A decoder scores at its last token that is not padding.
        config, tokenizer = model.config.get_text_config(), self._tokenizer
        has_padding = tokenizer.pad_token_id is not None
        config.pad_token_id = tokenizer.pad_token_id if has_padding else tokenizer.eos_token_id
        config.use_cache = False
        return model.requires_grad_(False).to(self._device)
