"""Serving agents: what a grammar costs, and how soon a long conversation's next turn starts.

    python scripts/bench/serve_agents.py [--only grammar turns] [--backend mlx] [--model NAME]

Each is a ratio between requests to one server, in one run.
"""

import argparse
import functools
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai
from serve import OURS, PROMPTS, Server, running

from mlxcluster.lm import ModelSettings

_SCENE = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "mood": {"enum": ["calm", "tense", "sad"]},
        "minutes": {"type": "integer", "minimum": 1, "maximum": 90},
        "text": {"type": "string"},
    },
    "required": ["title", "mood", "minutes", "text"],
    "additionalProperties": False,
}
_STORY = {"type": "array", "items": _SCENE, "minItems": 20}
FORMAT = {"type": "json_schema", "json_schema": {"name": "story", "schema": _STORY}}
TURNS = 10


def tokens_per_s(server: Server, prompts: list[str], tokens: int, **options: Any) -> float:
    ask = functools.partial(server.chat, tokens=tokens, **options)
    began = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        written = sum(reply.usage.completion_tokens for reply in pool.map(ask, prompts))
    return written / (time.perf_counter() - began)


def grammar(server: Server, args: argparse.Namespace) -> None:
    """Both sides find their prompts cached, and take turns at going first."""
    for clients in (1, 8):
        run = functools.partial(tokens_per_s, server, PROMPTS[:clients])
        run(1, response_format=FORMAT)
        free, held = list[float](), list[float]()
        for i in range(args.rounds):
            for rates, options in [(free, {}), (held, {"response_format": FORMAT})][:: (-1) ** i]:
                rates.append(run(args.tokens, **options))
        ratio = statistics.median(a / b for a, b in zip(held, free, strict=True))
        print(
            f"{clients} at once: {statistics.median(free):.1f} tokens/s free, "
            f"{statistics.median(held):.1f} under a schema: {ratio:.3f}x (target: 0.9 or more)",
            flush=True,
        )


def turns(server: Server, args: argparse.Namespace) -> None:
    """As an agent's: long instructions, and then about 100 tokens a turn."""
    lines = (f"{i}. {prompt}" for i, prompt in enumerate(itertools.cycle(PROMPTS)))

    def text(count: int) -> str:
        return "\n".join(itertools.islice(lines, count))

    chat = [{"role": "system", "content": text(args.instruction_lines)}]
    for _ in range(TURNS):
        chat.append({"role": "user", "content": text(5)})
        warm_s, reply, usage = _stream(server, chat, "agent")
        chat.append({"role": "assistant", "content": reply})
    cold_s, _, cold = _stream(server, chat[:-1], "stranger")  # Another key has another cache.
    cached = [each.prompt_tokens_details.cached_tokens for each in (usage, cold)]
    print(
        f"Turn {TURNS}, of {usage.prompt_tokens} tokens: its first token after {warm_s:.2f} s with "
        f"{cached[0]} cached, and {cold_s:.2f} s with {cached[1]}: {warm_s / cold_s:.3f}x "
        "(target: 0.1 or less)"
    )


def _stream(server: Server, chat: list[Any], key: str) -> tuple[float, str, Any]:
    """The seconds to the first token, the text and the usage."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0) as client:
        began = time.perf_counter()
        stream = client.chat.completions.create(
            model=server.model,
            messages=chat,
            max_tokens=16,
            temperature=0,
            logprobs=True,  # So that the first token comes even if it shows no text.
            stream=True,
            stream_options={"include_usage": True},
        )
        *chunks, (_, last) = [(time.perf_counter() - began, chunk) for chunk in stream]
    text = "".join(chunk.choices[0].delta.content or "" for _, chunk in chunks)
    return chunks[0][0], text, last.usage


def main() -> None:
    parts = {part.__name__: part for part in (grammar, turns)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default=ModelSettings.model)
    parser.add_argument("--backend", choices=["mlx", "torch"], default="torch")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--instruction-lines", type=int, default=180)
    args = parser.parse_args()
    with running([*OURS, "--backend", args.backend], args.model) as server:
        for name in args.only:
            parts[name](server, args)


if __name__ == "__main__":
    main()
