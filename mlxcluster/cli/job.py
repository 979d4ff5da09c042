"""`mlxcluster job ...`: looking at jobs, and ending them."""

import codecs
import contextlib
import json
import shlex
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from mlxcluster.cli.subcommands import JsonSettings, print_json, print_table, run_one_of
from mlxcluster.cli.submit import ending_quietly_on_a_closed_pipe, say, tell_of
from mlxcluster.command import Command, Session
from mlxcluster.errors import InputError
from mlxcluster.jobs import attach, files, tables
from mlxcluster.jobs.client import Client
from mlxcluster.jobs.spec import CANCELLED, OPEN, Needs, QueueSettings
from mlxcluster.jobs.wire import Message
from mlxcluster.paths import expanded
from mlxcluster.settings import setting
from mlxcluster.tui.progress import harmless


@dataclass(frozen=True, kw_only=True)
class ListSettings(QueueSettings, JsonSettings):
    """Listing."""

    most: int = setting(
        100,
        "How many. Unfinished jobs come before others, and new before old.",
        at_least=1,
        at_most=10_000,
    )


@dataclass(frozen=True, kw_only=True)
class OneJobSettings(QueueSettings, JsonSettings):
    """The job."""

    id: int | None = setting(
        None, "The job's id.", metavar="ID", positional=True, at_least=1, at_most=1 << 53
    )


@dataclass(frozen=True, kw_only=True)
class FollowSettings(OneJobSettings):
    """Following."""

    follow: bool = setting(
        False, "Go on until the job ends, and exit with its code.", aliases=("-f",)
    )


@dataclass(frozen=True, kw_only=True)
class FetchSettings(OneJobSettings):
    """Fetching."""

    out: str = setting(files.OUTPUTS, "Where to put them.", metavar="DIR")


def list_jobs(settings: ListSettings, session: Session) -> None:
    with contextlib.closing(Client(settings.target)) as client:
        jobs = client.ask("jobs", most=settings.most)
    if client.is_private and any(x["state"] in OPEN and not x["needs"]["here"] for x in jobs):
        say("No queue is running. Its unfinished jobs go on at the next `mlxcluster up`.")
    print_json(jobs) if settings.json else print_table(tables.jobs(jobs), "No jobs.")


def status(settings: OneJobSettings, session: Session) -> None:
    with _about(settings) as (client, job_id):
        job = client.ask("status", job=job_id)
    if settings.json:
        return print_json(job)
    summary = {
        "Job": f"{job['id']}, {job['name']}",
        "State": tables.state(job) + f", in attempt {job['attempts']}" * (job["attempts"] > 1),
        "Reason": job["state"] != "succeeded" and job["reason"] and f"It {job['reason']}",
        "Command": (words := shlex.join(job["command"] or ())) != job["name"] and words,
        "Needs": str(Needs(**job["needs"])),
        "Submitted": f"{_time(job['submitted_at'])}, from {job['sender']}",
        "Took": job["started_at"] and tables.took(job),
        "Workers": ", ".join(job["workers"]),
        "Outputs": "\n".join(f"on {x['worker']}, in {x['path']}" for x in job["held_outputs"]),
        "Placement": "\n".join(f"{name}: {why}" for name, why in job["placement"].items()),
    }
    session.display.summary({title: text for title, text in summary.items() if text})


def logs(settings: FollowSettings, session: Session) -> None:
    with _about(settings) as (client, job), ending_quietly_on_a_closed_pipe():
        nodes = client.ask("status", job=job)["needs"]["nodes"]
        records = client.follow(job, to_the_end=settings.follow, kinds=["output", "event", "end"])
        end = _as_json_lines(records) if settings.json else attach.show(records, nodes, say)
    if end and settings.follow:
        attach.raise_unless_succeeded(end)


def events(settings: OneJobSettings, session: Session) -> None:
    with _about(settings) as (client, job):
        found = list(client.follow(job, to_the_end=False, kinds=["event"]))
    if settings.json:
        return print_json([{"at": event["at"], "text": event["text"]} for event in found])
    for event in found:
        print(_time(event["at"]), harmless(event["text"]), sep="  ")


def cancel(settings: OneJobSettings, session: Session) -> None:
    with _about(settings) as (client, job_id):
        job = client.ask("cancel", job=job_id)
    if settings.json:
        print_json(job)
    elif job["state"] in OPEN:
        print(f"Job {job_id} is cancelled, and its worker has yet to say that it has stopped.")
    else:
        print(
            f"Job {job_id} {'is' if job['state'] == CANCELLED else 'had already'} {job['state']}."
        )


def fetch(settings: FetchSettings, session: Session) -> None:
    with _about(settings) as (client, job):
        brought = client.fetch(job, out := expanded(settings.out), say)
    if settings.json:
        print_json([str(path) for path in brought])
    else:
        tell_of(brought, out) if brought else say(f"Job {job} has no outputs to bring back.")


@contextlib.contextmanager
def _about(settings: OneJobSettings) -> Iterator[tuple[Client, int]]:
    if settings.id is None:
        raise InputError("Name the job by its id. `mlxcluster job list` shows them.")
    with contextlib.closing(Client(settings.target)) as client:
        yield client, settings.id


def _as_json_lines(records: Iterator[Message]) -> Message | None:
    decoders: defaultdict[object, codecs.IncrementalDecoder]
    decoders = defaultdict(lambda: codecs.getincrementaldecoder("utf-8")("replace"))
    for record in records:
        if record["kind"] == "end":
            return record
        if record["kind"] == "output":
            node, stream = record["node"], "stdout" if record["stream"] == 1 else "stderr"
            about = {"at": record["at"], "node": node, "stream": stream}
            text = decoders[node, stream].decode(record["data"])
            print(json.dumps(about | {"text": text}), flush=True)
    return None


def _time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


COMMANDS = {
    "list": Command("List the jobs.", ListSettings, list_jobs),
    "status": Command(
        "Show a job, and why it runs where it does or waits.", OneJobSettings, status
    ),
    "logs": Command("Print what a job has printed.", FollowSettings, logs),
    "events": Command("List what has happened to a job.", OneJobSettings, events),
    "cancel": Command("End a job, and all that it started.", OneJobSettings, cancel),
    "fetch": Command("Bring back what a job wrote under outputs/.", FetchSettings, fetch),
}


def run(arguments: list[str]) -> None:
    run_one_of("job", COMMANDS, arguments)
