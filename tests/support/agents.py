"""Tiny random models that call tools by chance, since some of their tokens spell whole calls."""

import json

from tests.support.scripted import TEMPLATES
from tests.support.tiny_models import END, build

CALLS = [
    *({"name": "add", "arguments": {"a": a, "b": 7 * a}} for a in range(1, 9)),
    *({"name": "push", "arguments": {"by": by}} for by in range(1, 9)),
    {"name": "add", "arguments": {"wrong": 1}},
    {"name": "absent", "arguments": {}},
]
# A template with the calls of Qwen's, but a short prompt.
SHORT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def agent(family, folder, template=None):
    """Of the bytes past ASCII, which no test's text holds, 54 become calls and 40 end a turn."""
    from tokenizers.pre_tokenizers import ByteLevel

    build(family, folder, max_position_embeddings=2048)
    spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    of_ascii = set(spell("".join(map(chr, range(128))))[0][0])
    tokenizer = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    spare = [x for x in vocabulary if len(x) == 1 and x not in of_ascii and x not in "ÿþ"]
    for i, piece in enumerate(spare[:54]):
        call = f"<tool_call>\n{json.dumps(CALLS[i % len(CALLS)])}\n</tool_call>"
        vocabulary[spell(call + "\n" * (i // len(CALLS)))[0][0]] = vocabulary.pop(piece)
    ends = [END, *(vocabulary[piece] for piece in spare[54:94])]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    text = TEMPLATES[template].read_text("utf-8") if template else SHORT_TEMPLATE
    (folder / "chat_template.jinja").write_text(text, encoding="utf-8")
    return folder
