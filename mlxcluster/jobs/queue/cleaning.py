"""Removing what a queue no longer needs."""

import re
import shutil
import time
from pathlib import Path

from mlxcluster.cluster.shipping import transfer
from mlxcluster.jobs.queue.scheduler import Scheduler
from mlxcluster.jobs.spec import ENDED
from mlxcluster.jobs.wire import Message

# A job's key, which names its folder.
KEY = re.compile(r"[0-9a-f]{32}")
# A folder that no job owns may be that of a submit which is under way.
ORPHAN_S = 86400.0


def gc(scheduler: Scheduler, folder: Path, age_s: float, *, dry_run: bool, held: bool) -> Message:
    """Files go first, since the store needs room to forget a job."""
    before, store = time.time() - age_s, scheduler.store
    with scheduler.changed:
        query = f"SELECT id, key, output_bytes FROM jobs WHERE state IN {ENDED} AND ended_at <= ?"
        old = store.all(query, before)
        spared = [job["id"] for job in old if not held and scheduler.held.waiting(job["id"])]
        old = [job for job in old if job["id"] not in spared]
        owned = {key for (key,) in store.all("SELECT key FROM jobs")}
    folders = [folder / job["key"] for job in old] + [
        path
        for path in folder.glob("*")
        if KEY.fullmatch(path.name)
        and path.name not in owned
        and path.stat().st_mtime < time.time() - ORPHAN_S
    ]
    freed = sum(x.stat().st_size for path in folders for x in path.rglob("*") if x.is_file())
    freed += sum(job["output_bytes"] for job in old)
    freed += transfer.sweep_cache(age_s, dry_run=dry_run)
    jobs = [job["id"] for job in old]
    if not dry_run:
        for path in folders:
            shutil.rmtree(path, ignore_errors=True)
        with scheduler.changed:
            with store.cleaning():
                scheduler.forget(jobs)
                store.rows("DELETE FROM workers WHERE left_at <= ?", before)
            for member in scheduler.pool.members.values():
                if member.line and not member.is_own:
                    member.line.send({"kind": "gc", "older_than_s": age_s}, b"")
    return {"jobs": jobs, "freed_bytes": freed, "held": spared}


def drop_inputs(scheduler: Scheduler, folder: Path) -> None:
    """Delete the input files of jobs that have ended since the last call."""
    query = f"SELECT key FROM jobs WHERE id = ? AND state IN {ENDED}"
    with scheduler.changed:
        keys = [scheduler.store.value(query, job) for job in scheduler.outcomes.ended]
        scheduler.outcomes.ended.clear()
    for key in filter(None, keys):
        shutil.rmtree(folder / key / "sent", ignore_errors=True)
