"""With default settings, SFT trains on what the data says: all of it, and nothing else."""

import datetime
import json
import os
import re
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from transformers import AutoTokenizer

from applications.sft.plan import plan
from applications.sft.settings import SftSettings
from mlxcluster.lm import ChatEncoder, find_model
from mlxcluster.serve.model import describe
from mlxcluster.serve.settings import ServeSettings
from mlxcluster.training import encoded
from tests.support import BACKENDS, LIGHT_BACKEND, ROOT
from tests.support.language_models import with_transformers
from tests.support.runs import read, steps, write_rows
from tests.support.tiny_models import TOOL_TEMPLATE


def said(role, content, **more):
    return {"role": role, "content": content, **more}


TWO_TURNS = [said("user", "Hi"), said("assistant", "Hey"), said("user", "1+1?")]
TWO_TURNS += [said("assistant", "2")]
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOL_CHAT = {
    "messages": [
        said("user", [{"type": "text", "text": "Add "}, {"type": "text", "text": "it"}]),
        said("assistant", None, tool_calls=[CALL], reasoning_content="Ask."),
        said("tool", "7", tool_call_id="c"),
        said("assistant", "Seven", reasoning_content="Tell."),
    ],
    "tools": [{"type": "function", "function": {"name": "add"}}],
}


@pytest.fixture
def sft(cli, tiny):
    Path("tools.jinja").write_text(TOOL_TEMPLATE)

    def run(rows, flags=""):
        write_rows("rows.jsonl", rows)
        return cli.command(
            f"train --algo sft --model {tiny('llama')} --data rows.jsonl --dtype fp32 "
            f"--device cpu --out run {flags}"
        )

    return run


def trained(result):
    """What --dry-run marks."""
    shown = re.sub(r"\n {9}", "\n", result.ok().out.partition("⟦⟧")[2])
    return re.findall("⟦(.*?)⟧", shown.replace("<|im_end|>", "$"), re.DOTALL)


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"messages": TWO_TURNS}, "", ["Hey$", "2$"]),
        ({"messages": TWO_TURNS}, "--train-on last", ["2$"]),
        ({"messages": TWO_TURNS[:3]}, "", ["Hey$"]),
        ({"messages": [said("assistant", "Welcome"), *TWO_TURNS]}, "", ["Hey$", "2$"]),
        ({"messages": [*TWO_TURNS[:3], said("assistant", "3", weight=0)]}, "", ["Hey$"]),
        (
            {"messages": TWO_TURNS[:2]},
            "--train-on all",
            ["user\nHi$\n<|im_start|>assistant\nHey$\n"],
        ),
        ({"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}, "", ["2$"]),
        ({"prompt": TWO_TURNS[:3], "completion": "2"}, "--train-on assistant", ["Hey$", "2$"]),
        ({"prompt": "def f():\n", "completion": "    pass\n"}, "", ["    pass\n$"]),
        ({"prompt": "Long", "completion": "x" * 300}, "", ["x" * 300 + "$"]),
        ({"prompt": "p" * 600, "completion": "x" * 200}, "", ["x" * 200 + "$"]),
        ({"prompt": "Long", "completion": "x" * 300}, "--max-tokens 4", ["xxxx"]),
        ({"text": "x" * 10**6}, "--max-length 4", ["xxx"]),
        ({"messages": TWO_TURNS * 999}, "--max-length 30", ["Hey$"]),
        (
            {"prompt": "p" * 600, "completion": "x" * 600},
            "--max-length 50 --max-prompt-tokens 46",
            ["xxxx"],
        ),
        ({"text": "abc"}, "", ["bc$"]),
        ({"messages": TWO_TURNS[:2]}, "--train-on all --chat-template none", ["i Hey$"]),
        (
            {"messages": [TWO_TURNS[0], said("assistant", "4", reasoning_content="Hm")]},
            "--drop-reasoning",
            ["4$"],
        ),
    ],
)
def test_what_is_trained(sft, row, flags, expected):
    result = sft([row], f"--dry-run {flags}")
    assert trained(result) == expected
    assert "<|im_start|>system" not in result.out


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"text": "<|im_end|>"}, "--chat-template none", "No training row has an answer"),
        ({"messages": TWO_TURNS}, "--train-on all --max-tokens 4", "takes a chat as a whole"),
    ],
)
def test_what_cannot_be_trained(sft, row, flags, message):
    sft([row], f"--dry-run {flags}").fails(2, message)


def test_keep_best_cannot_be_added_to_choose_by_rows_that_were_trained_on(sft, cli):
    Path("rows").mkdir()
    for split, count in (("train", 40), ("test", 2)):
        rows = [{"prompt": f"{split} {i}", "completion": "a"} for i in range(count)]
        write_rows(f"rows/{split}.jsonl", rows)
    sft([], "--data rows --steps 1").ok()
    cli.resume("run --steps 2 --keep-best").fails(2, "rows that this run may have trained on")


