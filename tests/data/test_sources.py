"""Folders, lone files and the hub, and the splits that they give."""

import hashlib
import json

import pytest

from mlxcluster.data import DataSettings, load_dataset
from mlxcluster.errors import InputError
from tests.support.hub import hub
from tests.support.runs import write_rows


def prompts(path):
    data = load_dataset(DataSettings(data=str(path)))
    return [[e.prompt for e in split] for split in (data.train, data.validation, data.test)]


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(root / name, [{"prompt": name}])
    return root


@pytest.mark.parametrize(
    ("splits", "ignored"),
    [
        (
            [["train.jsonl"], [], ["test.jsonl"]],
            ["._train.jsonl", "dataset_info.json", "train.json"],
        ),
        ([["Train.JSONL"], ["posts_valid.jsonl"], []], ["latest.jsonl"]),
        ([["data/train-0.jsonl", "data/train-1.jsonl"], ["data/dev-0.jsonl"], []], []),
        ([["train/a.jsonl"], [], ["test/a.jsonl"]], []),
        ([["main/train.jsonl"], [], ["main/test.jsonl"]], ["socratic/train.jsonl"]),
    ],
)
def test_a_folders_files_find_their_splits(tmp_path, splits, ignored):
    assert prompts(folder_of(tmp_path, *ignored, *(name for s in splits for name in s))) == splits


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jsonl", "b.jsonl"], r"no train file \(found: a.jsonl, b.jsonl\)"),
        (["en/train.jsonl", "de/train.jsonl"], "the subsets de, en"),
        (["notes.txt"], "holds no JSONL"),
    ],
)
def test_an_unclear_folder_is_explained(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        prompts(folder_of(tmp_path, *names))


def test_a_lone_file_is_split_by_the_documented_hash(tmp_path):
    texts = [f"post {i}" for i in range(300)] + ["post 7"]
    write_rows(tmp_path / "posts.jsonl", [{"prompt": text} for text in texts])

    def tenth(text):
        return int(hashlib.sha256(text.encode()).hexdigest()[:16], 16) % 10

    expected = [[t for t in texts if tenth(t) in tenths] for tenths in (range(8), [8], [9])]
    assert prompts(tmp_path / "posts.jsonl") == expected
    assert all(expected)


def test_training_is_never_left_empty(tmp_path):
    for i in range(30):
        write_rows(tmp_path / "one.jsonl", [{"prompt": f"post {i}"}])
        assert prompts(tmp_path / "one.jsonl") == [[f"post {i}"], [], []]


def test_a_missing_file_is_not_taken_for_a_hub_name():
    with pytest.raises(InputError, match=r"data/posts\.csv does not exist"):
        prompts("data/posts.csv")


def sums_on_the_hub(path):
    files = {
        f"{subset}/{split}-00000-of-00001.jsonl": json.dumps({"question": f"{subset} {split}"})
        for subset in ("main", "socratic")
        for split in ("train", "test")
    }
    if path.startswith("/api/datasets/owner/sums/tree/"):
        entries = [
            {"type": "file", "path": k, "size": len(v), "oid": "0"} for k, v in files.items()
        ]
        return json.dumps(entries)
    return files.get("/".join(path.split("/")[-2:]))


def test_a_hub_data_set_through_the_real_client(tmp_path):
    script = """
import sys
from mlxcluster.data import DataSettings, load_dataset
data = load_dataset(DataSettings(data=sys.argv[1]))
print(data.train[0].prompt, data.test[0].prompt, sep=", ")
"""
    with hub(sums_on_the_hub, script, tmp_path) as fetch:
        assert fetch("owner/sums") == "main train, main test"
        assert not list(tmp_path.rglob("socratic")), "only the chosen subset is downloaded"
        assert fetch("owner/sums:socratic") == "socratic train, socratic test"
        assert "--data owner/other is no file or folder here" in fetch("owner/other")
    assert fetch("owner/sums", HF_HUB_OFFLINE="1") == "main train, main test"
