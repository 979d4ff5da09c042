"""From what a client asks for to requests, within the server's limits.

The event loop carries every client's tokens, so it does nothing whose cost a client chooses.
Parsing, templates and tokenizing run on threads, and for each client one request at a time.
"""

import asyncio
import secrets
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from fastapi import Request

from mlxcluster.errors import InputError
from mlxcluster.inference import requests
from mlxcluster.inference.grammar import Grammars
from mlxcluster.lm import ChatEncoder
from mlxcluster.lm.replies import Assistant, ReplyParser
from mlxcluster.lm.tokenizer import LONGEST_TOKEN_CHARS
from mlxcluster.serve.http.bodies import B, Options, parse, read
from mlxcluster.serve.http.clients import Client, client_of
from mlxcluster.serve.http.dispatcher import Dispatcher
from mlxcluster.serve.http.refusal import Refusal, invalid_schema
from mlxcluster.serve.http.reply import Completions, Reply
from mlxcluster.serve.http.transcript import Transcript
from mlxcluster.serve.model import Served
from mlxcluster.serve.names import model_named
from mlxcluster.serve.settings import ServeSettings

# Below this, dividing by the temperature could overflow.
_COLDEST = 1e-5
# Enough for the last character of a prompt.
_LEAD_IN_TOKENS = 4
_LONG_CHARS = 1 << 18

T = TypeVar("T")


