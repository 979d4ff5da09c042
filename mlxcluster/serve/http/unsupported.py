"""Fields that would change the answer, and that a route refuses unless it declares them.

They are those of OpenAI's and Anthropic's packages, and the usual ones of vLLM and llama.cpp.
"""

from collections.abc import Container, Mapping
from typing import Any

from mlxcluster.serve.http.refusal import Refusal

# Each with the values that ask for nothing, beside null and empty ones.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    # A route's own, sent to another.
    "prompt": (),
    "messages": (),
    "input": (),
    "system": (),
    "instructions": (),
    "tools": (),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
    "text": (),
    "output_config": (),
    "output_format": (),
    "reasoning_effort": (),
    "reasoning": (),
    "thinking": (),
    "chat_template_kwargs": (),
    "enable_thinking": (),
    "continue_final_message": (False,),
    "max_completion_tokens": (),
    "max_output_tokens": (),
    "stop_sequences": (),
    "n": (1,),
    "logprobs": (False,),
    "include": (),
    "echo": (False,),
    # OpenAI's.
    "audio": (),
    "background": (False,),
    "best_of": (1,),
    "context_management": (),
    "conversation": (),
    "function_call": ("none", "auto"),
    "functions": (),
    "modalities": (["text"],),
    "moderation": (),
    "previous_response_id": (),
    "suffix": (),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    "web_search_options": (),
    # Anthropic's.
    "compaction": (),
    "container": (),
    "mcp_servers": (),
    "resumption": ({"type": "disabled"},),
    "thread": (),
    # Other servers'.
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "bad_words": (),
    "chat_template": (),
    "documents": (),
    "dry_multiplier": (0,),
    "grammar": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "ignore_eos": (False,),
    "include_stop_str_in_output": (False,),
    "json_schema": (),
    "min_tokens": (0,),
    "mirostat": (0,),
    "prompt_logprobs": (),
    "repeat_penalty": (1,),
    "skip_special_tokens": (True,),
    "stop_token_ids": (),
    "structured_outputs": (),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "xtc_probability": (0,),
}


def check_supported(fields: Mapping[str, Any], declared: Container[str]) -> None:
    for name, harmless in _HARMLESS.items():
        if name not in declared and fields.get(name) not in (None, "", [], {}, *harmless):
            raise unsupported(name)


def unsupported(param: str, remedy: str = "") -> Refusal:
    message = f"This route does not support {param}. {remedy or 'Leave it out.'}"
    return Refusal(400, message, param=param, code="unsupported_parameter")
