"""The report as one Markdown page, with nothing in it that says whose machine it is of."""

import contextlib
import getpass
import re
import socket
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

TITLE = "# mlxcluster doctor report"

_PRIVATE = {
    r"\b[a-z][\w+.-]*://\S+": "URL",
    # A path may hold spaces. So it runs to its closing quote, or past the last word with a slash.
    r"""(['"])[^'"]*[/\\][^'"]*\1""": "PATH",
    r"\S*[/\\](.*[/\\])?\S*": "PATH",
    r"\b\d{1,3}(\.\d{1,3}){3}\b": "ADDRESS",
    r"(?<![\w:])([0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}\b(%\w+)?": "ADDRESS",
}


def anonymized(text: str, folders: Iterable[str] = ()) -> str:
    """Without paths, addresses, and the names of this host and its user."""
    known = [*folders, sys.prefix, tempfile.gettempdir(), str(Path.cwd()), str(Path.home())]
    for folder in sorted(known, key=len, reverse=True):
        if len(folder) > 1:  # Its last part may hold a space, which no pattern could tell.
            text = text.replace(folder, "/")
    for pattern, mask in _PRIVATE.items():
        text = re.sub(pattern, mask, text, flags=re.IGNORECASE)
    host = socket.gethostname()
    names = [host, host.partition(".")[0], Path.home().name]
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.append(getpass.getuser())
    for name in sorted(filter(None, names), key=len, reverse=True):
        word = rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])(\.[\w-]+)*"
        text = re.sub(word, "NAME", text, flags=re.IGNORECASE)
    return text


@dataclass
class Table:
    title: str
    header: Sequence[str]
    note: str = ""
    rows: list[Sequence[str]] = field(default_factory=list)

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        table = "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)
        return "\n\n".join(filter(None, [f"## {self.title}", self.note, table]))


def page(verdict: str, tables: Iterable[Table]) -> str:
    return "\n\n".join([TITLE, verdict, *(x.markdown() for x in tables if x.rows)]) + "\n"


def _cell(text: str) -> str:
    """An error's text stays text."""
    printable = "".join(c if c.isprintable() else " " for c in text)
    return re.sub(r"[\\|`*_<>\[\]&~@#$]", r"\\\g<0>", printable)
