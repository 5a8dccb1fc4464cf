"""`Sandbox.elevate`: more access for a limited time, if the approver agrees.

A running box's isolation can't be widened, so a second box is started on the same files.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ringfence import loop
from ringfence.errors import Denied, PolicyError, SandboxError
from ringfence.events import Request
from ringfence.policy import Policy, format_time
from ringfence.policy.fields import FIELDS
from ringfence.result import Usage
from ringfence.sandbox.session import Session

# The fields that the two boxes must share.
_FIXED = (
    "isolation backend workspace workspace_mode disk python preload stack non_root lifetime audit"
).split()


class Elevation(NamedTuple):
    """A sandbox's latest elevated session, which ends no later than the base session does."""

    session: Session
    earlier_usage: Usage  # of the elevations before it

    def usage(self) -> Usage:
        """The CPU time and peak memory of all the sandbox's elevations."""
        earlier, last = self.earlier_usage, self.session.usage()
        return Usage(
            0.0, earlier.cpu_time + last.cpu_time, max(earlier.peak_memory, last.peak_memory)
        )


def widen(policy: Policy, seconds: object, fields: Mapping[str, object]) -> Policy:
    for name in _FIXED:
        if name in fields:
            raise PolicyError(f"{name}: it can't be changed by elevate; open another sandbox")
    try:
        lifetime = Policy(lifetime=seconds).lifetime
    except PolicyError as error:
        raise PolicyError(
            str(error).replace("lifetime", "seconds", 1).partition("; to lift")[0]
        ) from None
    if lifetime is None:
        raise PolicyError("seconds: an elevation must end; give it a time, such as 60")
    wider = policy.merge(**fields, lifetime=lifetime)
    if wider.hide != policy.hide:
        raise PolicyError("hide: elevate only widens; hide the path when the sandbox is opened")
    if policy.workspace in set(wider.write) - set(policy.write):
        raise PolicyError("write: elevate can't change how the workspace is written; use commit()")
    if wider.restricted:  # Under `restricted`, a missing allowlist allows nothing.
        return wider
    # Adding to an allowlist that isn't there would narrow the policy.
    lifted = {n: None for n in ("allow_commands", "allow_imports") if getattr(policy, n) is None}
    return wider.replace(**lifted)


async def begin(
    base: Session, reason: str, seconds: object, fields: Mapping[str, object]
) -> Session:
    """Ask the approver, and open the elevated session. Raises `Denied` on a refusal."""
    if not isinstance(reason, str) or not reason.strip():
        raise PolicyError("reason: say why more access is needed, as a person will read it")
    policy = widen(base.policy, seconds, fields)
    base.require_open()
    base.reporter.require_log()
    # The approver sees the values that will hold, and not those that the caller wrote.
    changed = {name: FIELDS[name].show(getattr(policy, name)) for name in fields}
    asked = {"seconds": format_time(policy.lifetime or 0), **changed}
    approved = base.approver is not None and await base.approver.answer(
        Request("elevation", reason, asked)
    )
    with loop.lock:
        base.reporter.emit(
            "elevation", reason=reason, seconds=policy.lifetime, fields=changed, approved=approved
        )
    await base.reporter.flush()
    if not approved:
        why = (
            "it was not approved"
            if base.approver
            else "there is nobody to ask; pass `approve` to the sandbox"
        )
        raise Denied(f"elevation refused: {why}")
    return await _open_beside(base, policy)


async def _open_beside(base: Session, policy: Policy) -> Session:
    session = await Session.open(policy, base.hooks, name=base.id, base=base)
    with loop.lock:
        last = base.elevation
        if base.connection.problem or (last and not last.session.connection.problem):
            session.close()
            raise SandboxError(base.connection.problem or "the sandbox is elevated already")
        base.elevation = Elevation(session, last.usage() if last else Usage())
    return session
