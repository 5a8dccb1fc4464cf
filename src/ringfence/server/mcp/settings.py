"""The MCP server's settings, and the instructions that describe its policy to the model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ringfence.policy import Policy
from ringfence.policy.fields import FIELDS

MAX_MESSAGE = 4 << 20  # bytes of one request, on either transport

_LIMITS = ("timeout", "cpu_time", "memory", "disk", "processes", "lifetime")
_LISTS = {
    "read": "You can also read",
    "write": "You can also write, directly on the user's machine",
    "allow_commands": "Only these programs may run",
    "allow_imports": "Python may import only",
    "secrets": "These variables hold stand-ins, which become secrets on the way to their hosts",
}
_MOST_NAMED = 30


@dataclass(frozen=True)
class Settings:
    policy: Policy
    ask: bool
    reply_size: int
    """Characters of text in one reply."""
    picture_size: int
    """Bytes of pictures in one reply."""
    say: Callable[[str], None]
    """Prints a line for the operator."""

    def instructions(self) -> str:
        return "\n".join(self._sentences())

    def _sentences(self) -> Iterator[str]:
        policy = self.policy
        yield (
            "These tools work in one sandbox that is yours alone. Its files, variables and "
            "background processes last between calls, until `reset`."
        )
        yield _workspace(policy)
        if policy.host_network:
            yield "The network is open."
        elif policy.allow_hosts:
            yield f"The network reaches only: {_named(policy.allow_hosts)}."
        else:
            yield "No network host is allowed, so packages can't be downloaded."
        for name, opening in _LISTS.items():
            if (values := getattr(policy, name)) or (values is not None and "allow" in name):
                yield f"{opening}: {_named(tuple(values))}."
        if policy.restricted:
            yield "Python is restricted to a checked subset of the language."
        limits = (
            f"{name} {FIELDS[name].show(value)}"
            for name in _LIMITS
            if (value := getattr(policy, name)) is not None
        )
        yield f"Limits: {', '.join(limits) or 'none'}."
        yield (
            f"A reply over {self.reply_size:,} characters keeps its start and end; to see more, "
            "send the output to a file and read parts of it."
        )
        if self.ask:
            yield (
                "If this client can ask, the user is asked about an unlisted host or a refused "
                "command when you try it, and about each commit."
            )
        else:
            yield "Asking for approval is turned off, so `commit` is refused."
        yield (
            "No tool changes these rules. When something is refused, don't work around it: tell "
            "the user what the reply says to ask for."
        )


def _workspace(policy: Policy) -> str:
    if policy.read_only or (policy.workspace and policy.workspace_mode == "read"):
        return "The working folder is read-only; write to the temp folder."
    if policy.workspace is None:
        return "The working folder is scratch space, and goes when the sandbox does."
    if policy.workspace_mode == "write":
        return f"The working folder is the user's {policy.workspace}. Changes take effect at once."
    return (
        f"The working folder shows the user's {policy.workspace}. Your changes reach the real "
        "folder only by `commit`; what is left uncommitted is kept for the user to review."
    )


def _named(values: tuple[str, ...]) -> str:
    more = f", and {len(values) - _MOST_NAMED} more" * (len(values) > _MOST_NAMED)
    return (", ".join(values[:_MOST_NAMED]) or "none") + more