class Service:
    def __init__(self, settings: ServeSettings, served: Served) -> None:
        self.settings, self.served = settings, served
        chats = _chat_encoders(served)
        self.tokenizer = chats[served.names[0]].tokenizer
        assistants = {each: Assistant(each) for each in set(chats.values())}
        self._assistants = {name: assistants[each] for name, each in chats.items()}
        self.grammars = Grammars(self.tokenizer.for_grammars)
        self.dispatcher = Dispatcher(settings.max_batch, settings.max_queue)
        self._watchers: set[asyncio.Task[None]] = set()
        self._has_keys = bool(settings.keys)
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()

    def client_of(self, request: Request) -> Client:
        return client_of(request, key_is_checked=self._has_keys)

    async def prepare(self, request: Request, kind: type[B], work: Callable[[B], T]) -> T:
        """What `work` makes of the request's body, off the event loop."""
        raw = await read(request, self.settings.max_body_bytes)
        limit = self.settings.max_messages
        return await self.off_loop(request, lambda: work(parse(raw, kind, limit)))

    async def off_loop(self, request: Request, work: Callable[[], T]) -> T:
        async with self._turns.setdefault(self.client_of(request).id, asyncio.Lock()):
            if await request.is_disconnected():
                raise Refusal(499, "The client has left.")
            return await asyncio.to_thread(work)

    def model_named(self, name: str) -> str:
        if found := model_named(name, self.served.names, self.served.source.name):
            return found
        message = (
            f"There is no model {name!r:.200}. Ask for one of: {', '.join(self.served.names)}."
        )
        raise Refusal(404, message, param="model", code="model_not_found")

    def assistant(self, model: str) -> Assistant:
        return self._assistants[self.model_named(model)]

    def checkpoint(self, model: str) -> str | None:
        """The one that a new request of that model gets."""
        version = self.dispatcher.versions.get(model)
        return version.checkpoint if version else self.served.models[model].checkpoint

    def encode_text(self, text: str) -> list[int]:
        self.check_size(text)
        try:
            return self.tokenizer.encode_document(text)
        except InputError as error:
            raise Refusal(400, f"prompt: {error}", param="prompt") from None

    def completions(
        self,
        prompts: Sequence[list[int]],
        options: Options,
        *,
        each: int = 1,
        logprobs: int | None = None,
        continues: bool = False,
        scores_prompts: bool = False,
        grammar: str = "",
        parser: Callable[[], ReplyParser | None] = lambda: None,
    ) -> Completions:
        """`each` completions of every prompt. With `continues`, they go on from its last word."""
        if (count := each * len(prompts)) > (limit := self.dispatcher.client_limit):
            message = f"This asks for {count} completions, and the server takes {limit}."
            raise Refusal(400, message, param="n")
        unset = self.served.sampling.keys() - options.model_fields_set
        options = options.model_copy(update={name: self.served.sampling[name] for name in unset})
        seed = secrets.randbits(63) if options.seed is None else options.seed
        model, stops = self.model_named(options.model), [stop for stop in options.stop if stop]
        self._check_tokens(list(options.logit_bias), "logit_bias")
        if grammar:
            self._check_grammar(grammar)
        asked, transcripts = [], []
        for prompt in prompts:
            request = requests.Request(
                id=-1,
                tokens=prompt,
                prompt_tokens=len(prompt),
                max_tokens=self._room_after(prompt, options.max_tokens),
                end_tokens=sorted(self.tokenizer.end_tokens),
                temperature=0 if options.temperature < _COLDEST else options.temperature,
                top_p=options.top_p,
                top_k=max(0, options.top_k),
                min_p=options.min_p,
                repetition_penalty=options.repetition_penalty,
                logprobs=logprobs,
                scores_prompt=scores_prompts,
                presence_penalty=options.presence_penalty,
                frequency_penalty=options.frequency_penalty,
                logit_bias=list(options.logit_bias.items()),
                grammar=grammar,
            )
            asked += [request._replace(seed=(seed, i)) for i in range(each)]
            before = prompt[-_LEAD_IN_TOKENS:] if continues else ()
            transcripts += [
                Transcript(self.tokenizer, stops, before, parser()) for _ in range(each)
            ]
        return Completions(asked, transcripts, model, sum(map(len, prompts)))

    def begin(self, request: Request, completions: Completions) -> Reply:
        reply = Reply(self.dispatcher, self.client_of(request), completions)
        self._watchers.add(watcher := asyncio.create_task(_close_when_gone(request, reply)))
        watcher.add_done_callback(self._watchers.discard)
        return reply

    def _room_after(self, prompt: list[int], max_tokens: int | None) -> int:
        if not prompt:
            raise Refusal(400, "The prompt is empty.", param="prompt")
        self._check_tokens(prompt, "prompt")
        room = self.served.context - len(prompt)
        if room < (1 if max_tokens is None else max_tokens):
            if room < 1:
                raise self._too_long(f"{len(prompt)} tokens")
            size = f"{len(prompt)} tokens, and up to {max_tokens} more are asked for"
            raise self._too_long(size, f"ask for at most {room}")
        return min(room, self.settings.max_tokens) if max_tokens is None else max_tokens

    def _check_tokens(self, tokens: list[int], param: str) -> None:
        size = self.served.source.text_config["vocab_size"]
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise Refusal(400, f"{param}: Token ids run from 0 to {size - 1}.", param=param)

    def _check_grammar(self, grammar: str) -> None:
        try:
            self.grammars.check(grammar)
        except InputError as error:
            raise invalid_schema(error) from None

    def check_size(self, text: str) -> None:
        """Refuse a text that is far too long, before tokenizing it all.

        A long text is counted in pieces, which let other clients take turns.
        """
        far_over = 2 * self.served.context
        if len(text) > self.served.context * LONGEST_TOKEN_CHARS or (
            len(text) > _LONG_CHARS and self.tokenizer.count(text, far_over) > far_over
        ):
            raise self._too_long(f"{len(text)} characters")

    def _too_long(self, size: str, way_out: str = "start a new chat") -> Refusal:
        message = (
            f"The context holds {self.served.context} tokens, but the prompt has {size}. "
            f"Shorten it, or {way_out}."
        )
        return Refusal(400, message, code="context_length_exceeded")


def _chat_encoders(served: Served) -> dict[str, ChatEncoder]:
    """Models whose chats are written alike share one, since each loads a tokenizer."""
    by_template: dict[Hashable, ChatEncoder] = {}
    found = {}
    for name, model in served.models.items():
        chat = model.chat
        key = model.source.chat_template, chat.chat_template_kwargs, chat.chat_template_date
        if key not in by_template:
            by_template[key] = ChatEncoder(model.source, chat)
        found[name] = by_template[key]
    return found


async def _close_when_gone(request: Request, reply: Reply) -> None:
    """The server reports a disconnect when the client leaves, and also when the response ends."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        reply.close()
