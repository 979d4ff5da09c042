import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlxcluster.errors import PeerLost
from mlxcluster.transport import frames
from mlxcluster.transport.connect import Membership, connect
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.handshake import Hello, handshake
from tests.support.ranks import SECRET, listen, on_ranks

DIALLER, ACCEPTOR = Hello(1, "jetson", "data"), Hello(0, "studio", "")


class Recording(socket.socket):
    sent = b""

    def sendall(self, data):
        self.sent += data
        super().sendall(data)


def shake(sock, me, secret=SECRET, timeout_s=5):
    with sock:
        return handshake(sock, me, secret, dialled=me is DIALLER, epoch=0, timeout_s=timeout_s)


def meet(dialler_secret):
    """Both sides' futures, and the bytes that each sent."""
    ends = [Recording(fileno=end.detach()) for end in socket.socketpair()]
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(shake, ends[0], DIALLER, dialler_secret),
            pool.submit(shake, ends[1], ACCEPTOR),
        ]
    return futures, [end.sent for end in ends]


def test_both_learn_who_the_other_is_and_the_secret_stays_home():
    futures, sent = meet(SECRET)
    assert [future.result() for future in futures] == [ACCEPTOR, DIALLER]
    assert SECRET not in b"".join(sent)


def test_a_wrong_secret_fails_on_both_sides_and_is_shown_no_proof():
    futures, sent = meet(b"another secret")
    assert all("secret" in str(future.exception()) for future in futures)
    assert [frame.kind for frame in frames.Decoder(0).feed(sent[1])] == [frames.Kind.HELLO]


@pytest.mark.parametrize("side", [0, 1])
def test_a_recording_of_either_side_is_no_proof(side):
    recorded = meet(SECRET)[1][side]
    player, victim = socket.socketpair()
    with player:
        player.sendall(recorded)
        with pytest.raises(FrameError, match="secret"):
            shake(victim, [ACCEPTOR, DIALLER][side])


def test_a_silent_peer_is_given_up_on():
    silent, waiting = socket.socketpair()
    with silent, pytest.raises(TimeoutError):
        shake(waiting, ACCEPTOR, timeout_s=0.2)


def test_strangers_who_connect_first_do_not_disturb_the_job():
    strangers = []

    def intrude(addresses):
        for greeting in (
            b"",
            b"GET / HTTP/1.1\r\n\r\n",
            frames.header(frames.Kind.HELLO, 0, 1 << 60),
        ):
            strangers.append(socket.create_connection(addresses[0]))
            strangers[-1].sendall(greeting)

    assert on_ranks(2, lambda group: group.all_reduce(1), before=intrude) == [2, 2]
    for stranger in strangers:
        stranger.close()


@pytest.mark.parametrize(("me", "missing"), [(0, 1), (1, 0)])
def test_a_rank_that_never_comes_is_named(me, missing):
    with listen() as listener, pytest.raises(PeerLost, match=f"rank {missing} did not connect"):
        connect(Membership(me, 2, SECRET), listener, lambda rank: None, 0.2)
