"""Which split a row falls in, what is held out, and what is known without building an example."""

import hashlib
import sys

import pyarrow.parquet
import pytest

from mlxcluster.data import DataSettings, load_dataset, store


def chat(*texts, system=None):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


def asking(*prompts):
    return [{"prompt": prompt, "completion": "a"} for prompt in prompts]


def prompts(examples):
    return [example.prompt_messages[-1]["content"] for example in examples]


def tenth(text):
    return int(hashlib.sha256(text.encode()).hexdigest()[:16], 16) % 10


SPACES = "".join(filter(str.isspace, map(chr, range(sys.maxunicode))))
PARTS = [{"type": "text", "text": "Post"}, {"type": "text", "text": "number"}]
# A row for each number, the text that is hashed for it, and the settings.
HASHED = {
    "spaces": (lambda n: {"prompt": f"{SPACES}Pöst{SPACES}{n}\n"}, "Pöst {}", {}),
    "nul": (lambda n: {"prompt": f"a\0  {n}"}, "a\0 {}", {}),
    "number": (lambda n: {"question": n, "answer": 1}, "{}", {}),
    "system column": (lambda n: {"system": "s", "prompt": f"Post {n}"}, "Post {}", {}),
    "chat": (lambda n: chat("Hi", "Yes?", f"Post {n}", "a", system="s"), "s Hi Yes? Post {}", {}),
    "parts": (lambda n: chat(PARTS, "", str(n)), "Post number {}", {}),
    "ultrachat": (lambda n: {"prompt": f"P{n}"} | chat(f"P{n}", "a", "And?", "b"), "P{}", {}),
    "template": (lambda n: {"a": " x ", "b": n}, "x:{}", {"prompt_template": "{a}:{b}"}),
    "alpaca": (lambda n: {"instruction": "Add", "input": n, "output": 1}, "Add {}", {}),
    "document": (lambda n: {"text": f"Post\n{n}"}, "Post {}", {"text_column": "text"}),
}


@pytest.mark.parametrize("name", HASHED)
def test_a_lone_table_is_split_by_the_documented_hash(load, name):
    row, hashed, settings = HASHED[name]
    data = load([row(n) | {"n": n} for n in range(100)], columns=["n"], **settings)
    found = [[e.row.get("n") for e in split] for split in (data.train, data.validation, data.test)]
    tenths = [tenth(hashed.format(n)) for n in range(100)]
    assert found == [[n for n in range(100) if tenths[n] in some] for some in (range(8), [8], [9])]


def test_held_out_rows_that_are_trained_on_are_left_out_and_counted(load, caplog):
    files = {
        "train": [*asking("Same  Prompt", "1 23"), chat("First", "a", "Second", "b")],
        "validation": [*asking("first", "in both", "own"), chat("first", "A", "second", "c")],
        "test": asking("new", " same\nprompt", "In both", "12 3", "Second"),
    }
    data = load(files)
    assert len(data.train) == 3
    assert prompts(data.validation) == ["own"]
    assert prompts(data.test) == ["new", "In both", "12 3", "Second"]
    assert "Test rows whose prompt is also a training prompt are left out: 1 of 5" in caplog.text
    assert "test.jsonl, line 2" in caplog.text
    assert "also a training prompt are left out: 2 of 4" in caplog.text
    assert "also a test prompt are left out: 1 of 2" in caplog.text
    kept = load(files, keep_overlap=True)
    assert (len(kept.validation), len(kept.test)) == (4, 5)


def test_a_system_column_tells_prompts_apart_as_a_system_message_does(load):
    train, test = ([{"system": name, "prompt": "Sum up"} for name in x] for x in ("AB", "BC"))
    assert [e.messages[0]["content"] for e in load({"train": train, "test": test}).test] == ["C"]


def test_system_messages_tell_prompts_apart_only_if_both_have_one(load):
    train = [chat("Sum up", system="Report A"), chat("Bare"), chat("Briefed", system="s")]
    test = [chat("Sum up", system=f"Report {name}") for name in "AB"]
    test += [chat("Bare", system="s"), chat("Briefed")]
    [kept] = load({"train": train, "test": test}).test
    assert kept.messages == test[1]["messages"]


def test_shared_prompts_are_found_across_data_sets(load):
    mine, other = load(asking("a", "b", "c")), load([chat("B", "x", "more", "y"), chat("c")])
    assert mine.everything.shares_prompt(other.everything).tolist() == [False, True, True]
    assert mine.everything.shares_prompt(other.everything[1:]).tolist() == [False, False, True]