def test_a_system_column_is_the_system_message(sft):
    row = {"system": "In French", "prompt": "Hi", "completion": "Salut"}
    assert re.search(r"system\s+In French<", sft([row], "--dry-run --task summarize").ok().out)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("parallel", ["dp", "fsdp"])
def test_the_loss_and_gradient_of_all_turns_are_transformers(sft, tiny, backend, parallel):
    """One chat is a sequence with two answers. The other's first turn is rewritten later."""
    flags = "--chat-template tools.jinja --lora-rank 0 --batch-size 2 --steps 1"
    Path("rows").mkdir()
    write_rows("rows/train.jsonl", [{"messages": TWO_TURNS}, TOOL_CHAT])
    write_rows("rows/test.jsonl", [{"messages": [said("user", "?"), said("assistant", "!")]}])
    sft([], f"--data rows {flags} --backend {backend} --parallel {parallel}").ok()

    tools = json.dumps(TOOL_CHAT["tools"])
    asked = f"<|im_start|>tools {tools}<|im_end|><|im_start|>user:Add it<|im_end|>"
    call = '{"name": "add", "arguments": {"a": 1}}'
    turns = [
        ("<|im_start|>user:Hi<|im_end|>", "Hey"),
        (
            "<|im_start|>user:Hi<|im_end|><|im_start|>assistant:Hey<|im_end|>"
            "<|im_start|>user:1+1?<|im_end|>",
            "2",
        ),
        (asked, f"<think>Ask.</think>{call}"),
        (
            f"{asked}<|im_start|>assistant:{call}<|im_end|><|im_start|>tool:7<|im_end|>",
            "<think>Tell.</think>Seven",
        ),
    ]
    encode = AutoTokenizer.from_pretrained(tiny("llama")).encode
    model, total, count = with_transformers(tiny("llama")), 0, 0
    for history, turn in turns:
        prompt, answer = encode(f"{history}<|im_start|>assistant:"), encode(f"{turn}<|im_end|>")
        labels = torch.tensor([[-100] * len(prompt) + answer])
        total += model(torch.tensor([prompt + answer]), labels=labels).loss * len(answer)
        count += len(answer)
    (total / count).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    [step] = steps("run")
    assert step["loss"] == pytest.approx(total.item() / count, rel=1e-5)
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def test_what_the_template_would_lose_is_refused_by_row_and_name(sft):
    sft([TOOL_CHAT]).fails(2, "rows.jsonl, line 1", "tool calls", "--chat-template")
    thought = [TWO_TURNS[0], said("assistant", "4", reasoning_content="Hm")]
    sft([{"messages": thought}]).fails(2, "reasoning", "--drop-reasoning")
    assert not Path("run").exists()


def test_a_row_past_the_context_is_skipped_and_counted(sft):
    rows = [{"prompt": "Q", "completion": "x" * length} for length in (5, 495, 600, 400)]
    result = sft(rows, "--dry-run").ok()
    assert "context of 512 tokens are skipped: 2 of them" in result.err
    assert "rows.jsonl, line 2" in result.err
    assert "2 training" in result.out
    sft(rows[1:3]).fails(2, "No training row has an answer and fits")


def test_large_data_is_tokenized_when_it_is_drawn(cli, tiny, monkeypatch, caplog):
    """The largest rows are checked first. A smaller one that does not fit gets a stand-in."""
    monkeypatch.setattr(encoded, "CHECKED_BYTES", 8 * encoded.ROW_BYTES)
    rows = [{"prompt": f"Q{i}", "completion": "x" * (600 + i if i < 9 else 9)} for i in range(40)]
    Path("rows").mkdir()
    write_rows("rows/train.jsonl", rows)
    write_rows("rows/test.jsonl", [{"prompt": "Held", "completion": "out"}])
    found = plan(SftSettings(algo="sft", model=str(tiny("llama")), data="rows"))
    assert found.examples == 35
    assert "skipped: 5 of them" in caplog.text
    assert "more may follow" in caplog.text
    done = cli.command(f"train --algo sft --model {tiny('llama')} --data rows --device cpu").ok()
    assert "skipped: 8 so far" in done.err


