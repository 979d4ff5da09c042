"""The settings of `mlxcluster train --algo grpo`."""

from dataclasses import dataclass
from typing import Literal

from applications.inputs import TextSettings
from evaluation.judges.endpoint import check_key_variable
from evaluation.judges.settings import JudgeServerSettings, JudgeSettings
from mlxcluster.data.environment_layout import SEEDS
from mlxcluster.errors import InputError
from mlxcluster.rl.settings import NONE, EpisodeSettings
from mlxcluster.settings import setting


@dataclass(frozen=True, kw_only=True)
class GrpoSettings(EpisodeSettings, JudgeServerSettings, TextSettings):
    """GRPO."""

    reward: tuple[str, ...] = setting(
        (),
        "overlap, length, rouge_l, meteor, bleu, exact_match, correct, format, gym, geval, "
        "file.py:function, or a reward model as OWNER/NAME or ./FOLDER. Repeat it for several. "
        "With @1-20 or @21- it counts only in those steps. By default the task's, or agreement "
        "with the references.",
        metavar="NAME[:WEIGHT][@STEPS]",
    )
    target_tokens: int | None = setting(
        None,
        "The length that the rewards length and overlap aim at. By default that of each row's "
        "reference, or 64 where it has none.",
        at_least=1,
    )
    prompts_per_step: int = setting(
        2, "Prompts in a step, over all ranks together.", at_least=1, at_most=65536
    )
    group_size: int = setting(8, "Completions sampled for each prompt.", at_least=2, at_most=4096)
    temperature: float = setting(1.0, "Divides the logits, to sample and to score.", at_least=0.01)
    top_p: float = setting(
        1.0, "Sample only from the likeliest tokens that add up to this.", above=0, at_most=1
    )
    top_k: int = setting(0, "Sample only from so many of the likeliest; 0 for all.", at_least=0)
    min_p: float = setting(
        0.0, "Sample no token below this share of the likeliest one's.", at_least=0, at_most=1
    )
    repetition_penalty: float = setting(
        1.0, "Above 1, sample a token less often if the text has it already.", above=0
    )
    scale_rewards: Literal["group", "batch", "none"] = setting(
        "group", "Divide advantages by the deviation of their group's rewards, or of the step's."
    )
    loss: Literal["dapo", "grpo", "dr_grpo", "cispo"] = setting(
        "dapo",
        "Average over all tokens; over each completion first; or divide by --max-tokens. cispo is "
        "dapo with the ratio as a weight.",
    )
    importance_sampling_level: Literal["token", "sequence"] = setting(
        "token", "A probability ratio for each token, or one for a completion, as in GSPO."
    )
    clip: float = setting(0.2, "How far the probability ratio may move from 1.", above=0)
    clip_high: float | None = setting(
        None,
        "How far it may rise, where that is to differ from --clip. For cispo it is the highest "
        "ratio itself, by default 5.",
        above=0,
    )
    kl_beta: float = setting(
        0.0, "Weight of the KL penalty toward the policy at step 0.", at_least=0
    )
    updates_per_batch: int = setting(1, "Optimizer updates on each step's completions.", at_least=1)
    mask_truncated: bool = setting(False, "Do not train on completions that hit --max-tokens.")
    resample_tied: int = setting(
        0,
        "Sample a group again, up to this often, while its rewards are all equal.",
        at_least=0,
        at_most=100,
    )
    rollout_lag: int = setting(
        0,
        "Sample this many steps ahead, so that sampling and learning overlap.",
        at_least=0,
        at_most=16,
    )
    importance_cap: float = setting(
        2.0, "With --rollout-lag, the most that a token's ratio may weigh.", at_least=1
    )
    micro_batch: int = setting(
        8,
        "The most completions in one backward pass. A rank takes fewer if its memory needs that. "
        "It changes no result.",
        at_least=1,
    )
    judge_model: str = setting(
        JudgeSettings.judge_model,
        "For the reward geval: a model of the OpenAI API, or local:NAME for one on the ranks.",
        metavar="NAME",
    )
    judge_max_overrun: float = setting(
        JudgeSettings.judge_max_overrun,
        "Stop once the judge costs this many times the estimate.",
        metavar="TIMES",
        at_least=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "environment", tuple(x for x in self.environment if x != NONE))
        if self.environment and self.data is None:
            object.__setattr__(self, "data", SEEDS)
        check_key_variable(self.judge_api_key_env)
        if self.needs_segments:
            raise InputError(self.cannot_split)
        need_whole_steps = {
            "--rollout-lag": self.rollout_lag,
            "--scale-rewards batch": self.scale_rewards == "batch",
        }
        for flag, is_given in need_whole_steps.items():
            if is_given and self.is_asynchronous:
                raise InputError(
                    f"{flag} needs ranks that step together. Drop it, or pass --parallel dp with "
                    "no --staleness-bound."
                )
