"""A sandbox's handle on the audit log."""

import errno
import os
import sys
from collections.abc import Mapping
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from ringfence.audit import records
from ringfence.audit.passwords import is_secret_variable
from ringfence.audit.place import locate
from ringfence.audit.writer import writer_for
from ringfence.errors import SandboxError, Unavailable
from ringfence.policy import Policy
from ringfence.result import Result

_FIXES = {
    errno.ENOSPC: "free some space there",
    errno.EDQUOT: "free some space there",
    errno.EFBIG: "raise the limit on file size (ulimit -f)",
    errno.ELOOP: "remove the link",
    errno.EINVAL: "move it away",
    errno.EAGAIN: "resume or end that process",
}


class Recorder:
    """Records the runs and events of one sandbox. Cheap to make, and with nothing to close."""

    __slots__ = ("_origin", "_policy", "_sandbox", "_secrets", "path")

    def __init__(
        self,
        where: str | os.PathLike[str] | bool,
        *,
        sandbox: str = "",
        policy: Policy | None = None,
        backend: str = "",
        secrets: Mapping[str, str] = {},
    ) -> None:
        self.path = locate(where)
        self._origin = f'"sandbox":{quoted(sandbox)},"backend":{quoted(backend)}'
        self._policy, self._sandbox = policy, sandbox
        self._secrets = tuple(secrets.items())
        if policy and (policy.env or policy.pass_env):
            given = {**{name: os.environ.get(name, "") for name in policy.pass_env}, **policy.env}
            guesses = {name: text for name, text in given.items() if is_secret_variable(name, text)}
            self._secrets = records.with_guesses(self._secrets, guesses)

    def ready(self) -> None:
        """Make the log if need be. Raises `Unavailable` if a record couldn't be written."""
        try:
            writer_for(self.path).ready()
        except OSError as error:
            raise Unavailable(self._explain(error)) from None

    def event(self, kind: str, data: Mapping[str, Any]) -> None:
        """Record a tool call, a connection, a denial or the like."""
        members = records.event(kind, data, self._origin, self._secrets)
        self._append(members)
        # A sandbox tells `logging` itself. A program that never imported it has no handlers.
        if not self._sandbox and (logging := sys.modules.get("logging")):
            logging.getLogger("ringfence.audit").info("{%s}", members)

    def start(self, call: Mapping[str, Any]) -> records.Start:
        """Record that a call is about to run. Give what this returns to `run`, as `start`."""
        kept = records.scrubbed(call, self._secrets)
        members = records.start(kept, self._origin, self._policy, self._secrets)
        try:
            return records.Start(writer_for(self.path).append(members), kept)
        except OSError as error:
            raise Unavailable(self._explain(error)) from None

    def run(self, call: Mapping[str, Any], result: Result | None, problem: str = "") -> None:
        """Record a run's end. If the sandbox broke, `problem` replaces the result."""
        self._append(records.run(call, result, problem, self._origin, self._policy, self._secrets))

    def _append(self, members: str) -> None:
        try:
            writer_for(self.path).append(members)
        except OSError as error:
            raise SandboxError(self._explain(error)) from None

    def _explain(self, error: OSError) -> str:
        cause = "it is a link" if error.errno == errno.ELOOP else error.strerror
        fix = _FIXES.get(error.errno or 0, "make it and its folder writable for this user")
        return (
            f"the audit log {self.path} can't be written: {cause}; "
            f"{fix}, or name another file in `audit` (--audit FILE)"
        )
