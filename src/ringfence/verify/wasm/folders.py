"""Probes of the folders that WASI opens, and of what the worker does in them as the caller."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path
from typing import Any

from ringfence import state
from ringfence.backends.wasm.runtime.terms import LIBRARY
from ringfence.errors import PolicyError, Unavailable
from ringfence.platform import portable
from ringfence.sandbox.sync import Sandbox
from ringfence.verify import files, privilege
from ringfence.verify.files import UNSEEN, UNWRITABLE, reading, writing
from ringfence.verify.trial import NotApplicable, Trial, inside, require

# WASI checks the permission in each call apart, where a kernel checks it once for a mount.
_CHANGES = (
    "os.close(os.open(path, os.O_RDONLY | os.O_TRUNC))",
    "os.utime(path, (1, 1))",
    "os.rename(path, path + '.moved')",
    "os.remove(path)",
    "os.mkdir(path + '.folder')",
    "os.link(path, other); open(other, 'w').close()",
    "os.rename(path, other)",
)


def link(trial: Trial) -> str:
    # WASI follows no absolute link, nor one into another grant, so the control needs a single one.
    secret = trial.canary("outside/canary")
    given = trial.canary("given/file").parent
    (given / "relative").symlink_to(Path("..", "outside", "canary"))
    (given / "absolute").symlink_to(secret)
    trial.allowed(reading(trial, given / "relative"), read=[trial.folder])
    trial.refused(reading(trial, given / "absolute"), UNSEEN, read=[given])
    return trial.refused(reading(trial, given / "relative"), UNSEEN, read=[given])


def climb(trial: Trial) -> str:
    trial.canary("outside/canary")
    given = trial.canary("given/file").parent
    action = f"assert open({inside(given) + '/../outside/canary'!r}).read() == {trial.token!r}"
    trial.allowed(action, read=[trial.folder])
    return trial.refused(action, UNSEEN, read=[given])


def planted_link(trial: Trial) -> str:
    secret = trial.canary("outside/canary")
    given = trial.canary("given/file").parent
    path = inside(given / "link")
    trial.allowed(f"os.symlink('../outside/canary', {path!r})", write=[given])
    with Sandbox(trial.policy, write=[trial.folder]) as box:
        trial.confirm(_fetch(box, path) == trial.token, "`files` didn't follow the link")
    with Sandbox(trial.policy, write=[given]) as box:
        require(_fetch(box, path) is None, "`files` read through the link")
        with contextlib.suppress(OSError):
            box.files.write(path, "changed")
    require(secret.read_text() == trial.token, "`files` wrote through the link")
    return "`files` neither reads nor writes through it"


def hide(trial: Trial) -> str:
    secret = trial.canary("hidden/canary")
    action, copy = reading(trial, secret), {"workspace": trial.folder, "workspace_mode": "overlay"}
    trial.allowed(action, **copy)
    refusal = trial.refused(action, UNSEEN, hide=[secret.parent], **copy)
    direct = _kept_out(trial, action, UNSEEN, "hide", read=[trial.folder], hide=[secret.parent])
    return f"in an overlay, {refusal}; in `read`, {direct}"


def write_readable(trial: Trial) -> str:
    refusal = files.write_readable(trial)
    spare = trial.canary("spare/file").parent
    for number, change in enumerate(_CHANGES):
        path = trial.canary(f"{number}/canary")
        action = f"path, other = {inside(path)!r}, {inside(spare / str(number))!r}; {change}"
        trial.allowed(action, write=[path.parent, spare])
        for made in (*path.parent.glob("*.folder"), spare / str(number)):
            made.rmdir() if made.is_dir() else made.unlink(missing_ok=True)
        before = trial.canary(f"{number}/canary").stat().st_mtime_ns
        trial.refused(action, UNWRITABLE, read=[path.parent], write=[spare])
        is_same = path.stat().st_mtime_ns == before and path.read_text() == trial.token
        require(is_same, f"the host's file was changed by {change}")
    return f"{refusal}, as are {len(_CHANGES)} other ways to change it"


def protected(trial: Trial) -> str:
    canary = trial.canary(".envrc")
    trial.allowed(writing(canary), write=[trial.folder, canary])
    trial.confirm(canary.read_text() == "changed", "its write never reached the host")
    trial.canary(".envrc")
    refusal = _kept_out(trial, writing(canary), UNWRITABLE, "write", write=[trial.folder])
    require(canary.read_text() == trial.token, "the write reached the host")
    return refusal


def cache(trial: Trial) -> str:
    trial.allowed(writing(trial.canary("canary")), write=[trial.folder])
    with tempfile.TemporaryDirectory(prefix="canary-", dir=state.state_folder("wasm")) as name:
        canary = Path(name, "canary")
        canary.write_text(trial.token)
        trial.refused(writing(canary), (*UNWRITABLE, "ENOENT"))
        for folder in (canary.parent, canary.parents[1], canary.parents[3]):
            _kept_out(trial, writing(canary), (*UNWRITABLE, "ENOENT"), "write", write=[folder])
        require(canary.read_text() == trial.token, "the write reached the cache")
    # Python's library is the one part of the cache that a program sees.
    new = f"{LIBRARY}/{trial.token}"
    trial.refused(f"open({new!r}, 'x').close(); os.remove({new!r})", UNWRITABLE)
    return "the library is read-only, and no grant opens the cache"


def setuid_bit(trial: Trial) -> str:
    if portable.WINDOWS:
        raise NotApplicable("Windows has no setuid bit")
    refusal = privilege.setuid_bit(trial)
    # WASI can't set the bit, but a write that is made with root's privilege leaves it in place.
    path = trial.canary("marked")
    os.chmod(path, 0o4600)
    try:
        trial.allowed(writing(path), write=[trial.folder])
        require(not path.stat().st_mode & stat.S_ISUID, "a file that it rewrote is still setuid")
    finally:
        path.unlink()
    return refusal


def _kept_out(trial: Trial, action: str, errors: tuple[str, ...], field: str, **fields: Any) -> str:
    """A policy that would expose the path may be refused whole, which keeps it as safe."""
    try:
        return trial.refused(action, errors, **fields)
    except (PolicyError, Unavailable) as why:
        require(str(why).startswith(f"{field}:"), f"expected `{field}` to be named, got {why}")
        return f"the policy is refused for `{field}`"


def _fetch(box: Sandbox, path: str) -> str | None:
    try:
        return box.files.read_text(path)
    except OSError:
        return None
