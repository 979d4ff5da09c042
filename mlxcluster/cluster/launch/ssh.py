"""The launcher behind `--hostfile`: an `ssh` for each rank, running `agent.py` at the far end.

Users, ports, keys and jump hosts are ssh's business. The job and its secret go through ssh's
standard input, so they show in no process list, and the agent stops its rank when that closes.
"""

import contextlib
import json
import os
import secrets
import shlex
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlxcluster import __version__
from mlxcluster.cluster.launch.hostfile import RemoteHost
from mlxcluster.cluster.launch.rank_env import LOOPBACK_NAMES
from mlxcluster.cluster.launch.spec import LaunchSpec
from mlxcluster.cluster.launch.supervisor import Child, Timeouts, supervise
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.errors import ClusterError, InputError

# Starts the lines of an agent's output that are for the launcher, not the user.
MARK = b"\x1emlxcluster "
AGENT = ["-m", "mlxcluster.cluster.launch.agent"]
SSH_FAILED = 255


def launch(
    hosts: Sequence[RemoteHost],
    words: Sequence[str],
    settings: PlacementSettings,
    folder: str,
    timeouts: Timeouts,
) -> None:
    machines, children = [host.machine for host in hosts], list[_Remote]()
    secret = secrets.token_hex(32)
    specs = [
        LaunchSpec(
            rank=rank,
            size=len(hosts),
            secret=secret,
            folder=folder,
            local_rank=machines[:rank].count(host.machine),
            local_size=machines.count(host.machine),
            entry=host.entry,
            leader_hosts=hosts[0].ips,
            rdma=[host.rdma for host in hosts] if all(host.rdma for host in hosts) else None,
        )
        for rank, host in enumerate(hosts)
    ]
    job: dict[str, Any] = {"version": __version__, "words": list(words), "folder": str(Path.cwd())}
    job |= {"save_s": timeouts.save_s}

    def start(spec: LaunchSpec) -> Child:
        host = hosts[spec.rank]
        children.append(_Remote(spec, host, _command(host, settings), children))
        variables = host.variables | settings.variables()
        children[-1].send(job | {"spec": asdict(spec), "variables": variables})
        for topic in spec.topics():
            children[-1].send({"topic": topic, "value": spec.read(topic)})
        return children[-1]

    supervise(specs, start, timeouts)


def _command(host: RemoteHost, settings: PlacementSettings) -> list[str]:
    if host.ssh in LOOPBACK_NAMES and host.port is None:
        return [sys.executable, *AGENT]
    if settings.python:  # Quoted so that the far shell still expands a leading ~/.
        home, path = (
            ("~/", settings.python[2:]) if settings.python[:2] == "~/" else ("", settings.python)
        )
        remote = f"{home}{shlex.quote(path)} {shlex.join(AGENT)}"
    else:
        choose = f'p=$0; [ -x "$p" ] || p=python3; exec "$p" {shlex.join(AGENT)}'
        remote = shlex.join(["sh", "-c", choose, sys.executable])
    options = {
        "BatchMode": "yes",
        "ConnectTimeout": 20,
        "ServerAliveInterval": max(1, round(settings.timeout / 3)),
        "ServerAliveCountMax": 3,
    }
    return [
        *_ssh(),
        "-T",
        *(f"-o{name}={value}" for name, value in options.items()),
        *(["-p", str(host.port)] if host.port else []),
        "--",
        host.ssh,
        remote,
    ]


def _ssh() -> list[str]:
    try:
        words = shlex.split(os.environ.get("MLXCLUSTER_SSH", ""), posix=os.name == "posix")
    except ValueError as error:
        raise InputError(f"MLXCLUSTER_SSH is not a command line: {error}.") from None
    return [word.strip('"') for word in words] or ["ssh"]


class _Remote(Child):
    is_here = False

    def __init__(
        self, spec: LaunchSpec, host: RemoteHost, command: list[str], everyone: Sequence["_Remote"]
    ) -> None:
        try:
            # A session of its own, so that Ctrl-C leaves ssh alive while the rank saves.
            self._ssh = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        except OSError as error:
            raise InputError(f"Cannot run {command[0]}: {error.strerror}.") from error
        super().__init__(spec, self, host.ssh)
        self._everyone, self._started, self._sending = everyone, False, threading.Lock()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def send(self, message: dict[str, Any]) -> None:
        assert self._ssh.stdin
        with self._sending, contextlib.suppress(OSError, ValueError):  # It has gone.
            self._ssh.stdin.write(json.dumps(message).encode() + b"\n")
            self._ssh.stdin.flush()

    def ask_to_stop(self) -> None:
        self.send({"order": "stop"})

    def poll(self) -> int | None:
        if (code := self._ssh.poll()) is not None:
            self._listener.join(1.0)  # Its report may still be in the pipe.
        return code

    def kill(self) -> None:
        self.send({"order": "kill"})

    def wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._ssh.wait(3.0)
        self._ssh.kill()
        self._ssh.wait()

    def unreported_failure(self) -> ClusterError:
        if self._started:
            return ClusterError(f"The SSH connection to {self} was lost.")
        if self._ssh.returncode == SSH_FAILED:
            return ClusterError(
                f"SSH cannot reach {self}, as it says above. `ssh {self.host} true` must work "
                "without asking anything."
            )
        return ClusterError(
            f"mlxcluster did not start on {self}. Install it there, or pass --python with the "
            "path of a Python that has it."
        )

    def _listen(self) -> None:
        assert self._ssh.stdout
        for line in self._ssh.stdout:
            before, marked, event = line.partition(MARK)  # A login script may not end its line.
            with contextlib.suppress(OSError):
                sys.stdout.buffer.write(before)
                sys.stdout.buffer.flush()
            if marked and "topic" in (message := json.loads(event)):
                with contextlib.suppress(OSError):
                    self.spec.publish(message["topic"], message["value"])
                for other in self._everyone if self.spec.rank == 0 else ():
                    if other is not self:
                        other.send(message)
            self._started |= bool(marked)
