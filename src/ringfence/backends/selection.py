"""Finds a back end by name, ours or a registered one, and decides which one a policy gets.

"auto" passes one over for two reasons only: the back end says that it can't enforce the policy, or
the host refuses it even an empty box. Any other failure is an error, so that neither a shortage nor
a file that a sandbox left can bring about weaker isolation. For the same reason, refusals are
remembered only in this process's memory.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Hashable
from typing import TYPE_CHECKING

from ringfence.backends.blueprint import LEVELS, Blueprint, Driver, Finding
from ringfence.errors import PolicyError, Unavailable
from ringfence.plan.network_config import NO_NEEDS, Needs
from ringfence.platform import portable
from ringfence.policy import Policy
from ringfence.policy.fields import FIELDS
from ringfence.policy.kinds import quote, suggest

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from ringfence.backends.base import Backend


GROUP = "ringfence.backends"
AUTOMATIC = (
    "native",
    "bubblewrap",
    "landlock",
    "seatbelt",
    "firejail",
    "docker",
    "podman",
    "gvisor",
)
"""In the order that "auto" tries them."""
VIRTUAL = ("qemu", "firecracker")
"""Like wasm, tried only if `isolation` asks. Every other back end runs only when it is named."""

_OURS = {
    "native": "native:Native",
    "bubblewrap": "bubblewrap:Bubblewrap",
    "landlock": "landlock:Landlock",
    "seatbelt": "seatbelt:Seatbelt",
    "firejail": "firejail:Firejail",
    "docker": "docker.backend:Docker",
    "podman": "docker.backend:Podman",
    "gvisor": "gvisor.backend:Gvisor",
    "qemu": "vm.qemu.backend:Qemu",
    "firecracker": "vm.firecracker.backend:Firecracker",
    "wasm": "wasm.backend:Wasm",
    "basic": "basic:Basic",
    "e2b": "e2b.backend:E2B",
    "none": "none:Unconfined",
}


def names() -> list[str]:
    """Ours, then the registered ones, whether or not they work here."""
    return [*_OURS, *sorted({entry.name for entry in _entries()})]


@functools.cache
def load(name: str) -> Driver:
    if name not in _OURS:
        return _load_registered(name)
    path, _, kind = _OURS[name].partition(":")
    module = __import__(f"ringfence.backends.{path}", fromlist=[kind])
    backend: Driver = getattr(module, kind)()
    return backend


def _entries() -> list[EntryPoint]:
    # The import alone takes longer than starting a sandbox, so our own names never get here.
    from importlib.metadata import entry_points

    taken = {"auto", *_OURS}
    return [entry for entry in entry_points(group=GROUP) if entry.name not in taken]


def _load_registered(name: str) -> Driver:
    entries = [entry for entry in _entries() if entry.name == name]
    if not entries:
        raise PolicyError(f"backend: unknown {quote(name)}; {suggest(name, ['auto', *names()])}")
    owners = " and ".join(sorted(e.dist.name if e.dist else e.value for e in entries))
    if len(entries) > 1:
        raise Unavailable(f"backend: {quote(name)} is registered by {owners}; uninstall one")
    try:
        return _instantiate(entries[0])
    except (Exception, SystemExit) as error:
        raise Unavailable(
            f"backend: {quote(name)} from {owners} is broken ({type(error).__name__}: {error}); "
            f"upgrade or uninstall {owners}"
        ) from error


def _instantiate(entry: EntryPoint) -> Driver:
    from ringfence.backends.base import Backend

    kind = entry.load()
    if not (isinstance(kind, type) and issubclass(kind, Backend)):
        raise TypeError(f"{entry.value} is not a subclass of ringfence.backends.base.Backend")
    if kind.name != entry.name:
        raise ValueError(f"its class is named {quote(kind.name)}")
    if kind.level not in LEVELS:
        raise ValueError(f"its level is {quote(kind.level)}, not one of {', '.join(LEVELS)}")
    return _Registered(kind())


class _Registered(Driver):
    """A third party's back end, which supplies only a launcher."""

    def __init__(self, backend: Backend) -> None:
        self.name, self.level, self._backend = backend.name, backend.level, backend

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        if sys.platform != "linux":
            raise Unavailable(f"it needs Linux, and this is {sys.platform}; use a Linux VM")
        from ringfence.backends import registered

        return registered.prepare(self._backend, policy, needs)

    def diagnose(self) -> list[Finding]:
        return self._backend.diagnose()


RETRY_AFTER = 300.0  # seconds until a back end that was passed over gets another try
REMEMBERED = 256


class _Refusals(dict[Hashable, tuple[float, str]]):
    """Why back ends were passed over. Each reason is forgotten after `RETRY_AFTER`."""

    def note(self, key: Hashable, reason: str) -> str:
        if len(self) >= REMEMBERED:
            self.clear()
        self[key] = time.monotonic() + RETRY_AFTER, reason
        return reason

    def reason(self, key: Hashable) -> str:
        until, reason = self.get(key, (0.0, ""))
        return reason if reason and time.monotonic() < until else ""


_working: set[Hashable] = set()  # These have built a box, so the host is never again blamed.
_suspects: set[Hashable] = set()  # These have refused one policy, perhaps because of the host.
_by_host = _Refusals()
_by_policy = _Refusals()


