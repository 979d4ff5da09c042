"""Reading a list of hosts, in Open MPI's format or MLX's JSON."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlxcluster.cluster.launch.rank_env import MAX_RANKS
from mlxcluster.errors import InputError, did_you_mean
from mlxcluster.text import read_text

MAX_BYTES = 1 << 20
# Nothing that ssh could take for an option, or a shell for anything.
_NAME = re.compile(r"(\w[\w.\\@-]*@)?(\w[\w.-]*|[0-9a-f]*:[0-9a-f.]*:[\w:.%]*)", re.ASCII | re.I)
_SAME_AS = {"cpu": "slots", "cpus": "slots", "count": "slots", "user_name": "username"}
_KEYS = ("slots", "max_slots", "port", "username", "backend")


@dataclass(frozen=True)
class RemoteHost:
    """The host of one rank."""

    ssh: str
    port: int | None = None
    entry: str = ""  # As in --local.
    ips: tuple[str, ...] = ()
    rdma: tuple[Any, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def machine(self) -> tuple[str, int | None]:
        return self.ssh.rpartition("@")[2].lower(), self.port


def read_hostfile(path: Path) -> list[RemoteHost]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, so it is not a hostfile.")
        text = read_text(path)
    except OSError as error:
        raise InputError(f"Cannot read --hostfile {path}: {error.strerror}.") from error
    bare = re.sub(r"(?m)^\s*(#|//).*", "", text)
    hosts = _from_json(bare, path) if bare.lstrip()[:1] in ("[", "{") else _from_lines(text, path)
    if not 1 <= len(hosts) <= MAX_RANKS:
        raise InputError(f"{path} must list 1 to {MAX_RANKS} ranks, and has {len(hosts)}.")
    return hosts


def _from_lines(text: str, path: Path) -> list[RemoteHost]:
    hosts = []
    for number, line in enumerate(text.split("\n"), 1):
        where = f"{path}, line {number}"
        if not (words := re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split()):
            continue
        given: dict[str, str] = {}
        for word in words[1:]:
            key, _, value = word.lower().replace("-", "_").partition("=")
            if (key := _SAME_AS.get(key, key)) not in _KEYS or not value:
                raise InputError(
                    f"{where}: {word!r} is not one of {', '.join(f'{k}=' for k in _KEYS)}. "
                    f"Write one host a line, as in: studio slots=2.{did_you_mean(key, _KEYS)}"
                )
            given[key] = word.partition("=")[2]
        name = f"{given['username']}@{words[0]}" if "username" in given else words[0]
        port = _count(given["port"], 65535, f"{where}: port") if "port" in given else None
        host = RemoteHost(_checked(name, where), port, _entry(given.get("backend", ""), where))
        hosts += [host] * _count(
            given.get("slots", given.get("max_slots", "1")), MAX_RANKS, f"{where}: slots"
        )
    return hosts


def _from_json(text: str, path: Path) -> list[RemoteHost]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    top = _lowered(found) if isinstance(found, dict) else {"hosts": found}
    rows, variables = top.get("hosts"), _strings(top, "envs", str(path))
    if not isinstance(rows, list):
        raise InputError(f'{path} must be a list of hosts, or an object with a list of "hosts".')
    hosts = []
    for number, given in enumerate(rows, 1):
        where, row = f"{path}, host {number}", _lowered(given) if isinstance(given, dict) else {}
        if not isinstance(name := row.get("ssh"), str):
            raise InputError(f'{where} must look like {{"ssh": "studio", "ips": ["10.0.0.1"]}}.')
        host = RemoteHost(
            _checked(name.strip(), where), entry=_entry(row.get("backend") or "", where)
        )
        rdma = row.get("rdma") or []
        if not isinstance(rdma, list) or len(rdma) not in (0, len(rows)):
            raise InputError(f'{where}: "rdma" must have a device or null for each of the hosts.')
        settings = (x.partition("=") for x in (*variables, *_strings(row, "envs", where)))
        pairs = {name: value for name, _, value in settings}
        if not all(map(str.isidentifier, pairs)) or "\0" in "".join(pairs.values()):
            raise InputError(f'{where}: each of "envs" must be NAME=VALUE.')
        port = _count(str(row["port"]), 65535, f"{where}: port") if "port" in row else None
        ips = _strings(row, "ips", where)
        hosts.append(replace(host, port=port, ips=ips, rdma=tuple(rdma), variables=pairs))
    return hosts


def _lowered(row: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in row.items()}


def _strings(row: dict[str, Any], key: str, where: str) -> tuple[str, ...]:
    found = row.get(key) or []
    if not isinstance(found, list) or not all(isinstance(item, str) for item in found):
        raise InputError(f'{where}: "{key}" must be a list of strings.')
    return tuple(item.strip() for item in found)


def _checked(name: str, where: str) -> str:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{where}: {name!r} is not a host name. Write HOST or USER@HOST, and put a port or a "
            "jump host in your SSH config."
        )
    return name


def _entry(given: Any, where: str) -> str:
    if (entry := str(given).strip().lower()).partition(":")[0] not in ("", "auto", "mlx", "torch"):
        raise InputError(f"{where}: backend must be mlx, torch or torch:DEVICE, not {given!r}.")
    return entry


def _count(text: str, most: int, what: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= most):
        raise InputError(f"{what} must be from 1 to {most}, not {text!r}.")
    return int(text)
