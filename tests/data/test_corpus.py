"""Running text from files, folders and tables."""

import gzip
import json
import logging

import pytest

from mlxcluster.data import SourceSettings, corpus, tables
from mlxcluster.errors import InputError
from mlxcluster.models import byte_tokens

TEXT, END = "".join(f"Line {i}: café\n" for i in range(40)), "<|endoftext|>"


@pytest.fixture
def read(tmp_path):
    def texts(files, data="", column=None, **settings):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        source = SourceSettings(data=str(tmp_path / data), **settings)
        splits = corpus.load_corpus(source, column, byte_tokens.encode, 256, 4)
        return [byte_tokens.decode(split.tokens.tolist()) for split in splits]

    return texts


@pytest.mark.parametrize(
    "content",
    [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n"), TEXT.encode("utf-16"), TEXT.encode("cp1252")],
    ids=["clean", "notepad", "utf-16", "windows-1252"],
)
def test_the_last_tenth_of_a_lone_file_is_held_out(read, content):
    train, held_out = read({"book": content}, "book")
    assert train + held_out == TEXT + END
    assert len(held_out.removesuffix(END).encode()) + 1 == (len(TEXT.encode()) + 1) // 10


def test_windows_predict_every_token_once():
    text = corpus.Corpus(byte_tokens.encode("abcdefghij"), 4)
    assert [byte_tokens.decode(row) for row in text.windows(range(len(text)))] == ["abcde", "efghi"]


def test_a_folder_of_text_files(read):
    named = {"wiki.train.raw": "first", "wiki.valid.raw": "second", "README.md": "about"}
    assert read({f"a/{k}": x for k, x in named.items()}, "a") == [f"first{END}", f"second{END}"]
    plain = {"b/2.txt": "two", "b/The train.md": "train", "b/sub/1.TXT": "one", "b/.x.txt": "no"}
    assert "".join(read(plain, "b")) == f"two{END}train{END}one{END}"


def test_no_file_of_a_text_folder_is_passed_over_or_merged_in_silence(read, caplog):
    caplog.set_level(logging.INFO, "mlxcluster")
    books = {"a/1.txt": "one", "a/2.txt.gz": gzip.compress(b"two"), "a/3.pdf": "x", "a/i.csv": "i"}
    assert "".join(read(books, "a")) == f"one{END}two{END}"
    assert "1.txt, 2.txt.gz." in caplog.text
    assert "not read: 3.pdf, i.csv." in caplog.text

    splits = {"b/train.txt": "first", "b/test.txt": "second", "b/more.txt": "third"}
    with pytest.raises(InputError, match=r"no clear split: more\.txt"):
        read(splits, "b")
    joined = read({}, "b", train_split="train+more.txt")
    assert joined == [f"first{END}third{END}", f"second{END}"]
    with pytest.raises(InputError, match=r"ambiguous: train\.txt, train_old\.txt"):
        read({"c/train.txt": "first", "c/train_old.txt": "second"}, "c")
    with pytest.raises(InputError, match="has no train split"):
        read({"d/valid.txt": "first", "d/test.txt": "second"}, "d")


def test_the_encoding_can_be_given(read):
    assert read({"a.txt": "ą ś ź".encode("l2")}, "a.txt", encoding="l2") == [f"ą ś ź{END}", ""]
    assert read({"a.csv": "text\ną ś ź".encode("l2")}, "a.csv", encoding="l2")[0] == f"ą ś ź{END}"


def test_the_limit_is_on_the_text_and_not_on_its_compressed_file(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 1000)
    with pytest.raises(InputError, match=r"a\.txt\.gz is over"):
        read({"a.txt.gz": gzip.compress(b"a" * 1001)})


def test_a_tables_rows_are_documents(read):
    rows = "".join(json.dumps({"id": 1, "Text": text}) + "\n" for text in ("one", "", "two"))
    files = {"train.jsonl": rows, "test.csv": "id;text\n1;three\n", "README.md": "about"}
    assert read(files) == [f"one{END}two{END}", f"three{END}"]
    assert read({"p.csv": "id,body\n1,four\n"}, "p.csv", "Body") == [f"four{END}", ""]


def test_long_text_is_tokenized_in_pieces_that_end_with_a_line(monkeypatch, tmp_path):
    monkeypatch.setattr(corpus, "PIECE_CHARS", 100)
    (tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    pieces = []

    def encode(text):
        pieces.append(text)
        return byte_tokens.encode(text)

    corpus.load_corpus(SourceSettings(data=str(tmp_path)), None, encode, 256, 4)
    assert "".join(pieces) == TEXT
    assert len(pieces) > 3
    assert all(piece.endswith("\n") for piece in pieces)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "abc", "has 4 tokens to train on, and one sequence takes 5"),
        ("a.txt", " \n", "has 0 tokens"),
        ("a.docx", b"PK\x03\x04\0\0", "is not text"),
        ("a.csv", "id,body\n1,x\n", r"no text column \(found: id, body\). .* --text-column"),
    ],
)
def test_bad_files_are_named_with_the_cause(read, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read({name: content}, name)
