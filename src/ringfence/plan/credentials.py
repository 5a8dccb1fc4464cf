"""Finds a project's untracked credentials, which stay hidden unless the policy names them.

A tracked file is part of the project, and git's index says which those are. But a sandbox can write
an index too. So each path that was once hidden leaves a marker in the state folder, and then counts
as tracked only when the index has the hash of its content, which takes having read it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import weakref
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ringfence import credential_names, state
from ringfence.errors import PolicyError, Unavailable
from ringfence.paths import nearest, within
from ringfence.plan import protected
from ringfence.platform import portable
from ringfence.safefs import listing

if TYPE_CHECKING:
    from ringfence.git.index import Staged

MAX_FOUND = 4096
MAX_SEARCHED = 20_000_000
_MAX_EXPECTED = 64
_USUAL = (".env", ".env.local")
_MAX_HASHED = 16 << 20
_MAX_PATH = 3800  # bytes; no mount or rule could name a longer one, and only a sandbox makes one

_in_folder: weakref.WeakKeyDictionary[listing.Listing, list[str]] = weakref.WeakKeyDictionary()
_in_tree: dict[str, tuple[weakref.ref[listing.Listings], list[str]]] = {}
_MAX_TREES = 32


class Found(NamedTuple):
    hidden: list[str]
    shown: list[str]  # named like a credential all the same, as a tracked one is
    expected: list[str]  # where there is none yet, and the user is likely to make one


def find(
    root: str, workspace: str, named: Collection[str], unseen: Collection[str], since_ns: int
) -> Found:
    """Find the credentials beneath `root`, but for those at or beneath the hidden `unseen`.

    A listing of `root` that began at `since_ns` or later is used again.
    """
    listings = listing.listings(root, after_ns=since_ns)
    paths, locked = list(_named_like_one(root, listings)), list[str]()
    budget = iter(range(MAX_SEARCHED))
    for folder in listings.unlisted:
        if not nearest(f"{root}/{folder}", unseen):
            paths += _search(root, folder, locked, budget)
    present = [f"{root}/{path}" for path in paths if credential_names.is_credential(path)]
    present = [p for p in present if not nearest(p, unseen) and len(os.fsencode(p)) <= _MAX_PATH]
    found = set()
    for path in present:
        if real := _holder(root, path):
            found.add(real)
        if len(found) > MAX_FOUND:
            raise _too_many(root)
    hidden = _untracked(found.difference(named), named) if found else []
    # A sandbox could lock a folder to keep it from this search, and unlock it in its next run.
    hidden += [path for path in locked if path not in named]
    if len(hidden) > MAX_FOUND:
        raise _too_many(root)
    wanted = {f"{workspace}/{name}" for name in _USUAL}
    wanted.update(f"{root}/{path}" for path in map(credential_names.made_from, paths) if path)
    expected = sorted((p for p in wanted if within(p, workspace)), key=lambda p: (p.count("/"), p))
    closed = {*unseen, *hidden}
    return Found(
        [path for path in hidden if not nearest(path, unseen)],
        sorted(set(present).difference(hidden)),
        [p for p in expected[:_MAX_EXPECTED] if not (nearest(p, closed) or os.path.lexists(p))],
    )


def _named_like_one(root: str, listings: listing.Listings) -> list[str]:
    """The relative paths that are named like a credential, or like a template of one.

    An unchanged tree costs nothing, and an unchanged folder one look-up.
    """
    if (known := _in_tree.get(root)) and known[0]() is listings:
        return known[1]
    found = []
    for folder, each in listings.items():
        if (names := _in_folder.get(each)) is None:
            names = _in_folder[each] = credential_names.candidates(each.names)
        found += [f"{folder}/{name}" if folder else name for name in names]
    found = [p for p in found if credential_names.is_credential(p) or credential_names.made_from(p)]
    if len(_in_tree) >= _MAX_TREES:
        _in_tree.clear()
    _in_tree[root] = weakref.ref(listings), found
    return found


def _search(root: str, top: str, locked: list[str], budget: Iterator[int]) -> Iterator[str]:
    """A walk with no cache, for what lies past the limits of `listing`."""
    pending = [top]
    while pending:
        folder = pending.pop()
        if len(os.fsencode(whole := f"{root}/{folder}".rstrip("/"))) > _MAX_PATH:
            continue
        try:
            with os.scandir(whole) as entries:
                for entry in entries:
                    if next(budget, None) is None:
                        raise PolicyError(
                            f"workspace: {root!r} has more than {MAX_SEARCHED:,} files to search "
                            "for credentials; name a smaller folder, or `hide` the largest ones"
                        )
                    path = os.path.join(folder, entry.name)
                    if credential_names.is_credential(path):
                        yield path
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(path)
        except PermissionError:
            locked += filter(None, [could_be_unlocked(root, whole)])
        except (FileNotFoundError, NotADirectoryError):
            continue


def could_be_unlocked(root: str, path: str) -> str | None:
    """The folder that keeps us from `path`, if a sandbox could get into it all the same."""
    while not os.path.lexists(path) and path != root:
        path = os.path.dirname(path)
    if path == root:
        if os.access(root, os.R_OK | os.X_OK):
            return None
        raise PolicyError(
            f"{root!r} can't be searched for files to hide; make it readable (chmod u+rx)"
        )
    is_ours = os.lstat(path).st_uid == portable.user_id()
    return path if is_ours or os.access(path, os.X_OK) else None


def _holder(root: str, path: str) -> str | None:
    """What holds the content of `path`, unless that is harmless or outside `root`."""
    real = os.path.realpath(path) if os.path.islink(path) else path
    if real == root or not within(real, root):
        return None
    if not os.path.lexists(real):
        return could_be_unlocked(root, path) if _is_barred(path) else None
    is_template = credential_names.is_template(os.path.basename(real))
    if real != path and (is_template or "/.git/" in f"{real}/"):
        return None
    if credential_names.is_variables_file(os.path.basename(path)) and os.path.isdir(real):
        marks = ("pyvenv.cfg", "conda-meta", "bin/activate")
        is_venv = any(os.path.lexists(f"{real}/{mark}") for mark in marks)
        return None if is_venv or not os.path.basename(path).startswith(".") else real
    return real


def _is_barred(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _untracked(paths: Collection[str], named: Collection[str]) -> list[str]:
    by_checkout: dict[str | None, list[str]] = {}
    for path in paths:
        by_checkout.setdefault(protected.nearest_top(os.path.dirname(path)), []).append(path)
    shown = set(named)
    for top, inside in by_checkout.items():
        staged = _staged(top, inside) if top else {}
        shown.update(path for path, entry in staged.items() if _is_tracked(path, entry))
    above = {folder for path in shown for folder in _folders_above(path)}
    hidden, pending = [], list(paths)
    while pending:
        if (path := pending.pop()) in shown:
            continue
        if path in above and os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK):
            with os.scandir(path) as entries:
                pending += (entry.path for entry in entries if not entry.is_symlink())
        else:
            hidden.append(path)
    for path in hidden[: MAX_FOUND + 1]:
        _mark(path)
    return hidden


def _folders_above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _staged(top: str, paths: list[str]) -> dict[str, Staged]:
    """The checkout's index entries at or beneath `paths`. One that can't be read has none."""
    names = tuple(sorted(os.fsencode(path[len(top) + 1 :]) for path in paths))
    folder = protected.own_git_folder(top)
    found, shared = _read_index(f"{folder}/index", names)
    if shared:
        # The newer half may have dropped or replaced any of these, so only their hashes count.
        older = _read_index(f"{folder}/{shared}", names)[0]
        found = {name: entry._replace(is_watched=False) for name, entry in older.items()} | found
    return {f"{top}/{os.fsdecode(name)}": entry for name, entry in found.items()}


def _read_index(path: str, names: tuple[bytes, ...]) -> tuple[dict[bytes, Staged], str | None]:
    try:
        found = os.lstat(path)
        return _parse_index(path, (found.st_ino, found.st_ctime_ns, found.st_size), names)
    except (OSError, ValueError):
        return {}, None


@functools.lru_cache(maxsize=64)
def _parse_index(
    path: str, _stamp: object, names: tuple[bytes, ...]
) -> tuple[dict[bytes, Staged], str | None]:
    from ringfence.git import index

    return index.staged(protected.read_file(path, index.MAX_SIZE), names)


def _is_tracked(path: str, entry: Staged) -> bool:
    from ringfence.git.objects import blob_id

    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISLNK(os.lstat(path).st_mode):
            return True
        data = protected.read_file(path, _MAX_HASHED)
        kind = "sha1" if len(entry.id) == 20 else "sha256"
        for text in (data, data.replace(b"\r\n", b"\n")):
            if blob_id(text, kind) == entry.id:
                with contextlib.suppress(OSError, Unavailable):
                    os.unlink(_marker(path))
                return True
        if blob_id(b"", kind) == entry.id:
            return False  # Git has only an empty placeholder.
    # It has edits. Those that git is told to overlook are how people keep secrets in such a file.
    try:
        markers = map(_marker, (path, *_folders_above(path)))
        return entry.is_watched and not any(map(os.path.lexists, markers))
    except Unavailable:
        return False


def _mark(path: str) -> None:
    with contextlib.suppress(OSError, Unavailable):
        os.close(os.open(_marker(path), os.O_CREAT | os.O_WRONLY, 0o600))


def _marker(path: str) -> str:
    import hashlib

    return f"{state.state_folder('hidden')}/{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}"


def _too_many(root: str) -> PolicyError:
    return PolicyError(
        f"workspace: more than {MAX_FOUND} files in {root!r} are named like credentials; "
        "remove them, or `hide` their folders"
    )