def test_a_folder_of_test_rows_is_all_test(load):
    data = load({"test": asking(*map(str, range(500)))}, validation_from_train=True)
    assert (len(data.train), len(data.validation), len(data.test)) == (0, 0, 500)


@pytest.mark.parametrize(("count", "expected"), [(300, None), (9000, 256)])
def test_validation_is_carved_out_of_training_by_the_hash(load, count, expected):
    texts = [f"Post {n}" for n in range(count)]
    data = load({"train": asking(*texts * 2), "test": asking("t")}, validation_from_train=True)
    held = prompts(data.validation)
    assert {tenth(text) for text in held} == {8}
    assert len(held) == (expected or 2 * sum(tenth(text) == 8 for text in texts))
    left = set(texts) - set(held)
    assert prompts(data.train) == [text for text in texts * 2 if text in left]
    assert prompts(data.test) == ["t"]


def test_carving_leaves_neither_split_empty(load):
    for n in range(40):
        rows = asking(f"a{n}", f"A{n} ", f"b{n}")
        data = load({"train": rows, "test": asking("t")}, validation_from_train=True)
        assert sorted(map(prompts, (data.train, data.validation))) == [
            [f"a{n}", f"A{n} "],
            [f"b{n}"],
        ]
    alone = load({"train": asking("a", "a"), "test": asking("t")}, validation_from_train=True)
    assert (len(alone.train), len(alone.validation)) == (2, 0)


def test_a_sample_is_spread_nested_and_fixed(load):
    examples = load(asking(*map(str, range(40_000)))).everything

    def splitmix64(state):
        z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    assert splitmix64(0) == 0xE220A8397B1DCDAF  # The generator's published first output.
    order = sorted(range(len(examples)), key=splitmix64)
    for most in (0, 5, 200):
        assert list(map(int, prompts(examples.sample(most)))) == sorted(order[:most])
    assert len(examples.sample(None)) == len(examples.sample(50_000)) == 40_000


def test_the_fingerprint_is_of_the_examples_alone(load, tmp_path):
    rows = [{"prompt": f"Post {n}", "completion": "a", "extra": n} for n in range(9000)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "p.parquet", 700)
    parquet = load_dataset(DataSettings(data=str(tmp_path / "p.parquet")), columns=None)
    assert parquet.train.fingerprint == load(rows).train.fingerprint

    thinking = chat("u", "a")
    thinking["messages"][1]["reasoning_content"] = "r"
    others = [*asking("u", "U", "u "), chat("u", "a"), chat("a", "u"), {"text": "u"}, thinking]
    others += [{"prompt": "u"}, chat("u", "a") | {"tools": [{"name": "t"}]}]
    assert len({load([row]).everything.fingerprint for row in others}) == len(others)


ODD_TEXTS = ["a", " É\r\nb ", "", " ", None, 5, "[1]", '[{"role": "user", "content": "x"}]']
ODD_ANSWERS = [*ODD_TEXTS[:-1], '[{"role": "assistant", "content": "x"}]']
ODD_ROWS = {
    "pairs": [{"prompt": p, "completion": c} for p in ODD_TEXTS for c in ODD_ANSWERS],
    "prompts": [{"prompt": p, "system": s} for p in ODD_TEXTS for s in (None, "", "s")],
    "alpaca": [
        {"instruction": p, "input": i, "output": "a", "system": s}
        for p in [*ODD_TEXTS, "a\r"]
        for i in ODD_TEXTS
        for s in ("", "s")
    ],
    "documents": [{"text": text} for text in ODD_TEXTS],
    "surrogates": asking("a", "b\ud83d"),
    "chats": [
        chat(*[first, last] * turns, *more, system=system)
        for first in ODD_TEXTS
        for last in ODD_TEXTS
        for turns, more, system in ((1, (), None), (3, (), "s"), (1, ("u",), None))
    ],
    "sharegpt": [
        {"conversations": [{"from": "human", "value": "u"}, {"from": "gpt", "value": "a"}]}
    ],
}


@pytest.mark.parametrize("name", ODD_ROWS)
def test_the_index_agrees_with_the_examples_with_and_without_the_shortcut(load, monkeypatch, name):
    quick = load(ODD_ROWS[name]).everything
    monkeypatch.setattr(store, "plain_rows", lambda cells, layout: [])
    full = load(ODD_ROWS[name]).everything
    for field in ("key", "bare_key", "digest", "size", "tenth"):
        assert quick.field(field).tolist() == full.field(field).tolist()
    assert quick.has_reference().tolist() == [e.reference is not None for e in full]
    assert quick.has_answer().tolist() == [e.has_answer for e in full]
