"""A refusal on its way out of the gate."""

from ringfence.errors import printable
from ringfence.gate import tokens

MAX_MESSAGE = 2000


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
    """Short, free of tokens and safe for a terminal, though it may quote the caller."""
    text = tokens.masked(text)
    if len(text) > MAX_MESSAGE:
        text = text[:MAX_MESSAGE] + "…"
    return printable(text)
