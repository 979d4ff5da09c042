"""A worker: it runs what its queue gives it, and goes on doing so while the queue is away."""

from mlxcluster.jobs.worker.connection import Worker

__all__ = ["Worker"]
