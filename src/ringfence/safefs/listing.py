"""Lists every folder of a host's tree, following no link, and caches the names in this process.

A folder's ctime moves whenever a name in it is added, removed or replaced. So after the first walk,
a tree costs one `lstat` for each folder, and only the folders that changed are read again.
"""

from __future__ import annotations

import errno
import itertools
import os
import time
from typing import NamedTuple

from ringfence import safefs

MAX_NAMES = 1_000_000  # in one tree, and in the whole cache
MAX_FOLDERS = 200_000
_MAX_TREES = 32
_MAX_VERSIONS = 8  # of one tree, for `after_ns`

# A second change within one tick of a file system's clock leaves the ctime as it was.
_TICK_NS, _SLOW_TICK_NS = 20_000_000, 2_020_000_000
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Listing:
    """One folder's `names`, of which `folders` are folders. Hashed by identity; never changed."""

    __slots__ = ("__weakref__", "ctime_ns", "folders", "inode", "names")

    def __init__(
        self, inode: int, ctime_ns: int, names: frozenset[str], folders: tuple[str, ...] = ()
    ) -> None:
        self.inode, self.ctime_ns, self.names, self.folders = inode, ctime_ns, names, folders


class Listings(dict[str, Listing]):
    """By relative path, where "" is the top. Parents come first. It is shared: don't change it.

    `unlisted` has the folders that are missing, with all beneath them: those that can't be read,
    have a path too long for the kernel, or lie past the limits. Shallow folders are listed first.
    """

    unlisted: tuple[str, ...] = ()


class _Walk(NamedTuple):
    started_ns: int
    listings: Listings
    recent: set[str]  # changed so shortly before the walk that their ctime proves nothing
    names: int
    earlier: tuple[tuple[int, Listings], ...] = ()  # other results, and their last walks' starts


_cache: dict[str, _Walk] = {}  # by root, the least recently used first


def listings(root: str, *, after_ns: int | None = None) -> Listings:
    """The folders at and beneath the real path `root`, as they are now.

    An unchanged folder keeps its `Listing` object, and an unchanged tree its `Listings`. With
    `after_ns`, the tree as the first walk since that time found it is good enough. Raises `OSError`
    only when this process is out of descriptors or memory.
    """
    if after_ns is not None and (found := _first_since(root, after_ns)):
        return found
    last = _cache.get(root)
    walk = _walk(root, last or _Walk(0, Listings(), set(), 0))
    others = tuple(each for each in _versions(last) if each[1] is not walk.listings)
    walk = walk._replace(earlier=others[-_MAX_VERSIONS:])
    _cache.pop(root, None)
    _cache[root] = walk
    kept = 0
    for count, (other, each) in enumerate(reversed(_cache.copy().items())):
        kept += each.names
        if count >= _MAX_TREES or kept > MAX_NAMES:
            _cache.pop(other, None)
    return walk.listings


def _versions(walk: _Walk | None) -> tuple[tuple[int, Listings], ...]:
    return (*walk.earlier, (walk.started_ns, walk.listings)) if walk else ()


def _first_since(root: str, after_ns: int) -> Listings | None:
    """From a walk of `root`, or else of a folder above it."""
    top = root
    while top:
        for started_ns, version in _versions(_cache.get(top)):
            if after_ns <= started_ns <= time.time_ns():
                return version if top == root else _subtree(version, root[len(top) + 1 :])
        top = top.rpartition("/")[0]
    return None


def _subtree(whole: Listings, top: str) -> Listings:
    start, prefix = len(top) + 1, f"{top}/"
    part = Listings((path[start:], whole[path]) for path in whole if f"{path}/".startswith(prefix))
    part.unlisted = tuple(path[start:] for path in whole.unlisted if f"{path}/".startswith(prefix))
    return part


def _walk(root: str, last: _Walk) -> _Walk:
    started, found, recent, names_left = time.time_ns(), Listings(), set[str](), MAX_NAMES
    known, unlisted, queue = last.listings, [], [""]
    try:
        top = safefs.open_folder(root)
    except OSError as error:
        _raise_shortage(error)
        found.unlisted = ("",)
        return _Walk(started, found, recent, 0)
    try:
        for path in queue:
            listing = known.get(path)
            try:
                if not listing or path in last.recent or _has_changed(top, path, listing):
                    parent = found[path.rpartition("/")[0]] if path else None
                    listing = _read(top, path, parent, names_left, listing)
                    tick = _TICK_NS if listing.ctime_ns % 10**9 else _SLOW_TICK_NS
                    if listing.ctime_ns + tick > started:
                        recent.add(path)
            except OSError as error:
                _raise_shortage(error)
                if error.errno != errno.ENOENT:
                    unlisted.append(path)
                continue
            if len(listing.names) > names_left:
                unlisted.append(path)
                continue
            found[path] = listing
            names_left -= len(listing.names)
            if listing.folders:
                below = [f"{path}/{name}" for name in listing.folders] if path else listing.folders
                space = MAX_FOLDERS - len(queue)
                queue += below[:space]
                unlisted += below[space:]
    finally:
        os.close(top)
    found.unlisted = tuple(unlisted)
    is_same = found == known and found.unlisted == known.unlisted
    return _Walk(started, known if is_same else found, recent, MAX_NAMES - names_left)


def _has_changed(top: int, path: str, listing: Listing) -> bool:
    now = os.lstat(path or ".", dir_fd=top)
    return now.st_ctime_ns != listing.ctime_ns or now.st_ino != listing.inode


def _read(
    top: int, path: str, parent: Listing | None, names_left: int, last: Listing | None
) -> Listing:
    """List at most `names_left` + 1 names of a folder. Returns `last` if that is still right."""
    fd = safefs.open_folder(path or ".", top)
    try:
        # O_NOFOLLOW guards only the last name, and a link may have replaced a folder above.
        if parent and "/" in path and os.stat("..", dir_fd=fd).st_ino != parent.inode:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        status = os.fstat(fd)  # First, so that a change during the reading shows next time.
        with os.scandir(fd) as scan:
            entries = list(itertools.islice(scan, names_left + 1))
        names = frozenset([entry.name for entry in entries])
        folders = tuple(sorted([e.name for e in entries if e.is_dir(follow_symlinks=False)]))
    finally:
        os.close(fd)
    now = status.st_ino, status.st_ctime_ns, names, folders
    if last and now == (last.inode, last.ctime_ns, last.names, last.folders):
        return last
    return Listing(*now)


def _raise_shortage(error: OSError) -> None:
    """Raise if this process lacks descriptors or memory, lest the folder be taken as unreadable."""
    if error.errno in _SHORTAGES:
        raise error
