"""Passwords in URLs, which are masked wherever a URL is stored, shown or sent."""

import json
import os
import re

MASK = "***"
# From a launcher to its ranks on other machines: each URL by its masked form, as JSON.
VARIABLE = "MLXCLUSTER_URLS"

# A password that was typed without escapes may hold any of "/?#@". Digits and a slash are a port.
_PASSWORD = re.compile(r"(://[^\s/:@\[]*:)(?!\d+/)\S+(?=@)")
# With no password, the user is the secret: https://TOKEN@host.
_TOKEN = re.compile(r"(?i)(https?://)[^\s/:@]+:?(?=@)")
_PARAMETER = re.compile(r"(?i)([?&][\w-]*(?:key|token|secret|password|sig|signature)=)[^\s&#'\"]+")


def masked(text: str) -> str:
    """With MASK for the credentials of each URL in it."""
    if "://" not in text:
        return text
    for pattern in (_PASSWORD, _TOKEN, _PARAMETER):
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def masked_url(url: str) -> str:
    """For text that is meant as one URL, however malformed, so up to its last @."""
    if found := re.fullmatch(r"(?s)(\w+://)?(.*)@(.*)", url):
        user, _, password = found[2].partition(":")
        url = f"{found[1] or ''}{f'{user}:' if password else ''}{MASK}@{found[3]}"
    return _PARAMETER.sub(rf"\1{MASK}", url)


def unmasked_url(url: str) -> str:
    """On a rank, the URL that its launcher was given. Anywhere else, `url` itself."""
    return json.loads(os.environ.get(VARIABLE) or "{}").get(url, url)
