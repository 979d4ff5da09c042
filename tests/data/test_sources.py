"""Folders and lone files, and the splits that they give."""

import hashlib
import logging
import shutil

import pytest

from mlxcluster.cli.inputs import pack
from mlxcluster.data import DataSettings, SourceSettings, load_dataset
from mlxcluster.data.locate import locate
from mlxcluster.errors import InputError
from tests.support.runs import write_rows


def prompts(path):
    data = load_dataset(DataSettings(data=str(path)))
    return [[e.prompt for e in split] for split in (data.train, data.validation, data.test)]


def folder_of(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(root / name, [{"prompt": name}])
    return root


def located(folder, config="", **settings):
    splits = locate(SourceSettings(data=f"{folder}{config}", **settings))
    return {
        split: " ".join(file.relative_to(folder).as_posix() for file in files)
        for split, files in splits.items()
    }


@pytest.fixture
def splits_of(tmp_path, caplog):
    """Also checks that a node that joins finds the same in what it is sent, and is sent no more."""

    def splits(folder, config="", **settings):
        caplog.set_level(logging.INFO, "mlxcluster")
        found = located(folder, config, **settings)
        bundle = pack({"data": f"{folder}{config}", **settings})
        for place, file in bundle.files.items():
            (tmp_path / "joiner" / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, tmp_path / "joiner" / place)
        [copy] = bundle.copies.values()
        assert located(tmp_path / "joiner" / copy, config, **settings) == found
        sent = {file.relative_to(folder).as_posix() for file in bundle.files.values()}
        assert sent - {"README.md", "dataset_dict.json"} == set(" ".join(found.values()).split())
        shutil.rmtree(tmp_path / "joiner")
        return found

    return splits


SPARK = "part-0000{}-3f2a9c1e-77aa-4b1d-9e0f-0123456789ab-c000.snappy.parquet"
LITTER = "README.md LICENSE ._train.jsonl .git/x.json _SUCCESS .part-00000.crc dataset_info.json"


@pytest.mark.parametrize(
    "splits",
    [
        {"train": "Train.JSONL", "validation": "posts_valid.jsonl.gz"},
        {"train": "train_1.jsonl train_2.csv", "test": "test.parquet"},
        {"train": "data/train-0.jsonl data/train-1.jsonl", "validation": "data/dev-0.jsonl"},
        {"train": "c4-train.00000-of-00002.json.gz c4-train.00001-of-00002.json.gz"},
        {"train": "train-00000-of-00002-a09b74b3ef9c.parquet train-00001-of-00002-0b1c2d3e.csv"},
        {"train": "train/a.jsonl train/more/b.csv", "test": "test/a.jsonl"},
        {"train": "training_data/train.csv", "test": "training_data/test.csv"},
        {"train": "a/b/c/train_sft.csv", "test": "a/b/c/test_sft.csv"},
        {"train": f"train.parquet/{SPARK.format(0)} train.parquet/{SPARK.format(1)}"},
        {"test": "test.jsonl"},
        {"validation": "val.jsonl", "test": "test.jsonl"},
        {"all": "posts.csv"},
        {"all": "license_plates.csv"},
        {"all": "part-00000.parquet part-00001.parquet"},
        {"all": "part.0.parquet part.1.parquet"},
        {"all": "0000.parquet 0001.parquet"},
        {"all": f"{SPARK.format(0)} {SPARK.format(1)}"},
    ],
    ids=str,
)
def test_a_folders_files_find_their_splits(tmp_path, splits_of, caplog, splits):
    assert splits_of(folder_of(tmp_path / "d", " ".join([LITTER, *splits.values()]))) == splits
    assert "WARNING" not in caplog.text
    for files in splits.values():
        assert " " not in files or files.replace(" ", ", ") in caplog.text, "joining is logged"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a.jsonl b.jsonl", r"no train file \(found: a.jsonl, b.jsonl\).*--train-split"),
        ("train.jsonl more_posts.jsonl", r"no clear split: more_posts.jsonl.*train\+more_posts"),
        ("test.jsonl posts.jsonl", "no clear split: posts.jsonl"),
        ("data/train.jsonl more.jsonl", "no clear split: more.jsonl"),
        ("train.jsonl train_test.jsonl", "no clear split: train_test.jsonl"),
        ("train/a.jsonl train/test.jsonl", "no clear split: train/test.jsonl"),
        ("train.jsonl old.xls", "no clear split: old.xls"),
        (
            "train.jsonl train_old.jsonl train_test.jsonl",
            "ambiguous: train.jsonl, train_old.jsonl, train_test.jsonl.*--train-split",
        ),
        ("train.csv train.jsonl", "ambiguous: train.csv, train.jsonl"),
        ("train/a.csv train/a.jsonl", "ambiguous: train/a.csv, train/a.jsonl"),
        ("train/a.csv train.csv", "ambiguous"),
        ("train.csv train_2.csv", "ambiguous"),
        ("train_v1.csv train_v2.csv", "ambiguous"),
        ("train_100.csv train_500.csv", "ambiguous"),
        ("train-0-of-1.csv train-1-of-2.csv", "ambiguous"),
        ("train.csv dev.csv val.csv", "validation split .* ambiguous.*--validation-split"),
        ("train_1.csv train_2.xls", "format that is not read: train_2.xls"),
        ("en/train.jsonl de/train.jsonl", "the subsets de, en"),
        ("notes.txt posts.zip", r"holds no JSONL.*notes.txt, posts.zip"),
    ],
)
def test_an_unclear_folder_is_explained(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        located(folder_of(tmp_path, names))


@pytest.mark.parametrize(
    "other", ["socratic/train.jsonl", "a/b/c/more.csv", "metadata.json", "more.zip", "train.sav"]
)
def test_what_lies_aside_is_named(tmp_path, splits_of, caplog, other):
    folder = folder_of(tmp_path / "d", f"main/train.jsonl {other}")
    assert splits_of(folder) == {"train": "main/train.jsonl"}
    assert f"not read: {other}." in caplog.text


def test_a_broken_link_is_not_taken_for_a_missing_shard(tmp_path):
    (folder_of(tmp_path, "train_1.csv") / "train_2.csv").symlink_to("gone.csv")
    with pytest.raises(InputError, match=r"train_2\.csv is a link that leads nowhere"):
        located(tmp_path)


def test_a_runs_own_output_is_not_data(tmp_path):
    folder_of(tmp_path, "posts.csv checkpoints/m/train-1/metrics.jsonl eval-rollouts/r/a.json")
    assert located(tmp_path) == {"all": "posts.csv"}


@pytest.mark.parametrize(
    ("settings", "splits", "unread"),
    [
        (
            {"train_split": "train_sft"},
            {"train": "train_sft-0.csv train_sft-1.csv", "test": "test_sft.csv"},
            "test_gen.csv train_gen.csv",
        ),
        (
            {"test_split": "test_gen"},
            {"train": "train_gen.csv", "test": "test_gen.csv"},
            "test_sft.csv train_sft.csv",
        ),
        ({"train_split": "train.csv"}, {"train": "train.csv", "test": "test.csv"}, "train.jsonl"),
        ({"train_split": "train+more.csv"}, {"train": "train.csv more.csv"}, "old.csv"),
        ({"train_split": "*"}, {"train": "a.csv x/b.csv", "test": "test.csv"}, ""),
        (
            {"train_split": "a", "validation_split": "b"},
            {"train": "a.csv", "validation": "b/1.csv"},
            "",
        ),
        ({"train_split": "test"}, {"train": "test.csv"}, "train.csv"),
        ({"train_split": "c++[1]"}, {"train": "c++[1].csv"}, "c.csv"),
        (
            {"train_split": "de/train"},
            {"train": "de/train.csv", "test": "de/test.csv"},
            "en/test.csv en/train.csv",
        ),
    ],
    ids=str,
)
def test_splits_can_be_named(tmp_path, splits_of, caplog, settings, splits, unread):
    folder = folder_of(tmp_path / "d", " ".join([unread, *splits.values()]))
    assert splits_of(folder, **settings) == splits
    assert not unread or f"not read: {unread.replace(' ', ', ')}." in caplog.text


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ("", {"train_split": "trian"}, "--train-split trian is not in .* which has a, train"),
        ("", {"train_split": "train"}, "ambiguous: train.csv, train.jsonl"),
        ("", {"train_split": "a", "test_split": "a"}, "--train-split and --test-split both name"),
        ("a.csv", {"test_split": "a"}, "--test-split a names nothing: .* is one file"),
    ],
)
def test_a_wrong_name_of_a_split_is_explained(tmp_path, data, settings, message):
    with pytest.raises(InputError, match=message):
        located(folder_of(tmp_path, "a.csv train.csv train.jsonl") / data, **settings)


