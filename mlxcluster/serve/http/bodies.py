"""Reading a request's JSON, and the fields that all routes share."""

import asyncio
import json
from typing import Annotated, Any, TypeVar

from fastapi import Request
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from starlette.requests import ClientDisconnect

from mlxcluster.errors import first_line
from mlxcluster.serve.http.refusal import Refusal
from mlxcluster.serve.http.unsupported import check_supported

BODY_TIMEOUT_S = 30.0
MAX_STOPS, MAX_STOP_CHARS, MAX_BIASES = 16, 256, 1024


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("Text must not hold half of a surrogate pair") from None
    return text


def _joined(separator: str) -> BeforeValidator:
    def join(content: Any) -> Any:
        if not isinstance(content, list):
            return content
        parts = (part if isinstance(part, dict) else {} for part in content)
        texts: list[Any] = [part.get("text", part.get("refusal")) for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("This server takes only parts of type text")
        return separator.join(texts)

    return BeforeValidator(join)


def _few_biases(biases: Any) -> Any:
    """pydantic would count them only after it has written an error for each."""
    if isinstance(biases, dict) and len(biases) > MAX_BIASES:
        raise ValueError(f"There may be at most {MAX_BIASES} tokens")
    return biases


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


T = TypeVar("T")
Text = Annotated[str, AfterValidator(_encodable)]
# Text, or a list of parts that have some.
Content = Annotated[Text, _joined("")]
Paragraphs = Annotated[Text, _joined("\n\n")]
Items = Annotated[list[T], Field(fail_fast=True)]
BY_TYPE = Field(discriminator="type")
Stops = Annotated[
    list[Annotated[Text, Field(max_length=MAX_STOP_CHARS)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(listed),
]


class Body(BaseModel):
    """Unknown fields are ignored, and null means the default, as OpenAI's clients expect."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            raise ValueError("Input should be a JSON object")
        return {name: value for name, value in raw.items() if value is not None}


class Options(Body):
    model: Text = ""
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops = []
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few_biases)
    ] = {}


B = TypeVar("B", bound=Body)


async def read(request: Request, max_bytes: int) -> bytes:
    try:
        return await asyncio.wait_for(_bytes(request, max_bytes), BODY_TIMEOUT_S)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The body did not arrive within {BODY_TIMEOUT_S:g} s.") from None


def parse(raw: bytes, kind: type[B], max_messages: int) -> B:
    """As JSON whatever the content type says, since `curl -d` names a wrong one."""
    try:
        fields = json.loads(raw)
        if isinstance(fields, dict):
            check_supported(fields, kind.model_fields)
            for name in kind.model_fields.keys() & {"messages", "input"}:
                _check_count(fields.get(name), max_messages)
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        problem = first["msg"].removeprefix("Value error, ")
        raise Refusal(400, f"{where or 'The body'}: {problem}.", param=where or None) from None
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not JSON: {first_line(error)}.") from None


def _check_count(messages: Any, limit: int) -> None:
    """Before any of them is looked at."""
    if isinstance(messages, list) and len(messages) > limit:
        message = f"There are {len(messages)} messages, and the limit is {limit} (--max-messages)."
        raise Refusal(400, message, param="messages", code="too_many_messages")


async def _bytes(request: Request, max_bytes: int) -> bytes:
    message = f"The body is over the limit of {max_bytes} bytes (--max-body-bytes)."
    too_large = Refusal(413, message, code="body_too_large")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    return bytes(body)
