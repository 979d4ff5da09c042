"""Where a judge's server is, and the one credential that it is sent."""

import base64
import os
import re
from dataclasses import dataclass, field
from urllib.parse import SplitResult, unquote, urlsplit

from mlxcluster.errors import InputError
from mlxcluster.passwords import MASK, masked_url

OPENAI_URL = "https://api.openai.com/v1"
OPENAI_KEY = "OPENAI_API_KEY"
# Shorter ones are placeholders, such as "none", and masking them would garble a message.
_SHORTEST_SECRET = 6


@dataclass(frozen=True)
class Endpoint:
    url: str  # Without credentials.
    # OpenAI itself or OPENAI_BASE_URL, for which the other OPENAI_ variables are meant too.
    is_openais: bool
    advice: str  # For when the server refuses the credential.
    secret: str = field(default="", repr=False)
    # "user:password", for basic authentication. Without it, `secret` is a bearer token.
    login: str = field(default="", repr=False)

    @staticmethod
    def of(given_url: str | None, key_variable: str | None) -> "Endpoint":
        default = os.environ.get("OPENAI_BASE_URL", "").strip()
        whole = given_url or default or OPENAI_URL
        parts = _split(whole, "--judge-base-url" if given_url else "OPENAI_BASE_URL")
        url, login = _without_login(whole), unquote(parts.netloc.rpartition("@")[0])
        is_default = url.rstrip("/") == _without_login(default).rstrip("/")
        is_openais = is_default or (parts.scheme == "https" and is_openai_host(whole))

        is_masked = login == MASK or login.endswith(f":{MASK}")
        if MASK in url or (is_masked and not key_variable):
            raise InputError(
                f"The password in the judge's URL, {whole}, is never stored. Pass --judge-base-url "
                "with it again, or put it in a variable and pass --judge-api-key-env NAME."
            )
        if key_variable:
            key, advice = _key_in(key_variable), f"Check {key_variable}"
            if login and not is_masked:
                raise InputError(
                    "The judge can be sent the password in its URL or the key of "
                    "--judge-api-key-env, but not both. Drop one."
                )
            return Endpoint(url, is_openais, advice, key, login and login.removesuffix(MASK) + key)
        if login:
            user, _, password = login.partition(":")
            return Endpoint(url, is_openais, "Check the URL's password", password or user, login)
        if is_openais:
            key = _key_in(OPENAI_KEY) if os.environ.get(OPENAI_KEY, "").strip() else ""
            return Endpoint(url, True, f"Check {OPENAI_KEY}", key)
        advice = (
            f"{OPENAI_KEY} goes only to OpenAI, over https, or to OPENAI_BASE_URL. Put this "
            "server's key in a variable, and pass --judge-api-key-env NAME"
        )
        return Endpoint(url, False, advice)

    @property
    def authorization(self) -> str:
        if not self.login:
            return f"Bearer {self.secret or 'none'}"
        login = self.login if ":" in self.login else f"{self.login}:"
        return f"Basic {base64.b64encode(login.encode()).decode()}"

    def scrubbed(self, reply: object) -> object:
        """The reply without the credential, which a server may quote in errors that we store."""
        if isinstance(reply, dict):
            return {name: self.scrubbed(value) for name, value in reply.items()}
        if isinstance(reply, list):
            return [self.scrubbed(value) for value in reply]
        if isinstance(reply, str) and len(self.secret) >= _SHORTEST_SECRET:
            return reply.replace(self.authorization.split(" ", 1)[1], MASK).replace(
                self.secret, MASK
            )
        return reply


def is_openai_host(url: str) -> bool:
    return f".{urlsplit(url).hostname}".endswith(".api.openai.com")


def check_key_variable(name: str | None) -> None:
    """Refuse a key given in place of its variable's name, without quoting or storing it."""
    if name and not (re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) or name in os.environ):
        raise InputError(
            "--judge-api-key-env takes the name of a variable that is set, such as JUDGE_API_KEY, "
            "and not the key itself."
        )


def _split(url: str, source: str) -> SplitResult:
    if not url.lower().startswith(("http://", "https://")):
        raise InputError(f"{source} must start with http:// or https://, not {masked_url(url)}.")
    try:
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0 and url.count("@") == parts.netloc.count("@"):
            return parts
    except ValueError:
        pass
    escapes = " In a password, write / ? # [ ] as %2F %3F %23 %5B %5D." * ("@" in url)
    raise InputError(f"{source} has a malformed host or port.{escapes}")


def _without_login(url: str) -> str:
    return re.sub(r"(?s)://.*@", "://", url, count=1)


def _key_in(variable: str) -> str:
    check_key_variable(variable)
    if not (key := os.environ.get(variable, "").strip()):
        raise InputError(
            f"--judge-api-key-env names {variable}, which is not set. Set it to the judge's key, "
            "on each machine that asks the judge."
        )
    if not (key.isascii() and key.isprintable()):
        raise InputError(
            f"{variable} holds a line break or a character that no key has. Retype it."
        )
    return key
