"""A file's text, however it was compressed and in whichever encoding it was saved.

A file that is valid UTF-8 is UTF-8, and chardet names the encoding of any other. It is not asked
about the former because it needs all the bytes in memory, and takes some ASCII for UTF-7 or HZ.
"""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any, BinaryIO, TextIO

from mlxcluster.errors import InputError, first_line

log = logging.getLogger(__name__)

BLOCK_CHARS = 1 << 20
SAMPLE_BYTES = 1 << 18
SHORT_FILE_BYTES = 1 << 10
# A short line of Chinese or Cyrillic is now and then valid UTF-8 by chance.
UTF8_LINES_BY_CHANCE = 0.01

_FENCED = re.compile(r"(\s*)```\w*(\n.*\n)```\s*", re.DOTALL)
# No text holds a NUL, so one search finds both binary data and bytes that do not decode.
_AS_NUL = "mlxcluster.nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", error.end))


def _open_zstd(path: Path) -> Any:
    import pyarrow  # Slow to import. Unlike zstandard, it notices a file that is cut short.

    return pyarrow.input_stream(path, compression="zstd")


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def plain_name(path: PurePath) -> PurePath:
    """The file's name once decompressed: a.jsonl for a.jsonl.gz."""
    return PurePath(path.stem if path.suffix.lower() in _DECOMPRESSORS else path.name)


def format_suffix(path: PurePath) -> str:
    """In lower case, and without that of the compression: .jsonl for a.JSONL.gz."""
    return plain_name(path).suffix.lower()


@contextlib.contextmanager
def open_binary(path: Path) -> Iterator[BinaryIO]:
    """The bytes, decompressed as the suffix says. A failure to read them is an InputError."""
    decompress = _DECOMPRESSORS.get(path.suffix.lower())
    try:
        with io.BufferedReader(decompress(path)) if decompress else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and (error.errno or not decompress):
            raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
        raise InputError(
            f"{path} cannot be decompressed ({first_line(error)}). Copy or download it again, "
            f"or if it is not compressed, take {path.suffix} off its name."
        ) from error


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """A stream of the text, with its own line endings and no byte-order mark."""
    codec = encoding_of(path, encoding)
    mark = "\ufeff".encode(codec, "ignore")
    with open_binary(path) as binary:
        has_mark = binary.read(len(mark)) == mark
    with open_binary(path) as binary:
        if has_mark:
            binary.read(len(mark))
        yield io.TextIOWrapper(binary, codec, newline="")


def read_text(path: Path, encoding: str | None = None) -> str:
    """The whole text, with every line ending as a line feed."""
    with open_text(path, encoding) as file:
        text = file.read()
    text = re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").rstrip("\x1a")
    fenced = _FENCED.fullmatch(text)  # As pasted from a chat. Its lines keep their numbers.
    return fenced[1] + fenced[2] if fenced else text


def encoding_of(path: Path, given: str | None = None) -> str:
    """Python's name for the encoding, given or detected, in which the whole file decodes."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if not path.is_file():  # A pipe cannot be read twice, and may never end.
        raise InputError(f"{path} is not a regular file. Save its text in one.")
    version = status.st_ino, status.st_size, status.st_ctime_ns
    return _encoding_of(path, given, version)


def codec_named(name: str) -> str:
    try:
        "text".encode(name)  # Unlike a lookup, this refuses base64 and its like.
    except (LookupError, ValueError):
        raise InputError(
            f"--encoding {name} is no text encoding. Pass one such as utf-8, utf-16, cp1252, "
            "cp1251, mac-roman or shift-jis."
        ) from None
    return codecs.lookup(name).name


@functools.lru_cache(maxsize=4096)
def _encoding_of(path: Path, given: str | None, _version: object) -> str:
    """Cached, so that a file that is opened again is neither scanned nor reported again."""
    if given:
        return _confirm(path, given)
    if line := _first_bad_line(path, "utf-8"):
        return _detect(path, line)
    return "utf-8"


def _confirm(path: Path, given: str) -> str:
    codec = codec_named(given)
    if line := _first_bad_line(path, codec):
        raise InputError(f"{path}, line {line}, is not valid {given}. Check --encoding.")
    if not codec.startswith("utf") and _non_ascii_lines(path)[1] == 1:
        log.warning(f"{path} looks like UTF-8, but is read as {given}, as --encoding says.")
    return codec


def _detect(path: Path, bad_line: int) -> str:
    import chardet  # Slow to import, and most files are UTF-8.

    sample, utf8_share = _sample(path)
    if not sample:
        raise _flaw(path, bad_line, "UTF-8")
    name = chardet.detect(sample, max_bytes=len(sample), prefer_superset=True)["encoding"]
    if name is None:
        raise InputError(f"{path} is not text. If it is, name its encoding with --encoding.")
    if utf8_share > UTF8_LINES_BY_CHANCE:
        raise _flaw(path, bad_line, "UTF-8")
    if line := _first_bad_line(path, name):
        raise _flaw(path, line, name)
    log.warning(f"{path} is not UTF-8, and is read as {name}. If that is wrong, pass --encoding.")
    return codecs.lookup(name).name


def _flaw(path: Path, line: int, encoding: str) -> InputError:
    is_wide = b"\0" in "a".encode(encoding)
    if not is_wide and _first_bad_line(path, "latin-1") == line:  # Every other byte is Latin-1.
        return InputError(f"{path}, line {line}, holds a NUL byte, which text does not. Remove it.")
    return InputError(
        f"{path}, line {line}, is not valid {encoding}, although other text in it is. Repair that "
        "line, or name the file's encoding with --encoding."
    )


def _first_bad_line(path: Path, encoding: str) -> int | None:
    line = 1
    with open_binary(path) as binary:
        file = io.TextIOWrapper(binary, encoding, errors=_AS_NUL)
        try:
            while block := file.read(BLOCK_CHARS):
                if "\0" in block:
                    return line + block.count("\n", 0, block.index("\0"))
                line += block.count("\n")
        except UnicodeError:  # utf-16 raises, whatever the handler, where it finds no mark.
            return line
    return None


def _sample(path: Path) -> tuple[bytes, float]:
    """What chardet is to see, and the share of UTF-8 among the lines that are not ASCII.

    In a long file, plain lines would drown the few accents that tell one code page from another.
    """
    with open_binary(path) as file:
        head = file.read(SAMPLE_BYTES)
    if b"\0" in head:  # UTF-16 and UTF-32 cannot be cut into lines byte by byte.
        return head, 0.0
    lines, utf8_share = _non_ascii_lines(path)
    return head if len(head) <= SHORT_FILE_BYTES else lines, utf8_share


def _non_ascii_lines(path: Path) -> tuple[bytes, float]:
    """The first of the lines that tell encodings apart, and the share of all that are UTF-8."""
    sample, lines, utf8_lines = bytearray(), 0, 0
    with open_binary(path) as binary:
        for line in io.TextIOWrapper(binary, "latin-1"):  # Each byte as it is.
            if line.isascii():
                continue
            raw = line.encode("latin-1")
            lines += 1
            utf8_lines += _is_mostly_utf8(raw)
            if len(sample) < SAMPLE_BYTES:
                sample += raw
    return bytes(sample), utf8_lines / max(lines, 1)


def _is_mostly_utf8(raw: bytes) -> bool:
    text = raw.decode("utf-8", "replace")
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return 3 * text.count("\ufffd") <= non_ascii
