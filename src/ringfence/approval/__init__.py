"""Ready-made ways to put a request to a person."""

from ringfence.approval.queue import Queue
from ringfence.approval.terminal import ask_on_terminal

__all__ = ["Queue", "ask_on_terminal"]
