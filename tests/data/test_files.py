"""A file as people really save it reads like a clean one, or is explained."""

import csv
import io
import json

import pyarrow.parquet
import pytest

from mlxcluster.data import DataSettings, load_dataset
from mlxcluster.errors import InputError

PAIRS = [('Café, "closed"; why?\nSince 2 pm', "Shut"), ("a\tb | c", "007"), ("NA", "x")]
ROWS = [{"prompt": p, "completion": c} for p, c in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("prompt", "completion"), rows=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def pairs(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        data = load_dataset(DataSettings(data=str(tmp_path / name), **settings))
        found = [(e.prompt, e.reference) for e in [*data.train, *data.validation, *data.test]]
        return sorted(found, key=str)

    return pairs


ORDINARY = {
    "clean.jsonl": JSONL,
    "bom-crlf-blanks.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n") + "{}\n",
    "utf16.jsonl": JSONL.encode("utf-16"),
    "joined.jsonl": JSONL.replace("\n", "\n\ufeff", 1),
    "mixed-case.jsonl": JSONL.replace('"prompt"', '"Prompt"', 1),
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pasted.csv": f"```csv\n{table()}```\n",
    "clean.csv": table(),
    "clean.tsv": table("\t"),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "excel.csv": "\ufeff" + table().replace("\n", "\r\n"),
    "excel-hint.csv": "sep=;\n" + table(";"),
    "old-mac.csv": table().replace("\n", "\r"),
    "windows-1252.csv": table().encode("cp1252"),
    "unicode-text.tsv": table("\t").encode("utf-16"),
    "capitals.csv": table(header=(" Prompt", "COMPLETION ")),
    "title.csv": "Posts, May 2026\n,\n\n" + table(),
    "title-semicolons.csv": "Posts, exported, by me;\n" + table(";"),
    "empty-rows.csv": table(rows=[("", ""), *PAIRS, (), (" ", "")]),
    "empty-columns.csv": table(
        header=("", "prompt", "completion", ""), rows=[("", *p, "") for p in PAIRS]
    ),
    "two-exports.csv": table(rows=PAIRS[:1]) + table(rows=PAIRS[1:]),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files_read_alike(read, name):
    assert read(name, ORDINARY[name]) == sorted(PAIRS, key=str)


def test_parquet(read):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), sink)
    assert read("posts.parquet", sink.getvalue()) == sorted(PAIRS, key=str)


def test_quotes_in_an_unquoted_tsv_are_text(read):
    assert read("p.tsv", 'prompt\tcompletion\n"Hi" she said\tx\n') == [('"Hi" she said', "x")]


def test_one_column_keeps_its_semicolons(read):
    assert read("p.csv", "prompt\na; b\nc; d\n") == [("a; b", None), ("c; d", None)]


BAD = {
    "columns.csv": ("id,body,tldr\n1,a,b\n", "no prompt column (found: id, body, tldr)"),
    "title.csv": ("Posts\nid;body\n1;a\n2;b\n", "no prompt column (found: id, body)"),
    "twice.csv": ("prompt,Prompt\na,b\n", "line 1: two columns are named prompt"),
    "wide.csv": ("prompt,completion\na,b\nc,d,e\n", "line 3, has 3 cells under 2 columns"),
    "unclosed.csv": ('prompt,completion\na,b\n"c,d\ne,f\n', "line 3: a quoted cell is not closed"),
    "cut.jsonl": ('{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "line 2, is not valid JSON"),
    "strings.json": ('["a", "b"]', "row 1, must be an object"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), "several tables (train, test)"),
    "deep.json": ("[" * 200_000, "line 1"),
    "chat.jsonl": ('{"prompt": [{"from": "human"}]}', "line 1: a prompt must be text"),
    "damaged.jsonl": (JSONL.encode() + b'{"prompt": "\xff"}', "line 4, is not valid UTF-8"),
    "empty.jsonl": ("\n", "has no rows"),
    "header.csv": ("prompt,completion\n", "has no rows"),
    "blank.csv": ("prompt,completion\n,a\n", "is empty"),
    "fake.parquet": ("prompt\na\n", "not valid Parquet"),
    "fake.arrow": ("prompt\na\n", "not valid Arrow"),
    "book.xlsx": ("PK", "not a valid Excel workbook"),
    "book.ods": ("PK", "is not a JSONL, JSON, CSV, TSV, Excel (.xlsx), Parquet or Arrow file"),
    "comma.json": ('[{"prompt": "a"}\n{"prompt": "b"}]', "line 2, is not valid JSON"),
    "two-lists.json": (json.dumps(ROWS) + "\n" + json.dumps(ROWS), "line 2, is not valid JSON"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_named_with_the_cause(read, name):
    content, cause = BAD[name]
    with pytest.raises(InputError) as error:
        read(name, content)
    assert name in str(error.value)
    assert cause in str(error.value)


def test_named_columns(read):
    options = {"prompt_column": "post_body", "completion_column": "tldr"}
    assert read("p.csv", "Id,Post Body,TLDR\n1,a,b\n", **options) == [("a", "b")]


def test_a_template_reaches_columns_and_nothing_else(read):
    text = "Subject line,body\nHi,{body} {0.__class__}\n"
    template = "{{{subject line}}}: {body}"
    assert read("p.csv", text, prompt_template=template) == [("{Hi}: {body} {0.__class__}", None)]
    with pytest.raises(InputError, match=r"no body\.__class__ column"):
        read("p.csv", text, prompt_template="{body.__class__}")


def test_a_chats_last_answer_is_its_reference(read):
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
    answered = [*chat, {"role": "assistant", "content": [{"type": "text", "text": "a"}]}]
    assert read("p.jsonl", json.dumps({"messages": answered})) == [(chat, "a")]
    assert read("p.csv", table(header=["prompt"], rows=[[json.dumps(answered)]])) == [(chat, "a")]


def test_a_row_with_no_prompt_is_skipped_and_counted(read, caplog):
    assert read("p.csv", "prompt,completion\na,b\n,c\n") == [("a", "b")]
    assert "skipped: 1, the first at" in caplog.text
    assert "p.csv, line 3" in caplog.text


def test_a_cell_that_looks_like_a_column_name_does_not_move_the_header(read):
    text = "prompt,kind,notes\nWhy?,question,\nWrite,task,\nSing,task,\n"
    assert [prompt for prompt, _ in read("p.csv", text)] == ["Sing", "Why?", "Write"]


def test_a_csv_cell_keeps_its_indent_unless_the_file_is_typed_with_spaces(read):
    assert read("p.csv", "prompt,completion\nf():,    pass\n") == [("f():", "    pass")]
    assert read("p.csv", 'prompt, completion\na, b\nc, "d, e"\n') == [("a", "b"), ("c", "d, e")]
    assert read("p.csv", 'prompt,completion\nc, "d, e"\n') == [("c", "d, e")]


def test_the_encoding_that_is_named_is_used(read):
    content = "prompt\nЖ\n".encode("koi8-r")
    assert read("p.csv", content, encoding="koi8-r") == [("Ж", None)]
