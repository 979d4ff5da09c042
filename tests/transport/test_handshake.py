import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlxcluster import Mismatch, PeerLost
from mlxcluster.transport import cipher, frames
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.handshake import Identity, handshake
from mlxcluster.transport.listener import MAX_STRANGERS
from tests.support.ranks import SECRET, on_ranks, open_group, open_listener


class Recording(socket.socket):
    sent = b""

    def send(self, data):
        count = super().send(data)
        self.sent += bytes(data[:count])
        return count


@contextlib.contextmanager
def connection():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
    with Recording(fileno=ends[0].detach()) as a, Recording(fileno=ends[1].detach()) as b:
        yield a, b


def shake(sock, rank, timeout_s=5, **details):
    """Rank 1 dials."""
    me = Identity(rank, 2, **{"secret": SECRET, **details})
    caller = handshake(sock, me, "data" * rank, timeout_s)
    caller.link.send(b"the weights", 5)
    return caller.rank, caller.channel, bytes(caller.link.receive(99, 5)[1])


def meet(dialler=None, acceptor=None):
    """Both sides' futures, and the bytes that each sent."""
    with connection() as ends, ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(shake, ends[0], 1, **dialler or {}),
            pool.submit(shake, ends[1], 0, **acceptor or {}),
        ]
    return futures, [end.sent for end in ends]


@pytest.mark.parametrize(
    ("dialler", "acceptor", "readable"),
    [(None, None, True), (False, False, True), (True, False, False), (False, True, False)],
)
def test_both_learn_who_the_other_is_and_either_can_insist_on_encryption(
    dialler, acceptor, readable
):
    futures, sent = meet({"encrypt": dialler}, {"encrypt": acceptor})
    assert [f.result() for f in futures] == [(rank, "data", b"the weights") for rank in (0, 1)]
    assert [b"the weights" in stream for stream in sent] == [readable] * 2
    assert SECRET not in b"".join(sent)


def test_the_cipher_is_the_one_in_which_the_slower_end_is_fastest(monkeypatch):
    def modes(*speeds):
        monkeypatch.setattr(cipher, "speeds", iter(speeds).__next__)
        with connection() as ends, ThreadPoolExecutor() as pool:
            ranks = [Identity(rank, 2, SECRET, encrypt=True) for rank in (1, 0)]
            callers = pool.map(handshake, ends, ranks, ["data", ""], [5, 5])
            return {caller.link._sealer.mode for caller in callers}

    assert min(cipher.speeds().values()) > 0
    assert modes({"gcm": 9000, "ocb": 5000}, {"gcm": 4000, "ocb": 7500}) == {"ocb"}
    assert modes({"gcm": 9000, "ocb": 1500}, {"gcm": 4000, "ocb": 7500}) == {"gcm"}


def test_a_wrong_secret_fails_on_both_sides_and_is_shown_no_proof():
    futures, sent = meet({"secret": b"another secret"})
    assert all("another secret" in str(future.exception()) for future in futures)
    assert sent[1].endswith(b"}" + frames.header(frames.Kind.GOODBYE, 0, 0))


def test_a_rank_of_another_job_with_the_same_secret_is_not_let_in():
    assert all("another job" in str(future.exception()) for future in meet({"job": "7"})[0])


@pytest.mark.parametrize("side", [0, 1])
def test_a_recording_of_either_side_is_no_proof(side):
    recorded = meet()[1][side]
    with connection() as (player, victim):
        player.sendall(recorded)
        with pytest.raises(FrameError, match="secret"):
            shake(victim, side)


def test_a_silent_peer_is_given_up_on():
    with connection() as (_, waiting), pytest.raises(TimeoutError):
        shake(waiting, 0, timeout_s=0.2)


def test_strangers_who_connect_first_do_not_disturb_the_job():
    greetings = [b"GET / HTTP/1.1\r\n\r\n", frames.header(frames.Kind.HELLO, 0, 1 << 60)]
    greetings += [
        frames.header(frames.Kind.HELLO, 0, len(junk)) + junk
        for junk in (b"[" * 1000, b"{}", b"\xff")
    ]
    with contextlib.ExitStack() as strangers:

        def intrude(addresses):
            for greeting in greetings + [b""] * (MAX_STRANGERS + 10):
                strangers.enter_context(socket.create_connection(addresses[0])).sendall(greeting)
            with pytest.raises(Mismatch, match="another secret"):
                open_group(open_listener(1, 2, secret=b"a guess"), addresses[0][1])

        assert on_ranks(2, lambda group: group.all_reduce(1), before=intrude) == [2, 2]


def test_a_rank_that_never_comes_is_named_by_all_that_did():
    listeners = [open_listener(rank, 3) for rank in (0, 2)]
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(open_group, listener, listeners[0].port, startup_timeout=1)
            for listener in listeners
        ]
    for error in (future.exception() for future in futures):
        assert isinstance(error, PeerLost)
        assert (error.rank, str(error).startswith("rank 1 did not connect")) == (1, True)


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ([(1, 4)], "rank 0 has 3, and rank 1"),
        ([(1, 3), (1, 3)], "Two processes claim to be rank 1"),
    ],
)
def test_ranks_that_do_not_add_up_are_all_told_why(places, message):
    listeners = [open_listener(*place) for place in [(0, 3), *places]]
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(open_group, listener, listeners[0].port) for listener in listeners]
    assert all(message in str(future.exception()) for future in futures)
