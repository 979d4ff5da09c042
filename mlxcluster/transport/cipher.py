"""One direction of an encrypted connection: AES-128, in GCM or OCB, over numbered records.

The number is the nonce and never travels, so a record that is changed, dropped, repeated or
moved fails to open. The cipher is what limits an encrypted Thunderbolt link, and which mode is the
faster depends on the CPU: OCB is twice as fast as GCM on one without AVX-512. So both are timed.
"""

import functools
import hmac
import timeit
from collections.abc import Mapping

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESOCB3

from mlxcluster.transport.frames import FrameError

MODES: dict[str, type[AESGCM] | type[AESOCB3]] = {"gcm": AESGCM, "ocb": AESOCB3}
KEY_BYTES = TAG_BYTES = 16
# A long run sends terabytes, so keys are changed to stay far inside the cipher's bounds.
RECORDS_PER_KEY = 1 << 18


class Cipher:
    def __init__(self, mode: str, key: bytes) -> None:
        self.mode = mode
        self._key = key
        self._aes = MODES[mode](key)
        self._records = 0

    def seal(self, plain: bytes | memoryview, into: memoryview) -> int:
        """Write the record at the start of `into`, and return its size."""
        nonce, size = self._next_nonce(), len(plain) + TAG_BYTES
        self._aes.encrypt_into(nonce, plain, None, into[:size])
        return size

    def open(self, record: memoryview, into: memoryview) -> None:
        nonce = self._next_nonce()
        try:
            self._aes.decrypt_into(nonce, record, None, into)
        except InvalidTag:
            raise FrameError("sent bytes that were changed on the way") from None

    def _next_nonce(self) -> bytes:
        self._records += 1
        if self._records % RECORDS_PER_KEY == 0:
            self._key = hmac.digest(self._key, b"next key", "sha256")[:KEY_BYTES]
            self._aes = MODES[self.mode](self._key)
        return self._records.to_bytes(12, "big")


@functools.cache
def speeds() -> dict[str, int]:
    """Each mode's megabytes a second on this CPU. Measuring takes a fraction of a millisecond."""
    plain = bytes(1 << 16)
    sealed = memoryview(bytearray(len(plain) + TAG_BYTES))

    def speed(mode: str) -> int:
        seal = functools.partial(Cipher(mode, bytes(KEY_BYTES)).seal, plain, sealed)
        return round(len(plain) / min(timeit.repeat(seal, number=1, repeat=5)) / 1e6)

    return {mode: speed(mode) for mode in MODES}


def fastest(*ends: Mapping[str, int]) -> str:
    """The mode in which the slower end is fastest."""
    return max(MODES, key=lambda mode: min(end[mode] for end in ends))
