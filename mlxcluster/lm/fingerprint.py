"""What identifies a model's weights: the same on every rank, whichever shards it holds."""

import hashlib
from collections.abc import Callable, Sequence

from mlxcluster.arrays.files import sha256_of
from mlxcluster.lm.shards import Shard

_DIGITS_OF_BYTES, _DIGITS_OF_HASHES = 16, 20


class Fingerprint(str):
    """The start of one file's SHA-256, or of the SHA-256 of several files' hashes.

    Format 1 stored a hash of the bytes of all files, end to end. It has fewer digits.
    """

    of_all_bytes: Callable[[], str]


def fingerprint_of(files: Sequence[Shard], bits: int | None = None) -> Fingerprint:
    digest = files[0].sha256[:_DIGITS_OF_BYTES]
    if len(files) > 1:
        hashes = " ".join(file.sha256 for file in files)
        digest = hashlib.sha256(hashes.encode()).hexdigest()[:_DIGITS_OF_HASHES]
    found = Fingerprint(f"{digest} in {bits} bits" if bits else digest)
    found.of_all_bytes = lambda: sha256_of(*(file.fetch() for file in files))[:_DIGITS_OF_BYTES]
    return found


def matches(stored: object, now: object) -> bool:
    """Whether they are equal. Telling that of a fingerprint of format 1 fetches every shard."""
    if isinstance(now, Fingerprint) and len(now) == _DIGITS_OF_HASHES:
        is_of_format_1 = isinstance(stored, str) and len(stored) == _DIGITS_OF_BYTES
        return stored == (now.of_all_bytes() if is_of_format_1 else now)
    return stored == now
