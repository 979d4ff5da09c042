import itertools
import random

import pytest

from mlxcluster.transport import frames
from mlxcluster.transport.frames import Decoder, FrameError, Kind


def test_the_header_is_as_documented():
    expected = b"MX\x01\x05\x00\x00\x00\x07\x00\x00\x00\x00\x00\x00\x00\x02hi"
    assert frames.encode(Kind.DATA, 7, b"hi") == expected


@pytest.mark.parametrize("seed", range(10))
def test_frames_come_out_whole_however_the_stream_is_cut(seed):
    rng = random.Random(seed)
    sent = [(rng.choice(list(Kind)), rng.randbytes(rng.choice([0, 1, 300]))) for _ in range(20)]
    stream = b"".join(frames.encode(kind, 3, payload) for kind, payload in sent)
    cuts = [0, *sorted(rng.sample(range(len(stream)), 60)), len(stream)]
    decoder = Decoder(epoch=3)
    assert [f for a, b in itertools.pairwise(cuts) for f in decoder.feed(stream[a:b])] == sent


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "does not speak"),
        (b"MX\x09" + bytes(13), "version 9 and this node 1"),
        (frames.header(Kind.DATA, 4, 0), "epoch 4 during epoch 0"),
        (frames.header(Kind.DATA, 0, 1 << 60), f"announced {1 << 60} bytes"),
        (b"MX\x01\x63" + bytes(12), "unknown kind 99"),
    ],
)
def test_a_bad_header_is_refused_before_its_payload(raw, message):
    with pytest.raises(FrameError, match=message):
        Decoder(epoch=0).feed(raw)
