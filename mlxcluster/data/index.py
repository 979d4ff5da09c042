"""The index: each example's split, size and hashes, available without building the example."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_intdigest

from mlxcluster.arrays import Host
from mlxcluster.data.example import Example
from mlxcluster.data.layouts import Layout
from mlxcluster.data.messages import said

SYSTEM, USER, ASSISTANT, TOOL, DOCUMENT = range(5)
ROLE_CODES = {"system": SYSTEM, "user": USER, "assistant": ASSISTANT, "tool": TOOL}
_OTHER_SPACES = [c for c in map(chr, range(0x3001)) if c.isspace() and c != " "]

# A prompt's hash, whatever its case and spacing. The bare one leaves out system messages.
_KEYS = [("key", "<u8"), ("bare_key", "<u8")]
ENTRY = np.dtype(
    [
        *_KEYS,
        ("digest", "<u8"),  # A hash of the example's whole content.
        ("size", "<u4"),
        ("tenth", "u1"),
        ("has_reference", "?"),
        ("has_answer", "?"),
    ]
)
# The prompt of an assistant's turn that is not the chat's last.
EARLIER_PROMPT = np.dtype([*_KEYS, ("row", "<u4")])


@dataclass(frozen=True)
class Transcripts:
    """A batch of examples, with all their messages in one flat list."""

    roles: Host
    texts: list[str]
    # This and the fields below have one item for each example.
    lengths: Host
    prompt_lengths: Host
    contexts: Host
    has_reference: Host
    has_answer: Host
    details: list[str] | None = None  # What roles and texts leave out, such as tools and reasoning.
    split_texts: list[str] | None = None  # By default, the texts of the prompt's messages.

    @classmethod
    def of(cls, examples: Sequence[Example], layout: Layout) -> "Transcripts":
        examples = list(map(layout.indexed, examples))
        chats = [example.messages or example.prompt_messages for example in examples]
        roles = []
        for example, chat in zip(examples, chats, strict=True):
            codes = [ROLE_CODES.get(message["role"], USER) for message in chat]
            if example.text is not None:
                codes[0] = DOCUMENT
            roles += codes
        return cls(
            roles=np.array(roles, np.uint8),
            texts=[said(message) for chat in chats for message in chat],
            lengths=np.array([len(chat) for chat in chats]),
            prompt_lengths=np.array([len(example.prompt_messages) for example in examples]),
            contexts=np.array([example.context for example in examples]),
            has_reference=np.array([example.reference is not None for example in examples]),
            has_answer=np.array([example.has_answer for example in examples]),
            details=[_details(example) for example in examples],
            split_texts=[layout.split_text(example) for example in examples],
        )


def index(batch: Transcripts, store_rows: Host) -> tuple[Host, Host]:
    """An ENTRY for each example, and an EARLIER_PROMPT for each other turn of the assistant."""
    starts = np.cumsum(batch.lengths) - batch.lengths
    rows = np.repeat(np.arange(len(starts)), batch.lengths)
    positions = np.arange(len(rows)) - starts[rows]
    in_prompt = positions < batch.prompt_lengths[rows]
    prompt_texts = _squeeze(list(itertools.compress(batch.texts, in_prompt.tolist())))

    entries = np.zeros(len(starts), ENTRY)
    entries["has_reference"], entries["has_answer"] = batch.has_reference, batch.has_answer
    entries["digest"], entries["size"] = _digests_and_sizes(batch, starts, positions)
    entries["tenth"] = _tenths(_split_texts(batch, prompt_texts))

    turns = np.flatnonzero(in_prompt & (batch.roles == ASSISTANT))
    earlier = np.zeros(len(turns), EARLIER_PROMPT)
    earlier["row"] = store_rows[rows[turns]]
    hashes = np.zeros(len(rows), np.uint64)
    hashes[in_prompt] = _hashes(map(str.encode, map(str.casefold, prompt_texts)))
    for name, keys in _running_keys(hashes, batch.roles, starts[rows]).items():
        entries[name] = keys[starts + batch.prompt_lengths] - keys[starts]
        earlier[name] = keys[turns] - keys[starts[rows[turns]]]
    return entries, earlier


def scramble(numbers: Host) -> Host:
    """SplitMix64's output function: unlike NumPy's generators, it is the same in every version."""
    z = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def _details(example: Example) -> str:
    others = {i: message for i, message in enumerate(example.messages) if len(message) > 2}
    details = [others, example.tools, example.gold, *(example.rejected or ())]
    return json.dumps(details, default=str) if any(details) else ""


def _digests_and_sizes(batch: Transcripts, starts: Host, positions: Host) -> tuple[Host, Host]:
    texts = list(map(str.encode, batch.texts))
    places = scramble(positions * 8 + batch.roles)
    digests = np.add.reduceat(scramble(_hashes(texts) ^ places), starts) + scramble(batch.contexts)
    sizes = np.add.reduceat(np.fromiter(map(len, texts), np.int64), starts)
    if batch.details:
        extra_sizes = np.fromiter(map(len, batch.details), np.int64)
        digests += _hashes(map(str.encode, batch.details)) * (extra_sizes > 0)
        sizes += extra_sizes
    return digests, sizes


def _split_texts(batch: Transcripts, prompt_texts: list[str]) -> list[str]:
    if batch.split_texts is not None:
        return _squeeze(batch.split_texts)
    if len(prompt_texts) == len(batch.lengths):
        return prompt_texts
    bounds = itertools.pairwise([0, *np.cumsum(batch.prompt_lengths).tolist()])
    return [" ".join(filter(None, prompt_texts[start:end])) for start, end in bounds]


def _tenths(texts: list[str]) -> Host:
    """`locate.tenth_of`, for many at once."""
    digests = b"".join([hashlib.sha256(text.encode()).digest() for text in texts])
    return np.frombuffer(digests, ">u8")[::4] % 10


def _running_keys(hashes: Host, roles: Host, starts: Host) -> dict[str, Host]:
    """Prefix sums of message hashes, so that the key of any span of a chat is a difference."""
    is_spoken = roles != SYSTEM
    spoken_before = np.cumsum(is_spoken) - is_spoken
    terms = scramble(hashes ^ scramble(spoken_before - spoken_before[starts]))
    counted = {"key": terms, "bare_key": terms * is_spoken}
    zero = np.zeros(1, np.uint64)
    return {name: np.concatenate([zero, np.cumsum(each)]) for name, each in counted.items()}


def _squeeze(texts: list[str]) -> list[str]:
    """`" ".join(text.split())` for each, without the cost of an object for every word."""
    joined = "\0".join(texts)
    for space in _OTHER_SPACES:
        joined = joined.replace(space, " ")
    codes = np.frombuffer(joined.encode(), np.uint8)
    is_space = codes == ord(" ")
    is_repeat = is_space[1:] & is_space[:-1]
    if is_repeat.any():
        joined = codes[np.append(True, ~is_repeat)].tobytes().decode()
    parts = joined.split("\0")
    if len(parts) != len(texts):  # A text holds a NUL of its own.
        return [" ".join(text.split()) for text in texts]
    return list(map(str.strip, parts))


def _hashes(texts: Iterable[bytes]) -> Host:
    return np.fromiter(map(xxh3_64_intdigest, texts), np.uint64)
