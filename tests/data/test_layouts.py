"""Each common layout and dialect gives the conversation that the user wrote, whole."""

import json

import datasets
import pandas
import pyarrow.parquet
import pytest

from mlxcluster.data import DataSettings, load_dataset
from mlxcluster.errors import InputError


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments, **more):
    return {**more, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, *arguments):
    properties = {argument: {"type": "string"} for argument in arguments}
    schema = {"name": name, "parameters": {"type": "object", "properties": properties}}
    return {"type": "function", "function": schema}


S, U, A = turn("system", "s"), turn("user", "u"), turn("assistant", "a")
EARLIER = [turn("user", "hi"), turn("assistant", "hey")]
SHAREGPT = [{"from": "Human", "value": "u"}, {"from": "gpt", "value": "a"}]
PARTS = [{"type": "text", "text": "Good"}, {"type": "text", "text": "bye"}]

# A row, then its messages, context, prompt and reference.
LAYOUTS = {
    "pair": ({"prompt": "u", "completion": "a"}, [U, A], 1, "u", "a"),
    "question": ({"Question": "u", "Answer": "a"}, [U, A], 1, "u", "a"),
    "response": ({"prompt": "u", "response": "a"}, [U, A], 1, "u", "a"),
    "input and output": ({"input": "u", "output": "a"}, [U, A], 1, "u", "a"),
    "text and completion": ({"text": "u", "completion": "a"}, [U, A], 1, "u", "a"),
    "prompt alone": ({"prompt": "u"}, [U], 1, "u", None),
    "system": ({"system": "s", "prompt": "u", "completion": "a"}, [S, U, A], 2, "u", "a"),
    "system twice": ({"system": "s", "messages": [S, U, A]}, [S, U, A], 0, [S, U], "a"),
    "chat": ({"messages": [U, A, U, A]}, [U, A, U, A], 0, [U, A, U], "a"),
    "unanswered chat": ({"messages": [U, A, U]}, [U, A, U], 0, [U, A, U], None),
    "chat pair": ({"prompt": [U, A, U], "completion": [A]}, [U, A, U, A], 3, [U, A, U], "a"),
    "unanswered pair": ({"prompt": [U, A, U], "completion": None}, [U, A, U], 3, [U, A, U], None),
    "ultrachat": ({"prompt": "u", "messages": [U, A, U, A]}, [U, A, U, A], 0, [U, A, U], "a"),
    "chat and gold": ({"messages": [U, A], "answer": 18}, [U, A], 0, [U], "18"),
    "sharegpt": ({"conversations": SHAREGPT}, [U, A], 0, [U], "a"),
    "developer": ({"messages": [turn("Developer", "s"), U]}, [S, U], 0, [S, U], None),
    "alpaca": ({"instruction": "u", "input": "", "output": "a", "text": "x"}, [U, A], 1, "u", "a"),
    "dolly": (
        {"instruction": "u", "context": "c", "response": "a"},
        *([turn("user", "u\n\nc"), A], 1, "u\n\nc", "a"),
    ),
    "history": (
        {"instruction": "u", "output": "a", "history": [["u", "a"]]},
        *([U, A, U, A], 3, [U, A, U], "a"),
    ),
    "alpaca with a filled form": (
        {"instruction": "u", "output": "a", "prompt": "### u ### a"},
        *([U, A], 1, "u", "a"),
    ),
    "blank first answer": ({"prompt": "u", "completion": "", "answer": "a"}, [U, A], 1, "u", "a"),
    "repeated prompt": ({"prompt": "u", "completion": [U, A]}, [U, A], 1, "u", "a"),
    "repeated, with a system column": (
        {"system": "s", "prompt": "u", "completion": [U, A]},
        *([S, U, A], 2, "u", "a"),
    ),
    "repeated, with its own system": (
        {"prompt": "u", "completion": [S, U, A]},
        *([S, U, A], 2, [S, U], "a"),
    ),
    "repeated, with its history": (
        {"prompt": "u", "completion": [*EARLIER, U, A]},
        *([*EARLIER, U, A], 3, [*EARLIER, U], "a"),
    ),
    "repeated, without its history": (
        {"prompt": [*EARLIER, U], "completion": [U, A]},
        *([*EARLIER, U, A], 3, [*EARLIER, U], "a"),
    ),
    "document": ({"text": " d\n"}, [], 0, " d\n", None),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(load, name):
    row, *expected = LAYOUTS[name]
    [example] = load([row]).everything
    assert [example.messages, example.context, example.prompt, example.reference] == expected


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ("    y = x\r\n    return y\n", "    y = x\n    return y\n"),
        (
            {"name": "Zoë", "vip": True, "phone": None},
            '{"name": "Zoë", "vip": true, "phone": null}',
        ),
        ({"text": "great", "label": "good"}, '{"text": "great", "label": "good"}'),
        ([{"type": "PER", "text": "Ann"}], '[{"type": "PER", "text": "Ann"}]'),
        ([{"name": "Ann", "role": "CEO"}], '[{"name": "Ann", "role": "CEO"}]'),
        ('[{"from": "A",  "to": "B"}]', '[{"from": "A",  "to": "B"}]'),
        (["a", "b"], '["a", "b"]'),
        ([], "[]"),
        ([{"text": "Paris"}, {"text": "Rome"}], '[{"text": "Paris"}, {"text": "Rome"}]'),
        (PARTS, "Goodbye"),
        (False, "false"),
        (0, "0"),
    ],
)
def test_an_answer_is_kept_whole(load, cell, text):
    rows = [{"prompt": "u", "completion": cell}, {"messages": [U, turn("assistant", cell)]}]
    assert [example.reference for example in load(rows).everything] == [text, text]


