"""A queue's fingerprint.

Pairing proves only that the other end knows the token, as every worker does. The fingerprint
identifies the queue itself, which signs each connection with its own key.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from mlxcluster.cluster import keys
from mlxcluster.errors import InputError
from mlxcluster.transport.link import Link

DIGITS = 32


def own_fingerprint() -> str:
    return _fingerprint(_key().public_key().public_bytes_raw())


def proof(link: Link) -> dict[str, str]:
    key = _key()
    public, signature = key.public_key().public_bytes_raw(), key.sign(link.binding)
    return {"key": public.hex(), "signature": signature.hex()}


def proven(link: Link, greeting: Mapping[str, Any]) -> str | None:
    """The fingerprint of the key that signed this link, or None if the signature is invalid."""
    try:
        public, signature = (bytes.fromhex(greeting[part]) for part in ("key", "signature"))
        Ed25519PublicKey.from_public_bytes(public).verify(signature, link.binding)
    except (InvalidSignature, KeyError, TypeError, ValueError):
        return None
    return _fingerprint(public)


def plain_fingerprint(typed: str) -> str:
    if not re.fullmatch(f"[0-9a-f]{{{DIGITS}}}", plain := re.sub(r"[\s:-]", "", typed).lower()):
        raise InputError(f"A fingerprint is {DIGITS} hex digits, as `up` shows it, not {typed!r}.")
    return plain


def _key() -> Ed25519PrivateKey:
    seed = hashlib.sha256(b"signing key" + keys.home_key().value).digest()
    return Ed25519PrivateKey.from_private_bytes(seed)


def _fingerprint(public: bytes) -> str:
    return hashlib.sha256(public).hexdigest()[:DIGITS]
