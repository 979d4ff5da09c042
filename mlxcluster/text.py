"""A file's text, in whichever encoding an editor or a spreadsheet saved it."""

import codecs
import logging
import re
from pathlib import Path

from mlxcluster.errors import InputError

log = logging.getLogger(__name__)

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16's, which is its prefix.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FENCED = re.compile(r"(\s*)```\w*(\n.*\n)```\s*", re.DOTALL)
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")


def read_text(path: Path) -> str:
    """The text with no byte-order mark, and with every line ending as a line feed."""
    text = _decode(path, path.read_bytes())
    if "\0" in text:
        raise InputError(f"{path} is not text, or is UTF-16 with no mark. Save it as UTF-8.")
    text = re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").rstrip("\x1a")
    fenced = _FENCED.fullmatch(text)  # As pasted from a chat. Its lines keep their numbers.
    return fenced[1] + fenced[2] if fenced else text


def _decode(path: Path, raw: bytes) -> str:
    encoding = next((name for bom, name in _BOMS if raw.startswith(bom)), "utf-8")
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
    # A file that is partly UTF-8 is damaged, not Western European.
    if encoding == "utf-8" and not _UTF8_SEQUENCE.search(raw):
        text = raw.decode("cp1252", errors="replace")
        if "\ufffd" not in text:
            log.warning(f"{path} is not UTF-8 (line {line}), so it is read as Windows-1252.")
            return text
    raise InputError(f"{path}, line {line}, is not valid {encoding.upper()}. Save it as UTF-8.")