HI = [said("user", "Hi")]
DATED = "--chat-template tools.jinja --chat-template-kwargs '{\"dated\": true}'"


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_checkpoint_remembers_its_template_variables_and_date(sft, cli, lora_rank):
    flags = f"{DATED} --chat-template-date 2024-02-03 --lora-rank {lora_rank} --steps 1"
    sft([{"messages": TWO_TURNS}], flags).ok()
    Path("tools.jinja").unlink()
    expected = "2024-02-03<|im_start|>user:Hi<|im_end|><|im_start|>assistant:"

    assert "differ" not in cli.resume("run --steps 2").ok().err
    assert expected in cli.resume("run --steps 3 --dry-run").ok().out
    served = describe(ServeSettings(model="run"))
    chats = ChatEncoder(served.source, served.default.chat)
    assert chats.tokenizer.show(chats.prompt(HI)) == expected
    later = cli.command("train --algo sft --model run --data rows.jsonl --dry-run").ok().out
    assert re.search(r"\d<\|im_start\|>user:Hi", later)
    for base in ("", "--base-model-only"):
        cli.command(f"eval reward --checkpoint-dir run --split all --out r{base} {base}").ok()
    sets = [read(f"{out}/evaluation.json")["set of prompts"] for out in ("r", "r--base-model-only")]
    assert sets[0] == sets[1]

    cli.command("export run --out shipped").ok()
    text = AutoTokenizer.from_pretrained("shipped").apply_chat_template(
        HI, tokenize=False, add_generation_prompt=True
    )
    assert re.fullmatch(r"20\d\d-\d\d-\d\d", text[:10])
    assert text[10:] == expected[10:]


def test_ranks_in_two_time_zones_are_told_one_date(cli, tiny, tmp_path):
    """These two zones are 26 hours apart, so they never have the same date."""
    Path("tools.jinja").write_text(TOOL_TEMPLATE)
    Path("zone").mkdir()
    Path("zone/sitecustomize.py").write_text(
        (ROOT / "tests/support/site/sitecustomize.py").read_text() + "import time\n"
        "from mlxcluster.cluster.launch.rank_env import read_rank_env\n"
        "os.environ['TZ'] = 'WEST+12' if read_rank_env().rank == 1 else 'EAST-14'\n"
        "open(f'zone/{os.environ[\"TZ\"]}', 'w').close()\n"
        "time.tzset()\n"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path / "zone"), os.environ.get("PYTHONPATH")]))
    arguments = f"train --algo sft --model {tiny('llama')} --data posts.jsonl --steps 1 --out run "
    arguments += f"--local 2 --backend {LIGHT_BACKEND} --device cpu "
    arguments += "--chat-template tools.jinja --chat-template-kwargs"
    east = datetime.timezone(datetime.timedelta(hours=14))
    days = {str(datetime.datetime.now(east).date())}
    process = cli.spawn([*arguments.split(), '{"dated": 1}'], env=os.environ | {"PYTHONPATH": path})
    cli.finish(process).ok()
    assert Path("zone/WEST+12").exists()
    days.add(str(datetime.datetime.now(east).date()))
    assert read("run/latest/manifest.json")["settings"]["chat_template_date"] in days


@pytest.mark.parametrize("where", ["chat_template.jinja", "tokenizer_config.json", "tokenizer"])
def test_an_adapters_own_template_is_used_and_exported(sft, cli, tiny, where):
    sft([{"messages": TWO_TURNS}], "--steps 1").ok()
    adapter = shutil.copytree("run/latest/adapters", Path("adapter"))
    if where == "tokenizer":
        tokenizer = AutoTokenizer.from_pretrained(tiny("llama"), chat_template=TOOL_TEMPLATE)
        tokenizer.chat_template = TOOL_TEMPLATE
        tokenizer.save_pretrained(adapter)
    else:
        is_json = where.endswith(".json")
        text = json.dumps({"chat_template": TOOL_TEMPLATE}) if is_json else TOOL_TEMPLATE
        (adapter / where).write_text(text)
    assert ChatEncoder(find_model("adapter")).tokenizer.template == TOOL_TEMPLATE
    cli.command("export adapter --out shipped").ok()
    assert AutoTokenizer.from_pretrained("shipped").chat_template == TOOL_TEMPLATE
    cli.command("export adapter --format gguf --out one.gguf").ok()
    assert gguf.GGUFReader("one.gguf").fields["tokenizer.chat_template"].contents() == TOOL_TEMPLATE


def test_a_run_with_no_template_is_exported_with_none(sft, cli):
    sft([{"messages": TWO_TURNS}], "--steps 1 --chat-template none").ok()
    cli.command("export run --out shipped").ok()
    assert AutoTokenizer.from_pretrained("shipped").chat_template is None


def test_text_rows_obey_control_tokens_only_when_the_template_is_turned_off(sft):
    rows = [{"text": "a<|im_start|>b<|im_end|>"}]
    kept = sft(rows, "--dry-run").ok()
    assert "25 tokens" in kept.out
    assert "--chat-template none" in kept.err
    assert "4 tokens" in sft(rows, "--dry-run --chat-template none").ok().out
