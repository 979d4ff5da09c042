"""Files of many batches read like small ones, and memory does not follow their size."""

import csv
import gzip
import json
import random
import subprocess
import sys

import numpy as np
import pyarrow.feather
import pyarrow.parquet
import pytest

from mlxcluster.data import DataSettings, load_dataset
from mlxcluster.data.formats import window
from mlxcluster.data.tables import read_table
from mlxcluster.errors import InputError
from tests.support.matrices import long_matrix


def random_rows(count):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices('ab é,;"\n\\😀', k=rng.choice([3, 30, 300]))) + "."

    return [{"prompt": text(), "completion": " " + text()} for _ in range(count)]


def write(path, rows):
    if path.suffix in (".parquet", ".arrow"):
        table = pyarrow.Table.from_pylist(rows)
        writers = {".parquet": pyarrow.parquet.write_table, ".arrow": pyarrow.feather.write_feather}
        return writers[path.suffix](table, path)
    with (gzip.open if path.suffix == ".gz" else open)(
        path, "wt", encoding="utf-8", newline=""
    ) as f:
        if ".jsonl" in path.name:
            return f.writelines(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
        if ".json" in path.name:
            return json.dump({"version": 1234.5, "data": rows} if "wrap" in path.name else rows, f)
        writer = csv.DictWriter(f, list(rows[0]), delimiter="\t" if ".tsv" in path.name else ",")
        writer.writeheader()
        return writer.writerows(rows)


TEXT_FILES = ["a.jsonl", "a.jsonl.gz", "a.json", "wrapped.json", "a.csv", "a.csv.gz", "a.tsv"]


@pytest.mark.parametrize("name", [*TEXT_FILES, "a.parquet", "a.arrow"])
def test_every_row_of_many_batches_is_found_again(tmp_path, name):
    rows = random_rows(1500)
    rows[1000]["prompt"] = "Long,\n" * 50_000
    write(tmp_path / name, rows)
    examples = load_dataset(DataSettings(data=str(tmp_path / name))).everything
    assert [{"prompt": e.prompt, "completion": e.reference} for e in examples] == rows
    last = 1500
    if ".csv" in name or ".tsv" in name:
        last += 1 + sum(cell.count("\n") for row in rows[:-1] for cell in row.values())
    assert examples[-1].row.where.endswith(f" {last}")


@pytest.mark.parametrize("name", TEXT_FILES)
def test_it_does_not_matter_where_the_window_cuts_the_text(tmp_path, monkeypatch, name):
    rows = random_rows(30)
    write(tmp_path / name, rows)
    places = [row.where for row in read_table(tmp_path / name, ["prompt"])]
    for size in range(1, 40):
        monkeypatch.setattr(window, "BATCH_BYTES", size)
        found = read_table(tmp_path / name, ["prompt"])
        assert [(row.where, row.values) for row in found] == list(zip(places, rows, strict=True))


@pytest.mark.parametrize(
    ("name", "good", "bad", "cause"),
    [
        ("a.jsonl", '{"prompt": "a"}\n', '{"prompt": "b"\n', "is not valid JSON"),
        ("a.csv", "prompt,completion\n", "a,b,c\n", "has 3 cells"),
        ("a.csv", "prompt,completion\n", '"a,b\n', "a quoted cell is not closed"),
        ("a.csv", "prompt,completion\n", '"a"b,c\n', "a quoted cell is not closed"),
    ],
)
def test_damage_deep_in_a_file_is_named_by_its_line(tmp_path, name, good, bad, cause):
    (tmp_path / name).write_text(good * 50_000 + bad + good * 50_000)
    with pytest.raises(InputError, match=f"line 50001.*{cause}"):
        load_dataset(DataSettings(data=str(tmp_path / name)))


def peak_mb(path):
    """Of loading it in a process of its own, and what that printed."""
    script = """
import re, sys
from mlxcluster.data import DataSettings, load_dataset
from mlxcluster.errors import InputError
try:
    print(len(load_dataset(DataSettings(data=sys.argv[1])).everything))
except InputError as error:
    print(error)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True, timeout=300)
    said, kilobytes = output.splitlines()
    return int(kilobytes) / 1000, said


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


@on_linux
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.json", "a.parquet"])
def test_memory_grows_by_less_than_half_of_the_file(tmp_path, name):
    rng = random.Random(0)
    rows = [{"prompt": rng.randbytes(400).hex(), "completion": "a"} for _ in range(50_000)]
    write(tmp_path / name, rows[:5000])
    small, _ = peak_mb(tmp_path / name)
    write(tmp_path / name, rows)
    large, count = peak_mb(tmp_path / name)
    assert count == "50000"
    assert large - small < (tmp_path / name).stat().st_size / 2e6


def test_an_unused_parquet_column_is_not_read(tmp_path):
    """Its bytes are overwritten, so reading it fails."""
    path = tmp_path / "a.parquet"
    write(path, [{"prompt": str(n), "vector": np.arange(768.0) * n} for n in range(100)])
    chunk = pyarrow.parquet.read_metadata(path).row_group(0).column(1)
    with path.open("r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(b"\xff" * chunk.total_compressed_size)
    data = load_dataset(DataSettings(data=str(path)))
    assert (len(data.everything), data.columns) == (100, ["prompt", "vector"])
    with pytest.raises(InputError, match="not valid Parquet"):
        load_dataset(DataSettings(data=str(path)), columns=None)


@on_linux
@pytest.mark.parametrize(
    ("name", "head"),
    [("a.jsonl.gz", '{"prompt": "'), pytest.param("a.csv.gz", "prompt\n", marks=long_matrix)],
)
def test_a_small_file_that_unpacks_to_an_endless_row_is_refused(tmp_path, name, head):
    (tmp_path / name).write_bytes(gzip.compress(head.encode()) + gzip.compress(b"a" * 10**7) * 50)
    peak, said = peak_mb(tmp_path / name)
    assert "starts a row of over 64 MiB" in said
    assert peak < 400
