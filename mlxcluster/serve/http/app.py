"""The web application: its routes, who may call them, and the page."""

import secrets
from importlib.metadata import entry_points
from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from mlxcluster.serve.http import chat_routes
from mlxcluster.serve.http.apis import chat_completions, completions, messages, models, responses
from mlxcluster.serve.http.clients import key_of
from mlxcluster.serve.http.refusal import Refusal, openai_error
from mlxcluster.serve.http.service import Service
from mlxcluster.transport.interfaces import is_loopback

# Windows would take these from its registry, where they are often wrong.
_MEDIA = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
# Should a model's words ever reach the page as HTML, they could still run and load nothing.
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def create_app(service: Service) -> FastAPI:
    keys = service.settings.keys
    origins = [origin.lower().rstrip("/") for origin in service.settings.allow_origin]

    async def admit(request: Request) -> None:
        if not keys:
            _check_is_local(request, origins)
        elif request.scope["path"] != "/health":
            _check_key(request, keys)

    app = FastAPI(openapi_url=None)  # Its pages of documentation load from a CDN.
    for module in (models, completions, chat_completions, responses, messages, chat_routes):
        app.include_router(module.routes(service), dependencies=[Depends(admit)])
    for point in entry_points(group="mlxcluster.pages", name="chat"):
        for file in point.load().iterdir():
            _add_file(app, file)
    for kind in (Refusal, HTTPException):
        app.add_exception_handler(kind, _refuse)
    if origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


def _check_key(request: Request, keys: list[str]) -> None:
    given = key_of(request).encode()
    if not any(secrets.compare_digest(given, key.encode()) for key in keys):
        message = "The API key is missing or wrong. Send Authorization: Bearer KEY, or x-api-key."
        raise Refusal(401, message, code="invalid_api_key")


def _check_is_local(request: Request, origins: list[str]) -> None:
    """Any site that the user visits can make a browser call loopback, and can read the answer
    too if it points its own name there."""
    host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
    name = host if host.endswith("]") else host.rsplit(":", 1)[0]
    if not is_loopback(name):
        raise Refusal(403, f"With no --api-key, this server answers only as localhost, not {host}.")
    if origin and origin.lower() not in (f"http://{host}", *origins):
        raise Refusal(403, f"Pages from {origin} may not call this server. See --allow-origin.")


def _add_file(app: FastAPI, file: Path) -> None:
    content, media = file.read_bytes(), _MEDIA.get(file.suffix, "text/plain")

    async def send(request: Request) -> Response:
        return Response(content, media_type=media, headers=_PAGE_HEADERS)

    app.add_route("/" if file.name == "index.html" else f"/{file.name}", send)


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {request.method} {path}")
    assert isinstance(error, Refusal)
    if path in ("/chat", "/query", "/config", "/health"):
        body = chat_routes.error_body(error, path)
    elif path.startswith("/v1/messages"):
        body = messages.error_body(error)
    else:
        body = openai_error(error)
    return JSONResponse(body, error.status, error.headers)
