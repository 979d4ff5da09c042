"""Passwords in URLs, which are masked wherever a URL is stored, shown or sent."""

import re

MASK = "***"

# A password that was typed without escapes may hold any of "/?#@". Digits and a slash are a port.
_PASSWORD = re.compile(r"(://[^\s/:@\[]*:)(?!\d+/)\S+(?=@)")
# With no password, the user is the secret: https://TOKEN@host.
_TOKEN = re.compile(r"(?i)(https?://)[^\s/:@]+(?=:?@)")
_PARAMETER = re.compile(r"(?i)([?&][\w-]*(?:key|token|secret|password|sig|signature)=)[^\s&#'\"]+")


def masked(text: str) -> str:
    """With MASK for the credentials of each URL in it."""
    if "://" not in text:
        return text
    for pattern in (_PASSWORD, _TOKEN, _PARAMETER):
        text = pattern.sub(rf"\1{MASK}", text)
    return text
