"""Every chat template that TRL ships, against transformers' own tokens and loss."""

import json
import os
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mlxcluster.arrays import load_backend
from mlxcluster.lm import ChatEncoder, ChatSettings, find_model, load_predictor
from mlxcluster.lm.chat import join_turns
from mlxcluster.lm.template import TemplateError
from tests.support import ROOT, scripted, tiny_models
from tests.support.matrices import by_default_only
from tests.support.scripted import ENDS

TEMPLATES = list(scripted.TEMPLATES.values())
# Without other revisions of the same template, and TRL's copies with a mask for training.
ORIGINALS = [path for path in TEMPLATES if not re.search(r"_(v\d+|training)$", path.stem)]
pytestmark = pytest.mark.skipif(not TEMPLATES, reason="TRL needs Python 3.11")

CONTROL = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Weather of a city",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Its name"}},
                "required": ["city"],
            },
        },
    }
]
FUNCTION = {"name": "get_weather", "arguments": {"city": "Lyon"}}
CALL = {"id": "abcdefghi", "type": "function", "function": FUNCTION}
THOUGHTS = ["They greet me.", "Look it up.", "That is mild.", "Be polite."]


def chat_with(*, tools, reasoning):
    chat = [
        {"role": "user", "content": "Good day"},
        {"role": "assistant", "content": "Hello there"},
        {"role": "user", "content": "Weather in Lyon?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "abcdefghi", "name": "get_weather", "content": "18C"},
        {"role": "assistant", "content": "It is warm."},
        {"role": "user", "content": "Thank you"},
        {"role": "assistant", "content": "Any time."},
    ]
    for turn, thought in zip(chat[1::2], THOUGHTS, strict=True):
        turn.update({"reasoning_content": thought} if reasoning else {})
    return chat if tools else chat[:3] + chat[5:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose tokenizer has merges, and the control tokens of all the templates."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    texts = [path.read_text("utf-8") for path in TEMPLATES]
    controls = sorted({*ENDS.split(), "<s>", *CONTROL.findall("".join(texts))})
    inner = ByteLevelBPETokenizer()
    inner.train_from_iterator(texts[::4], 1500, show_progress=False, special_tokens=controls)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner._tokenizer, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    path = tmp_path_factory.mktemp("model")
    tiny_models.build("llama", path, vocab_size=1502, max_position_embeddings=4096)
    (path / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(path)
    ends = tokenizer.convert_tokens_to_ids(ENDS.split())
    (path / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return path


@pytest.fixture(scope="module")
def theirs(folder):
    return AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def ours(folder):
    return load_predictor(find_model(str(folder)), load_backend("torch", "cpu"), "float32")


def encoder(folder, path):
    return ChatEncoder(find_model(str(folder)), ChatSettings(chat_template=str(path)))


def turns_of(chats, chat, tools):
    return [chats.turn(chat[:end], tools) for end in range(2, len(chat) + 1, 2)]


def render(tokenizer, path, chat, tools, **flags):
    if path.stem.startswith(("idefics", "smolvlm", "llava")):  # They read only content parts.
        chat = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in chat]
    template = path.read_text("utf-8")
    return tokenizer.apply_chat_template(chat, tools, None, template, tokenize=False, **flags)


def writes(tokenizer, path, chat, tools, *texts):
    try:
        return all(text in render(tokenizer, path, chat, tools) for text in texts)
    except Exception:
        return False


def has_tools(tokenizer, path):
    chat = chat_with(tools=True, reasoning=False)[:6]
    return writes(tokenizer, path, chat, TOOLS, "Weather of a city", "18C") and (
        render(tokenizer, path, chat, TOOLS).count("Lyon") > 1
    )


def has_reasoning(tokenizer, path):
    return writes(tokenizer, path, chat_with(tools=False, reasoning=True)[:2], None, THOUGHTS[0])


def opens_reasoning(tokenizer, path):
    chat = [{"role": "user", "content": "Hi"}]
    prompt = render(tokenizer, path, chat, None, add_generation_prompt=True)
    return prompt.rstrip().endswith("<think>")


@pytest.mark.parametrize("path", by_default_only(ORIGINALS, TEMPLATES), ids=lambda path: path.stem)
def test_each_turn_has_transformers_tokens_and_loss(folder, theirs, ours, path):
    tokenizer, model = theirs
    chats, tools = encoder(folder, path), TOOLS if has_tools(tokenizer, path) else None
    reasoning = has_reasoning(tokenizer, path)
    chat = chat_with(tools=bool(tools), reasoning=reasoning)
    turns, ends = turns_of(chats, chat, tools), tokenizer.convert_tokens_to_ids(ENDS.split())
    expected_losses = []
    for end, turn in zip(range(2, len(chat) + 1, 2), turns, strict=True):
        asked = render(tokenizer, path, chat[: end - 1], tools, add_generation_prompt=True)
        answered = render(tokenizer, path, chat[:end], tools)
        prompt, whole = (tokenizer.encode(x, add_special_tokens=False) for x in (asked, answered))
        tokens, trained = turn.prompt + turn.answer, tokenizer.decode(turn.answer)

        if all((x in asked) == (x in answered) for x in THOUGHTS[: end // 2 - 1]):
            assert turn.prompt == os.path.commonprefix([prompt, whole])  # noqa: RUF071
            assert tokens == [*whole, tokens[-1]][: len(tokens)]  # GLM's does not close a turn.
        else:  # It drops earlier reasoning once the turn is written, but the model saw that.
            assert turn.prompt == prompt
            assert trained in answered
        message = chat[end - 1]
        assert (message["content"] or "Lyon") in trained
        assert message.get("reasoning_content", "") in trained
        assert chat[end - 2]["content"] not in trained
        assert [token in ends for token in turn.answer].index(True) == len(turn.answer) - 1

        labels = [-100] * len(turn.prompt) + turn.answer
        with torch.no_grad():
            loss = model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss
        expected_losses.append(float(loss))

    losses = []
    for datum in join_turns(turns):
        scores = ours.score(datum.tokens[: datum.start], [datum.tokens[datum.start :]])
        losses += (-scores[torch.tensor(datum.loss_mask[datum.start :])]).tolist()
    assert len(losses) == sum(len(turn.answer) for turn in turns)
    for turn, expected in zip(turns, expected_losses, strict=True):
        own, losses = losses[: len(turn.answer)], losses[len(turn.answer) :]
        assert sum(own) / len(own) == pytest.approx(expected, rel=1e-4)

    if not tools:
        with pytest.raises(TemplateError, match="--chat-template cannot write this chat"):
            turns_of(chats, chat_with(tools=True, reasoning=False), TOOLS)
    thoughtful = chat_with(tools=False, reasoning=True)[:2]
    if not reasoning and opens_reasoning(tokenizer, path):
        turn = chats.turn(thoughtful)
        asked = render(tokenizer, path, thoughtful[:1], None, add_generation_prompt=True)
        assert tokenizer.decode(turn.prompt) == asked
        assert "They greet me.\n</think>\n\nHello there" in tokenizer.decode(turn.answer)
    elif not reasoning:
        with pytest.raises(TemplateError, match="cannot write this chat's reasoning"):
            chats.turn(thoughtful)


@pytest.mark.parametrize("part", ["Tools", "Reasoning"])
def test_the_manual_lists_the_templates_that_are_refused(folder, theirs, part):
    [row] = re.findall(rf"(?m)^\| {part} \|(.*)", (ROOT / "docs/chats.md").read_text("utf-8"))
    tokenizer, known = theirs[0], {path.stem: path for path in TEMPLATES}
    for name in re.findall(r"`(\w+)`", row):
        if part == "Tools":
            assert not has_tools(tokenizer, known[name])
        else:
            assert not has_reasoning(tokenizer, known[name])
            assert not opens_reasoning(tokenizer, known[name])


@pytest.mark.parametrize(
    ("name", "written"), [("llama3_2", "Today Date: 03 Feb 2024"), ("gptoss", "date: 2024-02-03")]
)
def test_a_template_is_told_the_runs_date(folder, name, written):
    path = TEMPLATES[0].with_name(f"{name}.jinja")
    settings = ChatSettings(chat_template=str(path), chat_template_date="2024-02-03")
    chats = ChatEncoder(find_model(str(folder)), settings)
    assert written in chats.tokenizer.show(chats.prompt([{"role": "user", "content": "Hi"}]))


def test_arguments_are_text_for_a_template_that_needs_that(folder):
    chats = encoder(folder, TEMPLATES[0].with_name("deepseekv3_v2.jinja"))
    turn = chats.turn(chat_with(tools=True, reasoning=False)[:4])
    assert '```json\n{"city": "Lyon"}\n```' in chats.tokenizer.show(turn.answer)