def prepare(policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
    """The blueprint of the first back end that enforces all of `policy` and isn't known to fail."""
    return _select(policy, needs)[1]


def prepared(policy: Policy, needs: Needs) -> Blueprint | None:
    """What `prepare` would return, if that is known without blocking."""
    portable.require_backend(policy.backend, policy.isolation)
    if _name(policy) != "auto":
        return _named(policy).prepared(policy, needs)
    for name in _candidates(policy):
        if not _known_refusal(name, policy, needs):
            backend = load(name)
            if _reaches(backend.level, policy.isolation) and not _unknown_field(backend, policy):
                return backend.prepared(policy, needs)
    return None


def choose(policy: Policy) -> Driver:
    """The back end that a run would get. It has built a box here, unless that costs money."""
    while True:
        backend, blueprint = _select(policy, NO_NEEDS)
        if blueprint.is_billed or not (problem := _examine(backend, policy)):
            return backend
        if _name(policy) != "auto":
            raise Unavailable(_blame(backend.name, problem))


def confirm(name: str, policy: Policy) -> None:
    """A box of this back end has become ready."""
    _working.add(_circumstances(name, policy))


def rules_out(name: str, policy: Policy) -> bool:
    """A box has failed to start. Whether the host is why, and `prepare` now has another answer."""
    return _name(policy) == "auto" and bool(_examine(load(name), policy))


def _select(policy: Policy, needs: Needs) -> tuple[Driver, Blueprint]:
    portable.require_backend(policy.backend, policy.isolation)
    if _name(policy) != "auto":
        backend = _named(policy)
        try:
            return backend, backend.prepare(policy, needs)
        except Unavailable as error:
            raise Unavailable(_blame(backend.name, str(error))) from None
    reasons, weaker = [], []
    for name in _candidates(policy):
        if not (reason := _known_refusal(name, policy, needs)):
            backend = load(name)
            if not _reaches(backend.level, policy.isolation):
                weaker.append(f"{name}: its level is {quote(backend.level)}")
                continue
            try:
                if not (reason := _unknown_field(backend, policy)):
                    return backend, backend.prepare(policy, needs)
            except Unavailable as error:
                reason = _pass_over(backend, policy, needs, str(error))
        reasons.append(f"{name}: {reason.removeprefix('backend: ')}")
    headline = (
        f"isolation: no back end here enforces this policy at the level {quote(policy.isolation)}; "
        "lower `isolation` if that is enough, or see `ringfence doctor`."
        if weaker or policy.isolation == "vm"
        else "backend: none here enforces this policy; see `ringfence doctor`."
    )
    raise Unavailable("\n".join([headline, *reasons, *weaker]))


def _candidates(policy: Policy) -> tuple[str, ...]:
    return VIRTUAL if policy.isolation == "vm" else AUTOMATIC


def _name(policy: Policy) -> str:
    """One back end has the level "wasm", so to ask for the level is to name it."""
    is_implied = policy.backend == "auto" and policy.isolation == "wasm"
    return "wasm" if is_implied else policy.backend


def _named(policy: Policy) -> Driver:
    backend = load(_name(policy))
    waived = backend.name in ("none", "wasm") and "isolation" not in policy.named
    if not (waived or _reaches(backend.level, policy.isolation)):
        raise Unavailable(
            f"isolation: {backend.name} gives {quote(backend.level)}, not "
            f"{quote(policy.isolation)}; name another back end, or lower `isolation`"
        )
    if reason := _unknown_field(backend, policy):
        raise Unavailable(reason)
    return backend


def _unknown_field(backend: Driver, policy: Policy) -> str:
    for field in ("image", "apparmor", "selinux"):
        if getattr(policy, field) and field not in backend.applies:
            return f"{field}: {backend.name} can't apply it; use auto, or remove {field}"
    return ""


def _pass_over(backend: Driver, policy: Policy, needs: Needs, reason: str) -> str:
    """Take note of what `backend.prepare` said, or raise if that is no ground to go on."""
    if _may_be_the_host(reason):
        from ringfence.backends import trial

        trial.raise_if_shortage(backend, reason)
        key = _circumstances(backend.name, policy)
        # A trial would double what one run loses, so only a second policy pays for it.
        if key in _suspects:
            _examine(backend, policy)
        if key in _working and not _names_a_field(reason):
            raise Unavailable(_blame(backend.name, reason))
        _suspects.add(key)
    return _by_policy.note((backend.name, policy, policy.named, needs), reason)


def _examine(backend: Driver, policy: Policy) -> str:
    """Why the host refuses `backend` whatever the policy, or ""."""
    key = _circumstances(backend.name, policy)
    if key in _working:
        return ""
    from ringfence.backends import trial

    problem = trial.attempt(backend, policy)
    if not problem:
        _working.add(key)
    if key in _working or not _may_be_the_host(problem):
        return ""
    return _by_host.note(key, problem)


def _known_refusal(name: str, policy: Policy, needs: Needs) -> str:
    reason = ""
    if _by_host and (key := _circumstances(name, policy)) not in _working:
        reason = _by_host.reason(key)
    if _by_policy and not reason:
        reason = _by_policy.reason((name, policy, policy.named, needs))
    return reason


def _circumstances(name: str, policy: Policy) -> Hashable:
    # AppArmor allows namespaces to one interpreter and not to another.
    return name, policy.python, policy.non_root, portable.user_id()


def _names_a_field(reason: str) -> bool:
    field = reason.partition(":")[0]
    return field in FIELDS and field != "backend"


def _may_be_the_host(reason: str) -> bool:
    # Root in a container is refused by the name of `non_root`, though the host is the cause.
    return reason.startswith("non_root:") or not _names_a_field(reason)


def _blame(name: str, reason: str) -> str:
    if _names_a_field(reason):
        return reason
    return f"backend: {name} can't run here: {reason.removeprefix('backend: ')}"


def _reaches(level: str, wanted: str) -> bool:
    if level not in LEVELS or wanted not in LEVELS:
        return level == wanted
    return LEVELS.index(level) >= LEVELS.index(wanted)


def _forget_in_child() -> None:
    for known in (_working, _suspects, _by_host, _by_policy):
        known.clear()


portable.after_fork(_forget_in_child)
