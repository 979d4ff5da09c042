"""Running one node's part of a command."""

import shutil
import sys
from pathlib import Path

from mlxcluster.cluster.nearby import shipping
from mlxcluster.cluster.supervisor import describe_exit
from mlxcluster.jobs import files
from mlxcluster.jobs.client import exchange
from mlxcluster.jobs.worker.runs import Failed, Kept, Run

# So that they are the worker's own, whatever its PATH holds.
_OURS = {"python": [sys.executable], "mlxcluster": [sys.executable, "-m", "mlxcluster"]}
# A node may have far more to fetch than the others. If it fails, the queue stops them all.
STARTUP_TIMEOUT_S = 3600
MOST_WARNINGS = 20


class Command(Run):
    def _work(self) -> bytes:
        folder = self._place.folder / self.id
        try:
            self._fetch(folder / "job")
            here = shipping.inside(folder / "job", self.spec.folder)
            (here / files.OUTPUTS).mkdir(parents=True, exist_ok=True)
            program, *words = self.spec.command
            env = self._variables(here)
            command = [*_OURS.get(program, [program]), *words]
            kept = Kept(folder, here, command, env, self._ranks())
            with self._watch(kept):
                for stream in (1, 2):
                    kept.copy(stream, self.output)
                code = kept.wait(lambda: self._place.outbox.is_full)
                ending = self._ending
            self._deliver(here)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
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

    def _deliver(self, here: Path) -> None:
        warnings: list[str] = []
        parcel = files.collect(here, warnings.append)
        for text in warnings[:MOST_WARNINGS]:
            self._place.outbox.post({"kind": "warning", "run": self.id, "text": text})
        if parcel.files:
            details = {
                "run": self.id,
                "attempt": self._order["attempt"],
                "listing": parcel.listing(),
            }
            self._on_the_side(lambda link: exchange(link, "deliver", details, b"", parcel), bool)
