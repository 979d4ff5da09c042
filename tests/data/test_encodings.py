"""Bytes become the text that was saved, or a message that says why not."""

import bz2
import gzip
import lzma
import tracemalloc

import pyarrow
import pytest

from mlxcluster.data import SourceSettings
from mlxcluster.errors import InputError
from mlxcluster.text import format_suffix, open_text, read_text

FRENCH = "prompt,completion\nLe café était fermé à côté de l'hôtel,“Déjà vu”\n"
POLISH = "prompt,completion\nWczoraj ktoś ukradł mój żółty rower spod księgarni,Kradzież\n"
RUSSIAN = "prompt,completion\n" + "Вчера вечером мы долго гуляли по городу,Прогулка\n"
JAPANESE = "prompt,completion\n昨日、駅の前で自転車を盗まれました。,盗難の話です\n"
CHINESE = "prompt,completion\n我的自行车昨天在火车站前面被偷了。,自行车被偷\n"
PLAIN = "Nothing but plain letters on this line,at all\n"
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".ZST": lambda raw: pyarrow.compress(raw, "zstd", asbytes=True),
}


@pytest.fixture
def read(tmp_path):
    def text(raw, name="posts.csv", encoding=None):
        (tmp_path / name).write_bytes(raw)
        return read_text(tmp_path / name, encoding)

    return text


@pytest.mark.parametrize(
    ("text", "codec", "name"),
    [
        (FRENCH, "cp1252", "Windows-1252"),
        (FRENCH, "mac-roman", "MacRoman"),
        (POLISH, "cp1250", "Windows-1250"),
        (RUSSIAN, "cp1251", "Windows-1251"),
        (RUSSIAN, "koi8-r", "KOI8-R"),
        (JAPANESE, "shift-jis", "CP932"),
        (CHINESE, "gbk", "GB18030"),
        (JAPANESE, "utf-16", "UTF-16"),
        (FRENCH, "utf-16-be", "utf-16-be"),
        (PLAIN, "utf-16-le", "utf-16-le"),
        (FRENCH, "utf-32", "UTF-32"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_other_encodings_are_read_and_named_once(read, tmp_path, caplog, text, codec, name):
    assert read(text.encode(codec)) == text
    assert read_text(tmp_path / "posts.csv") == text
    [message] = caplog.messages
    assert name.lower() in message.lower()
    assert "--encoding" in message


@pytest.mark.parametrize(
    "text",
    [
        FRENCH,
        "",
        "a +AGEAYgBj- b",
        "x ~{<:Ky2;S{#,NpJ)l6HK!#~} y",
        "<meta charset=koi8-r>é\ufffd",
    ],
)
def test_utf8_is_never_taken_for_anything_else(read, caplog, text):
    assert read(text.encode()) == read(text.encode("utf-8-sig"), "marked.csv") == text
    assert not caplog.messages


def test_accents_late_in_a_long_file_decide(read):
    text = PLAIN * 50_000 + POLISH
    assert read(text.encode("cp1250")) == text


@pytest.mark.parametrize(
    ("raw", "line"),
    [
        (FRENCH.encode() + b"a\xff,b\n", 3),
        (FRENCH.encode() + "é".encode()[:1], 3),
        (FRENCH.replace("\n", " ").encode() + b"\xff", 1),
        ((FRENCH * 20).encode("cp1252") + FRENCH.encode(), 2),
        ((PLAIN * 50_000 + FRENCH).encode() + FRENCH.encode("cp1252"), 50_004),
    ],
    ids=["stray", "cut", "one-line", "joined", "late"],
)
def test_damaged_utf8_is_refused_with_its_line(read, raw, line):
    with pytest.raises(InputError, match=f"posts.csv, line {line}, is not valid UTF-8"):
        read(raw)


@pytest.mark.parametrize("text", [PLAIN * 50_000, PLAIN * 50_000 + FRENCH, FRENCH * 5], ids=len)
def test_a_nul_is_refused_with_its_line(read, text):
    line = text.count("\n") + 1
    with pytest.raises(InputError, match=f"posts.csv, line {line}, holds a NUL"):
        read(text.encode() + b"a\0b")


def test_a_given_encoding_overrides_detection(read, caplog):
    assert read(POLISH.encode("cp1250"), encoding="latin1") == POLISH.encode("cp1250").decode("l1")
    assert read(f"\ufeff{POLISH}".encode("utf-16-le"), "a.csv", "UTF-16LE") == POLISH
    assert not caplog.messages
    read(POLISH.encode(), "b.csv", "latin1")
    assert "b.csv looks like UTF-8" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("utf-8", "line 2, is not valid utf-8. Check --encoding"),
        ("utf-16", "line 1, is not valid utf-16"),
        ("cp-nine", "--encoding cp-nine is no text encoding"),
        ("base64", "--encoding base64 is no text encoding"),
    ],
)
def test_a_wrong_encoding_is_explained(read, encoding, message):
    with pytest.raises(InputError, match=message):
        read(POLISH.encode("cp1250"), encoding=encoding)


def test_a_wrong_name_is_refused_whatever_the_data():
    with pytest.raises(InputError, match="--encoding cp-nine is no text encoding"):
        SourceSettings.check({"data": "posts.parquet", "encoding": "cp-nine"})


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files(read, tmp_path, suffix):
    packed = COMPRESSORS[suffix](RUSSIAN.encode("cp1251"))
    assert format_suffix(tmp_path / f"a.CSV{suffix}") == ".csv"
    assert read(packed + packed, f"joined.csv{suffix}") == RUSSIAN * 2
    for name, raw in {"cut": packed[:-9], "plain": PLAIN.encode()}.items():
        with pytest.raises(InputError, match=f"{name}.csv{suffix} cannot be decompressed"):
            read(raw, f"{name}.csv{suffix}")


@pytest.mark.parametrize("codec", ["utf-8", "cp1252"])
def test_a_large_file_is_streamed(read, tmp_path, codec):
    read(FRENCH.encode("cp1252"))  # chardet loads its models.
    size = (tmp_path / "large.csv").write_bytes((FRENCH + PLAIN * 20).encode(codec) * 30_000)
    tracemalloc.start()
    with open_text(tmp_path / "large.csv") as file:
        assert sum("é" in line for line in file) == 30_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 2