CARD = """---
configs:
- config_name: chat
  default: true
  data_files:
  - {split: train_sft, path: "data/a-*"}
  - {split: test_sft, path: [data/c.jsonl, ./data/b.jsonl]}
  - {split: train_gen, path: "gen/**/*.jsonl"}
  - {split: test_gen, path: data/d.jsonl}
- config_name: small
  data_dir: data
  data_files: d.jsonl
---
"""


@pytest.fixture
def clone(tmp_path):
    names = "data/a-x.jsonl data/a-y.jsonl data/b.jsonl data/c.jsonl data/d.jsonl gen/1/2/e.jsonl"
    folder = folder_of(tmp_path / "clone", names)
    (folder / "README.md").write_text(CARD)
    return folder


@pytest.mark.parametrize(
    ("config", "named", "theirs"),
    [
        ("chat", "train_sft", {"train": "train_sft", "test": "test_sft"}),
        (None, "train_gen", {"train": "train_gen", "test": "test_gen"}),
        ("small", None, {"train": "train"}),
    ],
)
def test_a_card_gives_what_datasets_loads(
    tmp_path, monkeypatch, clone, splits_of, config, named, theirs
):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    loaded = datasets.load_dataset(str(clone), config, cache_dir=str(tmp_path / "cache"))
    expected = {split: " ".join(loaded[name]["prompt"]) for split, name in theirs.items()}
    assert splits_of(clone, f":{config}" if config else "", train_split=named) == expected


