"""Turns refused calls into denials, each with the change to the policy that would allow it.

It runs in the caller. Its input is a guest's notes or a program's output, so all of it is hostile.
"""

import os
import re
from collections.abc import Sequence
from pathlib import PurePath

from ringfence import credential_names
from ringfence.errors import RingfenceError
from ringfence.paths import nearest, within
from ringfence.policy import Policy
from ringfence.result import Denial

_NOT_IN_HIDE = "remove what matches it from hide"
_FIXED_IN_PLACE = (
    "it is, or holds, a hidden or protected path, so it can't be moved or replaced here; "
    "name that path in `write` if that is wanted"
)
_REFUSAL = r"Permission denied|EACCES|No such file|ENOENT"
_NAME = r"[^\s'\"`‘’:,()]+"  # noqa: RUF001 (the quotes of GNU's messages)
_NOT_UP_TO_DATE = r"Entry '(.+)' not uptodate"
_OVERWRITTEN = r"would be overwritten by \w+:\n((?:[\t ].+\n)+)"
_GIT_NEEDS = (
    "git has to rewrite it, since it has a staged edit or differs between the commits: commit or "
    "unstage that edit outside, run the command outside, or "
)
_MOST_NAMED = 10


def explain(note: bytes, policy: Policy, hidden: Sequence[str]) -> Denial | None:
    """The denial for one note, or None if the host would have refused the call too.

    `hidden` has the paths that `hide` matched. The note's first byte gives its kind:

    - "h", "H": a hidden path was opened to read, or to write.
    - "p": a protected path can't be moved.
    - "f", "F": hidden or granted paths are in the way of a move. "F" is in an overlay.
    - "r", "w", "c": a read, a write or a system call was refused. These need `explain`.
    """
    kind, text = note[:1], os.fsdecode(note[1:4097])
    is_path = "\0" not in text and text.startswith("/")
    if kind == b"p" and is_path:
        return Denial("protected", os.path.normpath(text), _FIXED_IN_PLACE)
    if kind in (b"f", b"F") and all(path.startswith("/") for path in text.split("\0")):
        paths = [os.path.normpath(path) for path in text.split("\0")]
        return _of_move(paths, policy, hidden, in_overlay=kind == b"F")
    if kind in (b"h", b"H") and is_path:
        return _of_hidden(os.path.normpath(text), "read" if kind == b"h" else "write", hidden)
    if not policy.explain:
        return None
    if kind == b"c" and text.isascii() and text.isdigit() and len(text) < 5:
        from ringfence.linux.seccomp.bpf import numbers

        names = {number: name for name, number in numbers(os.uname().machine).items()}
        fix = "allow it in a profile in Docker's format, and name that in seccomp (--seccomp FILE)"
        return Denial("syscall", names.get(int(text), text), fix)
    if kind not in (b"r", b"w") or not is_path:
        return None
    path, field = os.path.normpath(text), "read" if kind == b"r" else "write"
    place = path if field == "read" or os.path.lexists(path) else os.path.dirname(path)
    usable = os.access(place, os.R_OK if field == "read" else os.W_OK)
    if not usable or place == "/" or within(path, "/proc"):
        return None
    if any(within(path, folder) for folder in hidden):
        return Denial(field, path, _NOT_IN_HIDE)
    if within(path, "/dev") and not within(path, "/dev/shm"):
        return Denial.fixed_by("device", path, "devices", path) if place == path else None
    if field == "write" and policy.read_only:
        return Denial(field, path, "turn read_only off, and add the path to write")
    return Denial.fixed_by(field, path, field, place)


def _of_hidden(path: str, field: str, hidden: Sequence[str]) -> Denial | None:
    exists = os.path.lexists(path)
    if field == "read" and not exists:
        return None
    if any(within(path, folder) for folder in hidden):
        return Denial(field, path, _NOT_IN_HIDE)
    fix = Denial.fixed_by(field, path, field, _as_typed(path)).fix
    if not exists:
        return Denial(field, path, f"it is hidden unless named: make it outside, then {fix}")
    return Denial(field, path, f"it is hidden unless named: {fix}", (field, path))


