"""`mlxcluster doctor`."""

import itertools
import logging
import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from mlxcluster import __version__, disk, units
from mlxcluster.arrays import choose_backend
from mlxcluster.command import Command, Session
from mlxcluster.doctor import Finding
from mlxcluster.doctor.compute import check_backends
from mlxcluster.doctor.harness import open_harness
from mlxcluster.doctor.network import check_network
from mlxcluster.doctor.page import TITLE
from mlxcluster.doctor.report import Report
from mlxcluster.doctor.speed import Work
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.lm.source import ModelSource, find_model
from mlxcluster.paths import expanded
from mlxcluster.settings import Settings, setting
from mlxcluster.tui.progress import Progress

REPORT = "mlxcluster-report.md"


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(Settings):
    """Checks."""

    self_test: bool = setting(
        False, "Also check every array operation, and a tiny training step, on the real device."
    )
    device: str = setting("auto", "The device to check: cpu, gpu, mps or cuda:N.", metavar="NAME")
    report: bool = setting(
        False,
        "Instead, compare the device's results with the CPU's, time GRPO, SFT and serving beside "
        "other libraries, and write a page to share. Nothing is sent anywhere.",
    )
    out: str | None = setting(None, f"The report's file. By default {REPORT}.", metavar="FILE")
    backend: Literal["auto", "mlx", "torch"] = setting("auto", "The backend of the report.")
    model: str | None = setting(
        None,
        "A hub name or a model folder for the report to time. By default a random model.",
        metavar="NAME",
    )
    timeout: float = setting(
        300.0, "The limit on each of the report's processes.", above=0, metavar="SECONDS"
    )


def run(settings: DoctorSettings, session: Session) -> None:
    if settings.report:
        _report(settings, session.display)
    elif settings.out or settings.model or settings.backend != "auto":
        raise InputError("--out, --model and --backend are the report's. Pass --report too.")
    else:
        _check(settings, session)


def _report(settings: DoctorSettings, display: Progress) -> None:
    out, backend = expanded(settings.out or REPORT), choose_backend(settings.backend)
    _check_writable(out)
    source = _whole_model(settings.model) if settings.model else None

    def show(name: str, text: str) -> None:
        display.summary({name.ljust(26): text})

    show("Report", f"on {backend}, in about five minutes. Close other programs meanwhile.")
    with open_harness(backend, settings.device, settings.timeout) as harness:
        report = Report(harness, show)
        if device := report.find_device():
            report.check_results(device)
            report.race(report.speed_of(device, Work(), source).races())
    with disk.replacing(out) as draft:
        draft.write_text(report.markdown(), encoding="utf-8")
    display.gap()
    show("Written", str(out))
    if report.failures:
        raise ClusterError(f"{report.failures} of the checks failed. Please share {out}.")


def _check_writable(out: Path) -> None:
    """Only an earlier report is replaced."""
    try:
        if out.exists() and not (out.is_file() and out.read_bytes().startswith(TITLE.encode())):
            raise InputError(f"{out} exists, and is no report. Pass another --out.")
        with disk.draft_in(out.parent) as draft:
            draft.touch()
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Pass another --out.") from error


def _whole_model(name: str) -> ModelSource:
    """Fetched now, since the checks run offline."""
    source = find_model(name)
    if source.adapter:
        raise InputError(f"{name} is an adapter. Pass its base model as --model.")
    for shard in source.shards:
        shard.fetch()
    return source


def _check(settings: DoctorSettings, session: Session) -> None:
    # The backends' warnings are reported as findings instead.
    logging.getLogger("mlxcluster.backends").setLevel(logging.ERROR)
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