def test_what_a_card_leaves_open_is_explained(clone, caplog):
    with pytest.raises(InputError, match=r"ambiguous: train_sft, train_gen.*--train-split"):
        located(clone)
    with pytest.raises(InputError, match="has the configs chat, small"):
        located(clone, ":big")
    located(folder_of(clone, "extra.csv"), ":small")
    assert "not read: extra.csv." in caplog.text
    (clone / "README.md").write_text("---\nconfigs: [1\n---\n")
    with pytest.raises(InputError, match=r"README\.md .* cannot be read"):
        located(clone)


def test_a_saved_dataset_is_read_without_what_else_the_library_left(tmp_path, splits_of, caplog):
    import datasets

    texts, folder = [f"post {i}" for i in range(9)], tmp_path / "saved"
    datasets.Dataset.from_dict({"prompt": ["old", "older"]}).save_to_disk(folder, num_shards=2)
    datasets.Dataset.from_dict({"prompt": texts}).save_to_disk(folder, num_shards=3)
    datasets.load_from_disk(folder).map(lambda _: {"prompt": "mapped"})
    assert len(list(folder.glob("*.arrow"))) > 5
    assert splits_of(folder)["all"].count(".arrow") == 3
    assert [e.prompt for e in load_dataset(DataSettings(data=str(folder))).everything] == texts
    assert "not read: data-00000-of-00002.arrow, data-00001-of-00002.arrow." in caplog.text

    (folder / "data-00001-of-00003.arrow").unlink()
    with pytest.raises(InputError, match=r"saved is damaged.*data-00001-of-00003"):
        located(folder)


def test_a_saved_dataset_dict_gives_its_splits(tmp_path, splits_of, caplog):
    import datasets

    names, folder = ("train", "train_gen", "test", "extra"), tmp_path / "saved"
    splits = {name: datasets.Dataset.from_dict({"prompt": [name]}) for name in names}
    datasets.DatasetDict(splits).save_to_disk(folder)
    assert prompts(folder) == [["train"], [], ["test"]]
    assert "not read: train_gen, extra." in caplog.text
    shard = "{}/data-00000-of-00001.arrow".format
    expected = {"train": shard("train"), "validation": shard("extra"), "test": shard("test")}
    assert splits_of(folder, validation_split="extra") == expected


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
    with pytest.raises(InputError, match=r"~nobody-here/posts\.csv does not exist"):
        prompts("~nobody-here/posts.csv")
