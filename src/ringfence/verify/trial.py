"""`Trial`, with which a probe runs its control and its attempt, and the exceptions that end it."""

import subprocess
import sys
import textwrap
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ringfence.errors import PolicyError, Unavailable
from ringfence.platform.portable import inner_path, slashed
from ringfence.policy import Policy
from ringfence.result import Result
from ringfence.sandbox.sync import run_code

DONE = "done"

_ATTEMPT = """\
import errno, os, sys
try:
{action}
except OSError as error:
    print(errno.errorcode.get(error.errno, error))
else:
    print({done!r})
"""


class Failed(Exception):
    """The protection did not hold."""


class Untested(Exception):
    """The control did not work, so a refusal would prove nothing."""


class NotApplicable(Exception):
    """The back end says that it doesn't give this protection on this host."""


@dataclass(frozen=True)
class Trial:
    """One probe's policy, its own folder on the host, and a text to mark its canaries with.

    An *action* is Python source that raises `OSError` when it is refused. It must be harmless when
    nothing refuses it, even as root: `basic` and `none` are probed too.
    """

    policy: Policy
    folder: Path
    token: str

    def run(self, code: str, **fields: Any) -> Result:
        return run_code(textwrap.dedent(code), self.policy, **fields)

    def control(self, code: str, **fields: Any) -> Result:
        """Run a program that must succeed, since `fields` allow what it does."""
        result = self.run(code, **fields)
        if not result.ok:
            raise Untested(f"the control failed: {describe(result)}")
        return result

    def stopped(self, code: str, reason: str, **fields: Any) -> Result:
        """Run a program that `fields` must stop, and for that very reason."""
        result = self.run(code, **fields)
        if result.reason != reason:
            raise Failed(f"expected a stop for {reason}, got {describe(result)}")
        return result

    def attempt(self, action: str, **fields: Any) -> str:
        """Try an action inside; return `DONE` or the name of the error."""
        result = self.run(_program(action), **fields)
        return result.stdout.strip() if result.ok else describe(result)

    def allowed(self, action: str, **fields: Any) -> None:
        """The control: the action succeeds inside when `fields` allow it."""
        if (outcome := self.attempt(action, **fields)) != DONE:
            raise Untested(f"the control failed: {outcome}")

    def allowed_on_host(self, action: str) -> None:
        """The control for what no field allows: the action succeeds with no sandbox."""
        bare = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _program(action)],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=30,
        )
        if (outcome := bare.stdout.strip() or _last_line(bare.stderr)) != DONE:
            raise Untested(f"the control fails on this host even with no sandbox: {outcome}")

    def allowed_somewhere(self, action: str, **fields: Any) -> None:
        """The control for a protection that not every back end can lift."""
        try:
            self.allowed(action, **fields)
        except (Untested, Unavailable, PolicyError):
            self.allowed_on_host(action)

    def confirm(self, holds: object, otherwise: str) -> None:
        """The control's effect must be visible from the host, or its absence proves nothing."""
        if not holds:
            raise Untested(f"the control failed: {otherwise}")

    def refused(self, action: str, errors: Collection[str], **fields: Any) -> str:
        """The action must fail with one of `errors`; any other failure proves nothing."""
        outcome = self.attempt(action, **fields)
        require(outcome != DONE, "the action succeeded")
        require(outcome in errors, f"expected {' or '.join(errors)}, got {outcome}")
        return f"refused with {outcome}"

    def canary(self, name: str) -> Path:
        """Make a file that holds the token and that only the sandbox can make unreadable."""
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.parent.chmod(0o755)
        path.write_text(self.token)
        path.chmod(0o644)
        return path


def inside(path: Path) -> str:
    """What a program in the sandbox calls a path of the host's."""
    return inner_path(slashed(str(path)))


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def describe(result: Result) -> str:
    return f"{result.reason} ({result.message}) {_last_line(result.stderr)}".strip()


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200]


def _program(action: str) -> str:
    return _ATTEMPT.format(action=textwrap.indent(textwrap.dedent(action), "    "), done=DONE)
