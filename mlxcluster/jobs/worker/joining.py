"""`mlxcluster join`, when the other end is a queue."""

import time
from collections.abc import Mapping
from typing import Any, NoReturn

from mlxcluster.cluster import telemetry
from mlxcluster.cluster.launch.awake import staying_awake
from mlxcluster.jobs import contact, resources
from mlxcluster.jobs.contact import Contact
from mlxcluster.jobs.spec import WorkerSettings
from mlxcluster.jobs.worker import Worker


def work_for(queue: Contact, greeting: Mapping[str, Any], offer: WorkerSettings) -> NoReturn:
    """Work until interrupted or the queue is lost. Meanwhile a local `submit` goes there."""
    worker = Worker(queue, resources.detect().limited(offer))
    with (
        contact.noting(contact.JOINED, queue),
        worker.in_background(),
        telemetry.waiting("worker", f"working for {greeting['queue']}"),
        staying_awake(),
    ):
        while True:
            time.sleep(0.5)
            worker.check()
