"""`Server`: uvicorn on a thread, and thread-safe calls into it for the engine."""

import asyncio
import contextlib
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import uvicorn

from mlxcluster.errors import InputError, PeerLost
from mlxcluster.inference.requests import Token
from mlxcluster.serve.adapters import Version
from mlxcluster.serve.http.app import create_app
from mlxcluster.serve.http.connections import Connections
from mlxcluster.serve.http.service import Service
from mlxcluster.serve.model import Served
from mlxcluster.serve.plan import Plan
from mlxcluster.serve.replica import Order
from mlxcluster.serve.settings import ServeSettings

GRACE_S = 2
OPEN_FILES = 10240  # As many as every macOS grants.


class Server:
    """It answers at once. Requests that come before the first `attach` wait for it."""

    def __init__(self, settings: ServeSettings, served: Served) -> None:
        settings.check_exposure()
        self._served = served
        self._service = service = Service(settings, served)
        self.dispatcher = service.dispatcher  # Other threads may only read its figures.
        self.grammars = service.grammars
        config = uvicorn.Config(
            create_app(service),
            http=cast(Any, Connections(settings.max_batch + settings.max_queue)),
            proxy_headers=False,  # Or any caller on this machine could claim another's address.
            lifespan="off",
            ws="none",
            log_level="error",
            timeout_graceful_shutdown=GRACE_S,
            timeout_keep_alive=75,  # Longer than clients keep theirs, or the two would race.
        )
        self._uvicorn = uvicorn.Server(config)
        _allow_many_sockets()
        self._socket = _listen(settings.host, settings.port)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="http", daemon=True)
        self._thread.start()

    @property
    def url(self) -> str:
        host, port = self._socket.getsockname()[:2]
        host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def attach(self, plan: Plan, dtype: str, replicas: Sequence[Callable[[Order], None]]) -> None:
        self._service.served = self._served.within(plan.cache_tokens)
        self._soon(self.dispatcher.attach, plan, dtype, replicas)

    def publish(self, model: str, version: Version) -> None:
        self._soon(self.dispatcher.publish, model, version)

    def detach(self, lost: PeerLost | None) -> None:
        self._soon(self.dispatcher.detach, lost)

    def hear(self, tokens: list[Token]) -> None:
        self._soon(self.dispatcher.hear, tokens)

    def close(self, reason: str) -> None:
        self._soon(self.dispatcher.close, reason)
        self._uvicorn.should_exit = True
        self._thread.join(GRACE_S + 1)
        if not self._thread.is_alive():
            self._loop.close()
            self._socket.close()

    def _soon(self, work: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # A channel may deliver after the loop has closed.
            self._loop.call_soon_threadsafe(work, *arguments)

    def _run(self) -> None:
        self._loop.run_until_complete(self._uvicorn.serve([self._socket]))


def _allow_many_sockets() -> None:
    """A Mac's usual limit is 256, which one client's connections could use up."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft < OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(OPEN_FILES, hard), hard))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=1024)
    except (OSError, UnicodeError, TypeError) as error:
        problem = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise InputError(
            f"Cannot listen on {host}, port {port}: {problem}. Pass another --port or --host."
        ) from error
    # Connections inherit it. asyncio would set it only on a socket that it knows to be TCP.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
