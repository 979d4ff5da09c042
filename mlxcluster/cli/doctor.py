"""`mlxcluster doctor`."""

import itertools
import logging
import os
import platform
from dataclasses import dataclass

import psutil

from mlxcluster import __version__, units
from mlxcluster.command import Command, Session
from mlxcluster.doctor import Finding
from mlxcluster.doctor.compute import check_backends
from mlxcluster.doctor.network import check_network
from mlxcluster.errors import ClusterError
from mlxcluster.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(Settings):
    """Checks."""

    self_test: bool = setting(
        False, "Also check every array operation, and a tiny training step, on the real device."
    )
    device: str = setting("auto", "The device to check: cpu, gpu, mps or cuda:N.", metavar="NAME")


def run(settings: DoctorSettings, session: Session) -> None:
    logging.getLogger("mlxcluster.arrays").setLevel(logging.ERROR)  # Reported as findings instead.
    memory = units.size(psutil.virtual_memory().total)
    machine = [
        Finding("mlxcluster", f"{__version__} on Python {platform.python_version()}"),
        Finding(
            "machine",
            f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {memory}",
        ),
    ]
    backends = check_backends(settings.device, self_test=settings.self_test)
    problems = []
    for finding in itertools.chain(machine, backends, check_network()):
        lines = [finding.text, *([f"Fix: {finding.fix}"] if finding.fix else [])]
        session.display.summary({finding.topic.ljust(11): "\n".join(lines)})
        problems += [finding] if finding.fix else []
    if fatal := sum(finding.fatal for finding in problems):
        raise ClusterError(f"{fatal} of the checks above failed.")
    session.display.gap()
    verdict = f"It works, and {len(problems)} could be better." if problems else "No problem found."
    session.display.summary({"Result".ljust(11): verdict})


COMMAND = Command("Check this machine's backends, devices and networks.", DoctorSettings, run)