def _of_move(paths: list[str], policy: Policy, hidden: Sequence[str], in_overlay: bool) -> Denial:
    """In an overlay, naming a path doesn't make it movable, so the fix also changes the mode."""
    fields = {os.path.realpath(p): f for f in ("read", "write") for p in getattr(policy, f)}
    steps, unnamed = [], []
    for path in paths[:_MOST_NAMED]:
        if any(within(path, folder) for folder in hidden):
            steps.append(f"remove what matches {_as_typed(path)!r} from hide")
        elif path in fields:
            steps.append(f"remove {_as_typed(path)!r} from {fields[path]}")
        else:
            unnamed.append(path)
            steps.append(Denial.fixed_by("write", path, "write", _as_typed(path)).fix)
    if in_overlay and unnamed:
        steps.insert(0, 'set workspace_mode to "write" (--workspace-mode write)')
    fix = (
        f"it is {'granted by itself' if paths[0] in fields else 'hidden'}, so neither it nor a "
        "folder above it can be moved, replaced or removed: do that outside, or "
    ) + " and ".join(steps)
    is_enough = unnamed == paths[:1] == paths and not in_overlay
    return Denial("write", paths[0], fix, ("write", paths[0]) if is_enough else None)


def _as_typed(path: str) -> str:
    """The shortest way to give `path` to a flag from the current folder."""
    try:
        relative = os.path.relpath(path)
    except OSError:
        return path
    return path if relative.startswith(("..", "-", "~")) else relative


def names_refused(output: bytes) -> list[str]:
    """The paths in a program's error messages that may be those of credentials."""
    lines = [line for line in os.fsdecode(output).splitlines() if re.search(_REFUSAL, line)]
    words = {os.path.normpath(word) for line in lines for word in re.findall(_NAME, line)}
    return sorted(word for word in words if credential_names.candidates(word.split("/")))


def of_git(output: bytes, policy: Policy) -> list[Denial]:
    """Denials for the hidden files that git has refused to overwrite. It may block.

    Git checks such a file before writing it, so no call is refused, and there is no note.
    """
    from ringfence.backends.portable_directories import resolve_access

    try:
        access = resolve_access(policy)
    except (RingfenceError, OSError):
        return []
    text = os.fsdecode(output).replace("\r", "")
    names = re.findall(_NOT_UP_TO_DATE, text)
    names += (name for lines in re.findall(_OVERWRITTEN, text) for name in lines.split("\n"))
    unseen = {*access.hidden, *access.credentials}
    # Git names a file from the top of its checkout, which may be a submodule's.
    above = {str(folder) for path in unseen for folder in PurePath(path).parents}
    tops = sorted(folder for folder in above if os.path.lexists(f"{folder}/.git"))
    named = (os.path.normpath(f"{top}/{name.strip()}") for top in tops for name in names)
    paths = [path for path in named if "\0" not in path and nearest(path, unseen)]
    denials = (_of_hidden(path, "write", access.hidden) for path in paths[:_MOST_NAMED])
    return [Denial(each.kind, each.target, _GIT_NEEDS + each.fix) for each in denials if each]


def of_credentials(names: list[str], policy: Policy) -> list[Denial]:
    """Denials for the hidden ones among `names`, for a guest that sends no notes. It may block."""
    from ringfence.backends.portable_directories import resolve_access

    try:
        access = resolve_access(policy)
    except (RingfenceError, OSError):
        return []
    found = []
    for name in names:
        # A name may be relative to any folder, and a copy of the workspace has a longer path.
        whole = os.path.normpath(os.path.join(access.workspace or "/", name))
        exact = [path for path in access.credentials if f"{path}/" in f"{whole}/"]
        found += exact or [path for path in access.credentials if path.endswith(f"/{name}")]
    denials = (_of_hidden(path, "read", ()) for path in dict.fromkeys(found[:_MOST_NAMED]))
    return list(filter(None, denials))
