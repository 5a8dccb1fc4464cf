"""The back ends, and the choice between them."""

import functools

from ringfence.backends.base import LEVELS, Backend, Blueprint
from ringfence.backends.wiring import NO_NEEDS, Needs
from ringfence.errors import PolicyError, Unavailable
from ringfence.policy import Policy
from ringfence.policy.wording import quote, suggest

# In the order that "auto" tries them.
_CLASSES = {
    name: f"ringfence.backends.{name}:{name.title() if name != 'none' else 'Unconfined'}"
    for name in ("native", "bubblewrap", "landlock", "seatbelt", "firejail", "basic", "none")
}
# Names that policies may use, but that this version has no back end for.
_RESERVED = "docker podman gvisor qemu firecracker e2b wasm"


def installed() -> list[Backend]:
    return [_load("native")]


def choose(policy: Policy) -> Backend:
    """The first back end that enforces all of `policy`."""
    return _load(prepare(policy).backend)


def prepare(policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
    reasons = []
    for backend in _candidates(policy.backend, policy.isolation):
        try:
            return backend.prepare(policy, needs)
        except Unavailable as error:
            reasons.append(f"{backend.name}: {error}")
    raise Unavailable("\n".join(reasons))


def prepared(policy: Policy, needs: Needs) -> Blueprint | None:
    """What `prepare` would return, if that is known without blocking."""
    return _candidates(policy.backend, policy.isolation)[0].prepared(policy, needs)


@functools.lru_cache(maxsize=64)
def _candidates(name: str, isolation: str) -> list[Backend]:
    have = ", ".join(_CLASSES)
    if name in _RESERVED.split():
        raise Unavailable(f"backend: {quote(name)} is not in this version; use auto or {have}")
    if name != "auto" and name not in _CLASSES:
        raise PolicyError(f"backend: unknown {quote(name)}; {suggest(name, ['auto', *_CLASSES])}")
    named = installed() if name == "auto" else [_load(name)]
    if strong := [backend for backend in named if _reaches(backend.level, isolation)]:
        return strong
    levels = ", ".join(f"{backend.name} is {quote(backend.level)}" for backend in named)
    raise Unavailable(
        f"isolation: no back end here gives {quote(isolation)} ({levels}); "
        "lower `isolation` if that is enough"
    )


def _reaches(level: str, wanted: str) -> bool:
    if level not in LEVELS or wanted not in LEVELS:
        return level == wanted
    return LEVELS.index(level) >= LEVELS.index(wanted)


@functools.cache
def _load(name: str) -> Backend:
    module, _, attribute = _CLASSES[name].partition(":")
    backend: Backend = getattr(__import__(module, fromlist=[attribute]), attribute)()
    return backend
