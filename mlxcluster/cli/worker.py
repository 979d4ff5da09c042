"""`mlxcluster worker status`."""

import contextlib
from dataclasses import dataclass

from mlxcluster.cli.subcommands import JsonSettings, print_json, print_table, run_one_of
from mlxcluster.command import Command, Session
from mlxcluster.jobs import tables
from mlxcluster.jobs.client import Client
from mlxcluster.jobs.spec import QueueSettings
from mlxcluster.settings import setting


@dataclass(frozen=True, kw_only=True)
class WorkerStatusSettings(QueueSettings, JsonSettings):
    """Listing."""

    all: bool = setting(False, "Also those that have left or were lost.")


def status(settings: WorkerStatusSettings, session: Session) -> None:
    with contextlib.closing(Client(settings.target)) as client:
        workers = client.ask("workers", also_gone=settings.all)
    print_json(workers) if settings.json else print_table(tables.workers(workers), "No workers.")


COMMANDS = {"status": Command("List the workers, and what is free.", WorkerStatusSettings, status)}


def run(arguments: list[str]) -> None:
    run_one_of("worker", COMMANDS, arguments)
