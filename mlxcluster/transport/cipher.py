"""One direction of an encrypted connection: AES-128-OCB (RFC 7253) over numbered records.

The number is the nonce and never travels, so a record that is changed, dropped, repeated or
moved fails to open. OCB, because it is twice as fast as GCM on CPUs without AVX-512, and the
cipher is what limits an encrypted Thunderbolt link.
"""

import hmac

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESOCB3

from mlxcluster.transport.frames import FrameError

KEY_BYTES = TAG_BYTES = 16
# A long run sends terabytes, so keys are changed to stay far inside the cipher's bounds.
RECORDS_PER_KEY = 1 << 20


class Cipher:
    def __init__(self, key: bytes) -> None:
        self._key = key
        self._aes = AESOCB3(key)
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
            self._aes = AESOCB3(self._key)
        return self._records.to_bytes(12, "big")
