"""An error for a client, which each family of routes puts into its own shape."""

from typing import Any


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def headers(self) -> dict[str, str]:
        extra = {
            401: {"WWW-Authenticate": "Bearer"},
            408: {"Connection": "close"},
            429: {"Retry-After": "1"},
        }
        return extra.get(self.status, {})


def invalid_schema(error: Exception) -> Refusal:
    return Refusal(400, f"The reply cannot be held to this schema. {error}", code="invalid_schema")


def openai_error(refusal: Refusal) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    usual = "invalid_request_error" if refusal.status < 500 else "server_error"
    details = {"type": kinds.get(refusal.status, usual), "param": refusal.param}
    return {"error": {"message": str(refusal), **details, "code": refusal.code}}
