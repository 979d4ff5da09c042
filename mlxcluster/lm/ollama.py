"""A Modelfile, which gives Ollama the prompts that the model was trained on.

Ollama's templates are Go's. So the chat template is run on marked messages, and what it writes
between the marks becomes a Go template.
"""

import re

from mlxcluster.lm.chat import ChatEncoder
from mlxcluster.lm.template import TemplateError

_MARK = "\ufdd2"  # Unicode sets it aside for such uses.
_TURNS = (
    "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}%s{{ end }}'
    '{{ else if ne .Role "system" }}{{ .Content }}{{ if $last }}%s{{ else }}%s{{ end }}'
    "{{ end }}{{ end }}"
)


def modelfile(gguf_name: str, chats: ChatEncoder, system_prompt: str) -> str:
    lines = [f"FROM ./{gguf_name}"]
    if not chats.template.is_plain:
        template, default_system_prompt = _translated(chats)
        lines.append(f'TEMPLATE """{template}"""')
        system_prompt = system_prompt or default_system_prompt
    for token in sorted(chats.tokenizer.stop_tokens):
        lines.append(f"PARAMETER stop {_quoted(chats.tokenizer.show([token]))}")
    if system_prompt:
        lines.append(f"SYSTEM {_quoted(system_prompt)}")
    return "\n".join(lines) + "\n"


def _translated(chats: ChatEncoder) -> tuple[str, str]:
    """The Go template, and the system prompt that the original has for a chat without one."""
    opening, to_reply, to_question, to_answer = _around(chats, "user", "assistant", "user")
    try:
        to_system, after_system, _ = _around(chats, "system", "user")
    except TemplateError:  # It has no place for one.
        to_system, after_system = opening, "\n\n"
    default = re.fullmatch(f"{re.escape(to_system)}(.*){re.escape(after_system)}", opening, re.S)
    # Ollama adds the start token itself, where the tokenizer does.
    start = chats.tokenizer.show(chats.tokenizer.start_tokens)
    opening, to_system = opening.removeprefix(start), to_system.removeprefix(start)
    system = _literal(to_system) + "{{ .System }}" + _literal(after_system)
    head = "{{ if .System }}" + system + "{{ else }}" + _literal(opening) + "{{ end }}"
    turns = _TURNS % tuple(map(_literal, (to_question, to_answer, to_reply)))
    return head + turns, default[1] if default else ""


def _around(chats: ChatEncoder, *roles: str) -> list[str]:
    """What the template writes before, between and after messages of these roles."""
    chat = [{"role": role, "content": _MARK} for role in roles]
    pieces = chats.template.render(chat, None, to_answer=True).split(_MARK)
    if len(pieces) != len(roles) + 1:
        raise TemplateError(
            f"{chats.template.name} does not write each message once, so Ollama cannot follow it. "
            "Pass another --chat-template."
        )
    return pieces


def _literal(text: str) -> str:
    """Without what would open an action of Go's, or end the Modelfile's string."""
    return re.sub(r'\{(?=\{|$)|"(?="")', lambda found: f'{{{{ "\\x{ord(found[0]):x}" }}}}', text)


def _quoted(text: str) -> str:
    """The format has no escape for a quote that would end the string."""
    text = text.replace('"""', "'''")
    return '"""' + text + " " * text.endswith('"') + '"""'
