"""Makes grants' tokens, and keeps them out of what is said and logged."""

import hashlib
import re
import secrets

_PREFIX = "rfgrant_"
_TOKEN = re.compile(_PREFIX + "[A-Za-z0-9_-]{1,43}")


def new() -> str:
    return _PREFIX + secrets.token_urlsafe(32)


def digest(token: object) -> bytes:
    """What a token is looked up by, so that the time a look-up takes says nothing about it."""
    if not isinstance(token, str):
        return b""
    return hashlib.sha256(token[:256].encode(errors="replace")).digest()


def masked(text: str) -> str:
    return _TOKEN.sub("[REDACTED:grant]", text)
