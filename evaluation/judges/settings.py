"""The judge's settings: its model and server, and the limits on requests."""

import os
from dataclasses import dataclass

from evaluation.judges.endpoint import OPENAI_URL, Endpoint, is_openai_host
from mlxcluster.errors import InputError
from mlxcluster.settings import Settings, setting

LOCAL = "local:"


@dataclass(frozen=True, kw_only=True)
class JudgeServerSettings(Settings):
    """Judge."""

    judge_base_url: str | None = setting(
        None,
        "Any server with OpenAI's API, such as http://127.0.0.1:8080/v1.",
        metavar="URL",
        is_url=True,
        replaces=("judge_api_key_env",),  # One server's key is not for another.
    )
    judge_api_key_env: str | None = setting(
        None,
        "The variable that holds that server's key. OPENAI_API_KEY goes only to OpenAI or "
        "OPENAI_BASE_URL.",
        metavar="NAME",
    )


@dataclass(frozen=True, kw_only=True)
class JudgeSettings(JudgeServerSettings):
    """Judge."""

    judge_model: str = setting(
        "gpt-4o-mini",
        "A model of the OpenAI API, or local:NAME for one that the ranks run themselves.",
        metavar="NAME",
    )
    judge_input_price: float | None = setting(
        None, "Dollars per million prompt tokens, where the price is not known.", at_least=0
    )
    judge_output_price: float | None = setting(None, "The same for its replies.", at_least=0)
    judge_max_overrun: float = setting(
        10.0, "Stop once the judge costs this many times the estimate.", metavar="TIMES", at_least=1
    )
    judge_timeout: float = setting(
        120.0, "The longest wait for a reply.", metavar="SECONDS", above=0
    )
    num_eval_rounds: int = setting(
        1,
        "Ask each question this often, and average. Probabilities make 1 enough.",
        at_least=1,
        at_most=100,
    )
    max_eval_retries_per_round: int = setting(4, "Retries of a question that failed.", at_least=0)
    eval_max_concurrent: int = setting(8, "Requests in flight at once.", at_least=1, at_most=1000)
    eval_throttle_seconds: float = setting(
        0.0, "The least time between two requests.", metavar="SECONDS", at_least=0
    )
    eval_batch_size: int = setting(50, "Examples judged between two pauses.", at_least=1)
    inter_batch_sleep_seconds: float = setting(0.0, "That pause.", metavar="SECONDS", at_least=0)

    @property
    def local_judge(self) -> str | None:
        is_local = self.judge_model.lower().startswith(LOCAL)
        return self.judge_model[len(LOCAL) :] if is_local else None

    @property
    def base_url(self) -> str | None:
        return self.judge_base_url or os.environ.get("OPENAI_BASE_URL", "").strip() or None

    @property
    def is_openai(self) -> bool:
        """Whether the server is OpenAI's. Another may accept the same model names."""
        return is_openai_host(self.base_url or OPENAI_URL)

    def endpoint(self) -> Endpoint:
        return Endpoint.of(self.judge_base_url, self.judge_api_key_env)

    def check_reachable(self, other_way: str = "") -> None:
        """Fail early, before any model is loaded, rather than after an hour of generating."""
        if self.local_judge is None and not (self.endpoint().secret or self.base_url):
            raise InputError(
                f"The judge {self.judge_model} needs a key. Set OPENAI_API_KEY, or pass "
                "--judge-base-url for a server of your own; or judge on this machine, with "
                f"--judge-model local:HuggingFaceTB/SmolLM2-1.7B-Instruct{other_way}."
            )
