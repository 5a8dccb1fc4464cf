"""The outcome of a run."""

from __future__ import annotations

from binascii import b2a_base64
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from ringfence.errors import RunFailed


@dataclass(frozen=True, slots=True)
class Usage:
    """What a whole process tree used: seconds, seconds and bytes."""

    wall_time: float = 0.0
    cpu_time: float = 0.0
    peak_memory: int = 0


@dataclass(frozen=True, slots=True)
class Denial:
    """Something that the sandbox refused, and the policy change that would allow it."""

    kind: str
    target: str
    fix: str
    allow: tuple[str, str] | None = field(default=None, compare=False)
    """The field and the value to add to it, where that is the fix."""

    @classmethod
    def fixed_by(cls, kind: str, target: str, name: str, value: str) -> Denial:
        import json
        import shlex

        flag = f"--{name.replace('_', '-')} {shlex.quote(value) if value.isprintable() else '…'}"
        return cls(kind, target, f"add {json.dumps(value)} to {name} ({flag})", (name, value))

    def to_dict(self) -> dict[str, str]:
        return {"kind": self.kind, "target": self.target, "fix": self.fix}


@dataclass(frozen=True, slots=True)
class CellError:
    """The exception that ended a cell."""

    name: str
    message: str
    traceback: str


@dataclass(frozen=True, slots=True)
class Change:
    """A path in the workspace that was `added`, `modified` or `deleted`.

    The host may later execute a `protected` one, so a commit takes it only by name.
    """

    path: str
    kind: str
    protected: bool = False


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """How a run ended, what it wrote, and what was enforced on it."""

    reason: str
    message: str
    exit_code: int | None = None
    signal: int | None = None
    stdout_bytes: bytes = b""
    stderr_bytes: bytes = b""
    truncated: bool = False
    usage: Usage = Usage()
    backend: str = ""
    enforced: dict[str, str] = field(default_factory=dict)
    denials: list[Denial] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    value: str | None = None
    displays: list[dict[str, Any]] = field(default_factory=list)
    error: CellError | None = None
    restarted: bool = False
    id: Any = None

    @property
    def ok(self) -> bool:
        return self.reason == "exited" and self.exit_code == 0

    @cached_property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def check(self) -> Result:
        """Return this result if it is ok; raise `RunFailed` if not."""
        if not self.ok:
            raise RunFailed(self)
        return self

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, with bytes as base64."""
        return {
            "id": self.id,
            "ok": self.ok,
            "reason": self.reason,
            "message": self.message,
            "exit_code": self.exit_code,
            "signal": self.signal,
            "stdout": self.stdout,
            "stderr": self.stderr,
            "stdout_bytes": _base64(self.stdout_bytes),
            "stderr_bytes": _base64(self.stderr_bytes),
            "truncated": self.truncated,
            "usage": asdict(self.usage),
            "backend": self.backend,
            "enforced": dict(self.enforced),
            "denials": [denial.to_dict() for denial in self.denials],
            "files": {name: _base64(data) for name, data in self.files.items()},
            "value": self.value,
            "displays": [
                {
                    kind: _base64(data) if isinstance(data, bytes) else data
                    for kind, data in shown.items()
                }
                for shown in self.displays
            ],
            "error": asdict(self.error) if self.error else None,
            "restarted": self.restarted,
        }

    def __repr__(self) -> str:
        ending = f"signal={self.signal}" if self.signal else f"exit_code={self.exit_code}"
        return (
            f"Result(reason={self.reason!r}, {ending}, "
            f"stdout={_shorten(self.stdout)!r}, stderr={_shorten(self.stderr)!r})"
        )


def _base64(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()


def _shorten(text: str) -> str:
    return text if len(text) <= 600 else f"{text[:200]}…{text[-400:]}"
