"""The back ends by name: ours, and those that other distributions register."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from ringfence.backends.base import LEVELS, Backend
from ringfence.errors import PolicyError, Unavailable
from ringfence.policy.wording import quote, suggest

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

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
    "docker": "docker.docker:Docker",
    "podman": "docker.podman:Podman",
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
def load(name: str) -> Backend:
    if name not in _OURS:
        return _load_registered(name)
    path, _, kind = _OURS[name].partition(":")
    module = __import__(f"ringfence.backends.{path}", fromlist=[kind])
    backend: Backend = getattr(module, kind)()
    return backend


def _entries() -> list[EntryPoint]:
    # The import alone takes longer than starting a sandbox, so our own names never get here.
    from importlib.metadata import entry_points

    taken = {"auto", *_OURS}
    return [entry for entry in entry_points(group=GROUP) if entry.name not in taken]


def _load_registered(name: str) -> Backend:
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


def _instantiate(entry: EntryPoint) -> Backend:
    kind = entry.load()
    if not (isinstance(kind, type) and issubclass(kind, Backend)):
        raise TypeError(f"{entry.value} is not a subclass of ringfence.backends.base.Backend")
    if kind.name != entry.name:
        raise ValueError(f"its class is named {quote(kind.name)}")
    if kind.level not in (*LEVELS, "wasm"):
        raise ValueError(f"its level is {quote(kind.level)}, not one of {', '.join(LEVELS)}, wasm")
    return kind()
