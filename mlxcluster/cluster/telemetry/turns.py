"""A chat as people read it: who speaks, and plain text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def turns_of(messages: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, str]]:
    """Beside a chat's roles there are `reasoning` and `call`."""
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        if reasoning := message.get("reasoning_content"):
            yield {"role": "reasoning", "text": reasoning}
        if message["content"].strip() or not calls:
            yield {"role": message["role"], "text": message["content"]}
        for call in calls:
            arguments = json.dumps(call.get("arguments", {}), ensure_ascii=False)
            yield {"role": "call", "text": f"{call['name']} {arguments}"}
