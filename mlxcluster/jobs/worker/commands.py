"""Running one node's part of a command."""

import sys
from pathlib import Path

from mlxcluster.cluster.launch.supervisor import describe_exit
from mlxcluster.errors import ClusterError
from mlxcluster.jobs import files, wire
from mlxcluster.jobs.client import exchange
from mlxcluster.jobs.worker.command_folders import CommandFolder
from mlxcluster.jobs.worker.runs import Failed, Reaper, Run

# These programs are the worker's own, whatever its PATH holds.
_OURS = {"python": [sys.executable], "mlxcluster": [sys.executable, "-m", "mlxcluster"]}
# A node may have far more to fetch than the others. If it fails, the queue stops them all.
STARTUP_TIMEOUT_S = 3600
MOST_WARNINGS = 20


class Command(Run):
    def _work(self) -> bytes:
        whose = {name: self._order[name] for name in ("run", "key", "job", "attempt", "node")}
        command_folder = CommandFolder(**whose, working_folder=self.spec.folder)
        with command_folder.in_use():
            self._fetch(command_folder.folder / "job")
            program, *words = self.spec.command
            env = self._variables(command_folder.here)
            command = [*_OURS.get(program, [program]), *words]
            reaper = Reaper(command_folder.folder, command_folder.here, command, env, self._ranks())
            with self._watch(reaper):
                for stream in (1, 2):
                    reaper.copy(stream, self.output)
                code = reaper.wait(lambda: self._context.outbox.is_full)
                ending = self._ending
            if not (why_not := self._deliver(command_folder)):
                command_folder.release()
        if why_not:
            self._context.outbox.put({"kind": "held", **command_folder.notice(why_not)})
        if ending:
            raise ending
        if code:
            reason = f"{describe_exit(code).rstrip('.')}."
            raise Failed(reason, (code if code > 0 else 128 - code) % 256 or 1)
        return b""

    def _variables(self, here: Path) -> dict[str, str]:
        """Those that torchrun sets, and those by which torchrun itself takes its flags."""
        order, needs = self._order, self.spec.needs
        rendezvous = {"MASTER_ADDR": order["leader"], "MASTER_PORT": order["port"]}
        rendezvous |= {"NODE_RANK": order["node"], "NNODES": needs.nodes}
        values = {
            **rendezvous,
            **{f"PET_{name}": value for name, value in rendezvous.items()},
            "GROUP_RANK": order["node"],
            "WORLD_SIZE": needs.nodes * needs.processes,
            "LOCAL_WORLD_SIZE": needs.processes,
            "MLXCLUSTER_TOKEN": order["secret"],
            "MLXCLUSTER_JOB_ID": order["job"],
            "MLXCLUSTER_ATTEMPT": order["attempt"],
            "PWD": here,
        }
        patience = {"MLXCLUSTER_STARTUP_TIMEOUT": str(STARTUP_TIMEOUT_S)}
        return patience | self._environment() | {name: str(x) for name, x in values.items()}

    def _ranks(self) -> list[dict[str, str]]:
        count, node = self.spec.needs.processes, self._order["node"]
        return [{"RANK": str(node * count + i), "LOCAL_RANK": str(i)} for i in range(count)]

    def _deliver(self, command_folder: CommandFolder) -> str | None:
        """Upload the outputs. Returns the reason if that failed."""
        warnings: list[str] = []
        bundle = files.collect(command_folder.here, warnings.append)
        del warnings[MOST_WARNINGS:]
        if files.has_unsendable(command_folder.here):
            warnings.append(f"For what cannot be sent, its folder is kept: {command_folder.here}")
        for text in warnings:
            self._context.outbox.put({"kind": "warning", "run": self.id, "text": text})
        if not bundle.files:
            return None
        if len(bundle.files) > files.MAX_FILES:
            return f"They are over {files.MAX_FILES} files, which is more than the queue keeps."
        try:
            details = {
                "key": command_folder.key,
                "attempt": command_folder.attempt,
                "node": command_folder.node,
            }
            details["listing"] = bundle.listing()
            if self._over_new_connection(
                lambda link: exchange(link, "deliver", details, b"", bundle), bool
            ):
                return None
        except ClusterError as error:
            return str(error)
        except wire.LOST as error:
            return f"Sending them failed: {error}."
        return "That worker was stopped before it had sent them."