@pytest.mark.parametrize(
    "result",
    [
        [],
        [{"text": "one"}, {"text": "two"}],
        [{"type": "text", "text": "hit", "score": 0.9}],
        [{"type": "file", "name": "a.txt"}],
    ],
)
def test_a_tools_result_is_kept_whole(load, result):
    [example] = load([{"messages": [U, turn("tool", result), A]}]).everything
    assert json.loads(example.messages[1]["content"]) == result


def test_a_chat_as_the_answer_replaces_that_of_the_same_chat(load):
    row = {"messages": [U, A], "rejected": [U, turn("assistant", "b")]}
    assert load([row], completion_column="rejected").everything[0].messages == row["rejected"]
    with pytest.raises(InputError, match="line 1: completion holds a chat that does not have the"):
        load([{"prompt": "u", "completion": EARLIER}])


@pytest.mark.parametrize(
    ("more", "warning"),
    [
        (
            {"instruction": "i", "context": "c"},
            '--prompt-template "{instruction} {context} {prompt}"',
        ),
        ({"question": "q"}, "both prompt and question are read from the first"),
        ({"history": [["u", "a"]]}, "The history column"),
        ({"reasoning": "Hm."}, "The reasoning column"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "--chat-template-kwargs sets"),
    ],
)
def test_a_column_that_seems_to_belong_is_not_passed_over_in_silence(load, caplog, more, warning):
    load([{"prompt": "u", "answer": "a"} | more])
    assert warning in caplog.text


@pytest.mark.parametrize(
    "wrapped",
    [
        {"instruction": "Be kind.", "data": [{"prompt": "u", "completion": "a"}]},
        {"conversations": [{"messages": [U, A]}]},
        {"messages": [U, A], "sources": [{"text": "a passage"}]},
    ],
)
def test_a_wrapped_table_is_told_from_a_lone_row(tmp_path, wrapped):
    (path := tmp_path / "rows.json").write_text(json.dumps(wrapped))
    assert [e.messages for e in load_dataset(DataSettings(data=str(path))).everything] == [[U, A]]


@pytest.mark.parametrize(
    "given",
    [
        {"content": "4", "reasoning_content": "Two and two."},
        {"content": "4", "reasoning": "Two and two."},
        {"content": "4", "thinking": "Two and two."},
        {"content": [{"type": "thinking", "thinking": "Two and two."}, {"text": "4"}]},
    ],
)
def test_reasoning(load, given):
    [example] = load([{"messages": [U, {"role": "assistant", "lossMask": 0} | given]}]).everything
    assert example.messages[1] == turn(
        "assistant", "4", reasoning_content="Two and two.", lossMask=0
    )


WEATHER = {"name": "weather", "arguments": {"city": "Paris", "unit": None}}
AS_TEXT = WEATHER | {"arguments": json.dumps(WEATHER["arguments"])}


@pytest.mark.parametrize(
    "message",
    [
        turn("assistant", None, tool_calls=[call(**AS_TEXT)]),
        {"role": "assistant", "tool_calls": [WEATHER]},
        turn("assistant", "", tool_calls=json.dumps([call(**WEATHER)])),
        turn("assistant", None, function_call=AS_TEXT),
        {"from": "function_call", "value": json.dumps(WEATHER)},
    ],
)
def test_tool_calls(load, message):
    tools = [tool("weather", "city")]
    result = {"from": "observation", "value": "18C"}
    rows = [{"messages": [U, message, result, A], "tools": json.dumps([tools[0]["function"]])}]
    whole, cut = load([*rows, {"messages": [U, message], "tools": tools}]).everything
    calling = turn("assistant", "", tool_calls=[call(**WEATHER)])
    assert whole.messages == [U, calling, turn("tool", "18C"), A]
    assert whole.tools == cut.tools == tools
    assert json.loads(cut.reference) == WEATHER


def calling(name, argument):
    asking = turn("user", f'It\'s "{name}"\n}} {{ array(nan), dtype=object')
    calls = [call(name, {argument: "x"}, id="c1")]
    chat = [asking, turn("assistant", "", tool_calls=calls), turn("tool", "y", name=name), A]
    return {"messages": chat, "tools": [tool(name, argument), tool("rest", "seconds")]}


