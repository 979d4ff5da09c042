"""/v1/models."""

import time
from typing import Any

from fastapi import APIRouter

from mlxcluster.serve.http.refusal import Refusal
from mlxcluster.serve.http.service import Service


def routes(service: Service) -> APIRouter:
    router, started = APIRouter(prefix="/v1"), int(time.time())

    def about(name: str) -> dict[str, Any]:
        usual = {"id": name, "object": "model", "created": started, "owned_by": "mlxcluster"}
        return usual | {"checkpoint": service.checkpoint(name)}

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [about(name) for name in service.served.names]}

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name not in service.served.names:
            message = f"There is no model {name!r} here. See /v1/models."
            raise Refusal(404, message, param="model", code="model_not_found")
        return about(name)

    return router
