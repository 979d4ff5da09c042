import contextlib
import itertools
import random
import socket

import pytest

from mlxcluster.transport import cipher, frames
from mlxcluster.transport.frames import CHUNK_BYTES, FrameError, Kind
from mlxcluster.transport.link import Link

LIMIT = 1 << 20
both_ways = pytest.mark.parametrize("encrypted", [False, *cipher.MODES])
each_mode = pytest.mark.parametrize("mode", cipher.MODES)


@contextlib.contextmanager
def link_and_far_end(encrypted):
    near, far = socket.socketpair()
    with near, far:
        link = Link(near, epoch=3)
        far.setblocking(False)
        if encrypted:
            link.encrypt(encrypted, bytes(16), bytes(16))
        yield link, far


def written(messages, encrypted):
    stream = b""
    with link_and_far_end(encrypted) as (link, far):
        for kind, payload in messages:
            for _ in itertools.chain(link.write(payload, kind), [None]):
                with contextlib.suppress(BlockingIOError):
                    while True:
                        stream += far.recv(1 << 20)
    return stream


def parsed(stream, encrypted, rng=None):
    """The frames in a stream that arrives in pieces, and then the error that ended it."""
    found, rng = [], rng or random.Random(0)
    with link_and_far_end(encrypted) as (link, far):

        def reader():
            while True:
                kind, payload = yield from link.read(LIMIT)
                found.append((kind, bytes(payload)))

        try:
            for moved in reader():
                if not moved and stream:
                    stream = stream[far.send(stream[: rng.choice([1, 7, 16, 300, 60_000])]) :]
                elif not moved:
                    far.close()
        except (FrameError, ConnectionError) as error:
            return found, error


def some_frames(rng, sizes=(0, 1, 300)):
    return [(rng.choice(list(Kind)), rng.randbytes(rng.choice(sizes))) for _ in range(8)]


def test_the_header_is_as_documented():
    expected = b"MX\x02\x05\x00\x00\x00\x03\x00\x00\x00\x00\x00\x00\x00\x02hi"
    assert written([(Kind.DATA, b"hi")], encrypted=False) == expected


@both_ways
@pytest.mark.parametrize("seed", range(5))
def test_frames_come_out_whole_however_the_stream_is_cut(seed, encrypted):
    rng = random.Random(seed)
    sent = some_frames(rng, [0, 1, 300, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES + 5])
    assert parsed(written(sent, encrypted), encrypted, rng)[0] == sent


@both_ways
def test_a_fuzzed_stream_ends_in_an_error_and_if_encrypted_gives_nothing_false(encrypted):
    rng, refused = random.Random(0), 0
    for _ in range(600):
        sent = some_frames(rng)
        stream = bytearray(written(sent, encrypted))
        start, length = rng.randrange(len(stream) - 40), rng.choice([1, 1, 4, 32])
        part = stream[start : start + length]
        flipped = bytes([part[0] ^ 1 << rng.randrange(8)]) + part[1:]
        stream[start : start + length] = rng.choice([flipped, b"", part * 2, b"\xff" * 8 + part])
        found, error = parsed(bytes(stream), encrypted, rng)
        assert all(len(payload) <= LIMIT for _, payload in found)
        assert not encrypted or found == sent[: len(found)]
        refused += isinstance(error, FrameError)
    assert refused > (550 if encrypted else 300)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "does not speak"),
        (b"MX\x09" + bytes(13), "version 9 and this node 2"),
        (frames.header(Kind.DATA, 4, 0), "epoch 4 during epoch 3"),
        (frames.header(Kind.DATA, 3, 1 << 60), f"announced {1 << 60} bytes"),
        (b"MX\x02\x63\0\0\0\x03" + bytes(8), "unknown kind 99"),
    ],
)
def test_a_bad_header_is_refused_before_its_payload(raw, message):
    assert message in str(parsed(raw, encrypted=False)[1])


@each_mode
def test_a_record_that_is_played_again_is_refused(mode):
    stream = written([(Kind.DATA, b"secret weights")], mode)
    assert b"secret" not in stream
    found, error = parsed(stream * 2, mode)
    assert (len(found), "changed on the way" in str(error)) == (1, True)


@each_mode
def test_both_ends_change_keys_at_the_same_record(monkeypatch, mode):
    sent = [(Kind.DATA, b"x")] * 6
    with_one_key = written(sent, mode)
    monkeypatch.setattr(cipher, "RECORDS_PER_KEY", 5)
    assert parsed(written(sent, mode), mode)[0] == sent
    assert len(parsed(with_one_key, mode)[0]) == 2
