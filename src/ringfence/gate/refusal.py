"""The gate's refusals, and how any text is made safe to put in one."""

import re

from ringfence.errors import printable

MAX_MESSAGE = 2000
TOKEN_PREFIX = "rfgrant_"
_TOKEN = re.compile(TOKEN_PREFIX + "[A-Za-z0-9_-]{1,43}")


class Refusal(Exception):
    """Becomes a `Denied`. `message` is for the model, and `fix` for whoever runs the gate."""

    def __init__(self, message: str, fix: str) -> None:
        super().__init__()
        self.message = presentable(message)
        self.fix = fix


def describe(error: BaseException) -> str:
    try:
        return presentable(f"{type(error).__name__}: {error}")
    except Exception:
        return type(error).__name__


def presentable(text: str) -> str:
    """`text`, cut short, without tokens and safe for a terminal. It may quote the caller."""
    text = without_tokens(text)
    if len(text) > MAX_MESSAGE:
        text = text[:MAX_MESSAGE] + "…"
    return printable(text)


def without_tokens(text: str) -> str:
    return _TOKEN.sub("[REDACTED:grant]", text)
