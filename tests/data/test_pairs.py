"""Preference layouts."""

import csv
import json
from functools import partial

import pytest

from mlxcluster.data import DataSettings, load_dataset
from mlxcluster.data.pairs import choose_pair_layout
from mlxcluster.errors import InputError
from tests.support.runs import write_rows


def turn(role):
    return lambda text: {"role": role, "content": text}


system, user, bot = map(turn, ("system", "user", "assistant"))
ASKED, GOOD, BAD = [user("Sky?")], [bot("Blue.")], [bot("Green.")]
EARLIER = [system("Be brief."), user("Sea?"), bot("Wet."), *ASKED]
TEXTS = {"chosen": "Blue.", "rejected": "Green."}


@pytest.fixture
def pairs(tmp_path):
    def load(rows, names=("chosen", "rejected"), suffix="jsonl", **settings):
        path = tmp_path / f"rows.{suffix}"
        if suffix == "jsonl":
            write_rows(path, rows)
        else:
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([["A title"], rows[0], *(x.values() for x in rows)])
        choose = partial(choose_pair_layout, *names)
        return load_dataset(DataSettings(data=str(path), **settings), choose_layout=choose)

    return load


def parts(example):
    return example.prompt_messages, example.messages[example.context :], example.rejected


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Sky?", **TEXTS}, ASKED),
        ({"prompt": EARLIER, "chosen": GOOD, "rejected": BAD}, EARLIER),
        ({"chosen": EARLIER + GOOD, "rejected": EARLIER + BAD, "score": 3}, EARLIER),
        # UltraFeedback's, Orca's, Alpaca's and ShareGPT's.
        (
            {"prompt": "Sky?", "chosen": ASKED + GOOD, "rejected": ASKED + BAD}
            | {"messages": ASKED + GOOD},
            ASKED,
        ),
        ({"system": "Be brief.", "question": "Sky?", **TEXTS}, [EARLIER[0], *ASKED]),
        ({"instruction": "Name it.", "input": "Sky", **TEXTS}, [user("Name it.\n\nSky")]),
        (
            {"conversations": [{"from": "human", "value": "Sky?"}]}
            | {"chosen": [{"from": "gpt", "value": "Blue."}], "rejected": "Green."},
            ASKED,
        ),
        ({"prompt": "Sea?", "chosen": EARLIER + GOOD, "rejected": EARLIER + BAD}, EARLIER),
    ],
)
def test_each_layout_gives_a_prompt_and_two_answers(pairs, row, prompt, suffix):
    if suffix == "csv":
        row = {name.title(): x if isinstance(x, str) else json.dumps(x) for name, x in row.items()}
    [example] = pairs([row], suffix=suffix).everything
    assert parts(example) == (prompt, GOOD, BAD)
    assert example.reference == "Blue."


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
        {"chosen": [*ASKED, *GOOD, user("Sure?"), bot("Yes.")], "rejected": ASKED + BAD},
    ],
)
def test_an_implicit_prompt_is_trls(pairs, row):
    theirs = pytest.importorskip("trl.data_utils").extract_prompt(row)
    [example] = pairs([row]).everything
    if example.text:
        theirs = {k: [(user if k == "prompt" else bot)(text)] for k, text in theirs.items()}
    assert parts(example) == (theirs["prompt"], theirs["chosen"], theirs["rejected"])


def test_columns_can_be_named(pairs):
    row = {"topic": "Sky", "a": "Blue.", "b": "Green."}
    [example] = pairs([row], ("a", "b"), prompt_template="{topic}?").everything
    assert parts(example) == (ASKED, GOOD, BAD)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Sky?", "completion": "Blue."}, "no chosen column .* --chosen-column"),
        ({"prompt": "Sky?", "chosen": "Blue."}, "no rejected column .* --rejected-column"),
        ({"query": "Sky?", **TEXTS}, "line 1: .* not two answers to one .* --prompt-column"),
        ({"chosen": ASKED + GOOD, "rejected": [user("Sea?"), *BAD]}, "not two answers to one"),
        ({"prompt": [*ASKED, bot("It is")], **TEXTS}, "line 1: the prompt ends with an assistant"),
        ({"prompt": "Sky?", "chosen": True, "rejected": False}, "chosen is True"),
        ({"system": "Be brief.", "chosen": "A b", "rejected": "A c"}, "system needs a prompt"),
    ],
)
def test_what_is_no_pair_is_refused(pairs, row, cause):
    with pytest.raises(InputError, match=cause):
        pairs([row])


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_column_that_may_be_the_prompt_is_not_left_out(pairs, suffix):
    row = {"chosen": "It is 4", "rejected": "It is 5", "why_chosen": "It is right", "id": "a7"}
    asked = row | {"problem": "2 + 2"}
    with pytest.raises(InputError, match="--prompt-column problem or --prompt-column chosen"):
        pairs([asked], suffix=suffix)
    [implicit] = pairs([row], suffix=suffix).everything
    [named] = pairs([asked], suffix=suffix, prompt_column="chosen").everything
    assert implicit.text == named.text == "It is"


def test_a_prompt_has_one_split_in_any_layout_and_under_sft(pairs, load):
    rows = [
        {"prompt": f"Sky {i // 2}?", "chosen": f"Blue {i}", "rejected": "No"} for i in range(80)
    ]
    chats = [{k: [user(row["prompt"]), bot(row[k])] for k in TEXTS} for row in rows]
    found = pairs(rows), pairs(chats), load(rows, completion_column="chosen")
    explicit, implicit, sft = ([x.prompt_messages for x in data.test] for data in found)
    assert explicit == implicit == sft != []


def test_the_fingerprint_covers_the_rejected_answer(pairs):
    found = (pairs([{"prompt": "Sky?", **TEXTS, "rejected": x}]) for x in ("Red.", "Tan.", "Red."))
    red, tan, again = (data.train.fingerprint for data in found)
    assert red == again != tan