CALLING = [calling("weather", "city"), calling("time", "zone")]
ARROW = pyarrow.Table.from_pylist(CALLING)
WRITERS = {
    "arrow.parquet": lambda path: pyarrow.parquet.write_table(ARROW, path),
    "datasets.parquet": lambda path: datasets.Dataset.from_list(CALLING).to_parquet(path),
    "datasets.jsonl": lambda path: datasets.Dataset(ARROW).to_json(path),
    "datasets.csv": lambda path: datasets.Dataset(ARROW).to_csv(path),
    "pandas.csv": lambda path: pandas.DataFrame(CALLING).to_csv(path),
    "json.csv": lambda path: pandas.DataFrame(CALLING).map(json.dumps).to_csv(path),
    "pandas.xlsx": lambda path: pandas.DataFrame(CALLING).to_excel(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_chats_come_back_as_they_were_before_a_library_saved_them(tmp_path, name):
    WRITERS[name](str(tmp_path / name))
    examples = load_dataset(DataSettings(data=str(tmp_path / name))).everything
    assert [{"messages": e.messages, "tools": e.tools} for e in examples] == CALLING


def test_parquet_pads_no_argument_into_a_completion(tmp_path):
    answers = [row["messages"][1:2] for row in CALLING]
    table = pyarrow.table({"prompt": ["a", "b"], "completion": answers})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    examples = load_dataset(DataSettings(data=str(tmp_path / "a.parquet"))).everything
    assert [example.messages[1:] for example in examples] == answers


def test_a_printed_chat_is_never_run(load, tmp_path):
    code = f"[{{'role': 'user', 'content': open({str(tmp_path / 'made')!r}, 'w').name}}]"
    with pytest.raises(InputError, match="line 1: a chat is cut short or damaged"):
        load([{"messages": code}])
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [turn("user.", "u"), A]}, "the role 'user.' is unknown"),
        ({"messages": [turn("user", [*PARTS, {"type": "image_url"}])]}, "of type 'image_url'"),
        ({"messages": [U, turn("assistant", "", tool_calls=[{"id": 1}])]}, "names no function"),
        ({"messages": [U, A], "tools": "hammer"}, "the tools must be a list"),
        ({"messages": [U, "a"]}, "a list of messages"),
        ({"messages": [U, A], "completion": "b"}, "--completion-column completion"),
        ({"text": "A document."}, "--text-column text"),
    ],
)
def test_a_bad_row_is_named_when_the_data_is_loaded(load, row, cause):
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 5001: .*{cause}"):
        load([{"messages": [U, A]}] * 5000 + [row])


def test_rows_in_differing_layouts_are_all_read(load):
    """The others come long after the rows from which the layout is first guessed."""
    rows = [{"prompt": "u" * 100}] * 5000 + [
        {"prompt": "u", "completion": "a"},
        {"question": "u", "answer": "a"},
        {"instruction": "u", "output": "a"},
        {"messages": [U, A]},
        {"conversations": SHAREGPT},
    ]
    assert [example.messages for example in load(rows).everything[5000:]] == [[U, A]] * 5


def test_shards_in_differing_layouts_are_all_read_and_one_with_no_prompts_is_named(load):
    shards = {"train_1": [{"prompt": "u", "completion": "a"}], "train_2": [{"messages": [U, A]}]}
    assert [example.messages for example in load(shards).everything] == [[U, A]] * 2
    with pytest.raises(InputError, match=r"train_3\.jsonl has no prompt column \(found: body\)"):
        load(shards | {"train_3": [{"body": "u"}]})


def test_text_beside_other_columns_is_ambiguous(load):
    rows = [{"text": "u", "tldr": "a"}]
    with pytest.raises(InputError, match=r"--text-column text.*--prompt-column text"):
        load(rows)
    assert load(rows, text_column="text").everything[0].text == "u"
    assert load(rows, completion_column="tldr").everything[0].messages == [U, A]


def test_a_column_that_looks_needed_is_not_passed_over_in_silence(load, caplog):
    load([{"question": "u", "context": "c", "solution": "a"}])
    assert "--completion-column solution" in caplog.text
    assert '--prompt-template "{question} {context}"' in caplog.text


def test_rewards_get_cells_as_the_file_had_them(load):
    cells = [7, 7.0, "7", 10**30, "2024-01-02", None, True, [1, "a"], {"a": {"b": None}}]
    rows = [{"prompt": "u", "extra": cell, "unused": 1} for cell in cells]
    data = load(rows, columns=["extra"])
    assert repr([example.row.get("extra") for example in data.everything]) == repr(cells)
    assert data.columns == ["prompt", "extra", "unused"]
    assert data.everything[0].row.get("unused") is None
    assert load(rows, columns=None).everything[0].row.get("unused") == 1
