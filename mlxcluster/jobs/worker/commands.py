"""Running one node's part of a command."""

import sys
from pathlib import Path

from mlxcluster.cluster.supervisor import describe_exit
from mlxcluster.errors import ClusterError
from mlxcluster.jobs import files, wire
from mlxcluster.jobs.client import exchange
from mlxcluster.jobs.worker.holdings import Holding
from mlxcluster.jobs.worker.runs import Failed, Kept, Run

# So that they are the worker's own, whatever its PATH holds.
_OURS = {"python": [sys.executable], "mlxcluster": [sys.executable, "-m", "mlxcluster"]}
# A node may have far more to fetch than the others. If it fails, the queue stops them all.
STARTUP_TIMEOUT_S = 3600
MOST_WARNINGS = 20


class Command(Run):
    def _work(self) -> bytes:
        whose = {name: self._order[name] for name in ("run", "key", "job", "attempt", "node")}
        holding = Holding(**whose, working_folder=self.spec.folder)
        with holding.in_use():
            self._fetch(holding.folder / "job")
            program, *words = self.spec.command
            env = self._variables(holding.here)
            command = [*_OURS.get(program, [program]), *words]
            kept = Kept(holding.folder, holding.here, command, env, self._ranks())
            with self._watch(kept):
                for stream in (1, 2):
                    kept.copy(stream, self.output)
                code = kept.wait(lambda: self._place.outbox.is_full)
                ending = self._ending
            if not (why_not := self._deliver(holding)):
                holding.release()
        if why_not:
            self._place.outbox.post({"kind": "held", **holding.notice(why_not)})
        if ending:
            raise ending
        if code:
            reason = f"{describe_exit(code).rstrip('.')}."
            raise Failed(reason, (code if code > 0 else 128 - code) % 256 or 1)
        return b""

    def _variables(self, here: Path) -> dict[str, str]:
        """Those that torchrun sets, and those by which torchrun itself takes its flags."""
        order, needs = self._order, self.spec.needs
        meeting = {"MASTER_ADDR": order["leader"], "MASTER_PORT": order["port"]}
        meeting |= {"NODE_RANK": order["node"], "NNODES": needs.nodes}
        values = {
            **meeting,
            **{f"PET_{name}": value for name, value in meeting.items()},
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

    def _deliver(self, holding: Holding) -> str | None:
        """Gives why not, if the queue does not have the outputs."""
        warnings: list[str] = []
        parcel = files.collect(holding.here, warnings.append)
        del warnings[MOST_WARNINGS:]
        if files.has_unsendable(holding.here):
            warnings.append(f"For what cannot be sent, its folder is kept: {holding.here}")
        for text in warnings:
            self._place.outbox.post({"kind": "warning", "run": self.id, "text": text})
        if not parcel.files:
            return None
        if len(parcel.files) > files.MAX_FILES:
            return f"They are over {files.MAX_FILES} files, which is more than the queue keeps."
        try:
            details = {"key": holding.key, "attempt": holding.attempt, "node": holding.node}
            details["listing"] = parcel.listing()
            if self._on_the_side(
                lambda link: exchange(link, "deliver", details, b"", parcel), bool
            ):
                return None
        except ClusterError as error:
            return str(error)
        except wire.LOST as error:
            return f"Sending them failed: {error}."
        return "That worker was stopped before it had sent them."
