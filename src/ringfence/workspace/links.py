"""Finds the new symbolic links that lead out of a tree, for commits and downloads.

The user's programs follow links, so a link that a sandbox aims at `~/.ssh` would make them read
or overwrite that. Paths are resolved here name by name, as the kernel would once the links
exist.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from ringfence.credential_names import is_credential
from ringfence.paths import within
from ringfence.safefs import real_paths
from ringfence.safefs.tree import LINK, join
from ringfence.workspace.edits import Edit, parents

MAX_STEPS = 4096  # names looked up for one link; past that it counts as leaving

_MAX_HOPS = 40  # the kernel's limit, after which a chain leads nowhere
_PYTHON = re.compile(r"(python|pypy)[0-9.]*[td]?|𝜋thon")
_PROGRAM_MAGIC = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")

Lookup = Callable[[str], Iterable[str | None]]
"""What may be at a relative path: a link's text, or None for anything else."""


def read_link(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


class Resolver:
    """Resolves links in the tree at the real path `root`, whose contents `lookup` gives."""

    def __init__(self, root: str, lookup: Lookup) -> None:
        self._root, self._lookup = root, lookup
        self._prefix = os.path.join(root, "")

    def targets(self, path: str, text: str) -> set[str] | None:
        """The relative paths that a link may lead to, or None if it may leave the tree."""
        found: set[str] = set()
        pending = [_followed(os.path.join(self._root, path), text, (), 0)]
        for _ in range(MAX_STEPS):
            if not pending:
                return found
            place, rest, hops = pending.pop()
            if not rest:
                if not within(place, self._root):
                    return None
                found.add(place[len(self._prefix) :])
                continue
            place, rest = os.path.normpath(os.path.join(place, rest[0])), rest[1:]
            if within(self._root, place):  # On the way down from "/", or back in from "..".
                pending.append((place, rest, hops))
                continue
            if not within(place, self._root) or len(os.fsencode(place)) >= 4096:
                return None
            for inner in self._lookup(place[len(self._prefix) :]):
                if inner is not None and hops < _MAX_HOPS:
                    pending.append(_followed(place, inner, rest, hops + 1))
                # A later commit could put a folder in a link's place, which moves `..`.
                if inner is None or ".." in rest:
                    pending.append((place, rest, hops))
        return None

    def leaving(
        self,
        links: Mapping[str, str],
        guarded: Callable[[str], bool],
        is_venv: Callable[[str], bool],
    ) -> set[str]:
        """The new `links` that lead outside or to a `guarded` path, or make an old link do so."""
        held, rising = set(), set()
        for path, text in links.items():
            targets = self.targets(path, text)
            if ".git" in path.lower().split("/"):  # It could stand in for a submodule's folder.
                held.add(path)
            elif targets is None:
                if not self._is_interpreter(path, text, is_venv):
                    held.add(path)
            elif any(_is_sensitive(target, guarded) for target in targets if target):
                held.add(path)
            elif any(_depth(target) < _depth(path) for target in targets):
                rising.add(path)
        # A link to a shallower folder lets `..` climb higher, also in the tree's existing links.
        for path, text in self._climbing_links() if rising else ():
            if path not in links and self.targets(path, text) is None:
                held |= rising & self._on_the_way(path, text)
        return held

    def _on_the_way(self, path: str, text: str) -> set[str]:
        asked = set()

        def lookup(path: str) -> Iterable[str | None]:
            asked.add(path)
            return self._lookup(path)

        Resolver(self._root, lookup).targets(path, text)
        return asked

    def _climbing_links(self) -> Iterator[tuple[str, str]]:
        """The links on the host that have a `..` after a name."""
        folders = [""]
        while folders:
            folder = folders.pop()
            with contextlib.suppress(OSError), real_paths.scandir(self._prefix + folder) as entries:
                for entry in entries:
                    path = join(folder, entry.name)
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(path)
                    elif entry.is_symlink() and _climbs(text := self._link_at(path)):
                        yield path, text

    def _link_at(self, path: str) -> str:
        with contextlib.suppress(OSError):
            return real_paths.readlink(self._prefix + path)
        return ""

    def _is_interpreter(self, path: str, text: str, is_venv: Callable[[str], bool]) -> bool:
        """Whether it is a virtual environment's `bin/python`, and does lead to a Python."""
        folder, name = os.path.split(path)
        venv, programs = os.path.split(folder)
        if programs != "bin" or not _PYTHON.fullmatch(name) or not is_venv(venv):
            return False
        pending = [text]
        for _ in range(_MAX_HOPS):
            if not pending:
                return True
            if _PYTHON.fullmatch(text := pending.pop()):  # As in python3 -> python.
                pending += filter(None, self._lookup(join(folder, text)))
            elif within(text, self._root) or not _is_python(text):
                return False
        return False


def _followed(
    link: str, text: str, rest: tuple[str, ...], hops: int
) -> tuple[str, tuple[str, ...], int]:
    names = (name for name in text.split("/") if name not in ("", "."))
    return "/" if text.startswith("/") else os.path.dirname(link), (*names, *rest), hops


def _climbs(text: str) -> bool:
    return ".." in itertools.dropwhile(lambda name: name in ("", ".", ".."), text.split("/"))


def _depth(path: str) -> int:
    return path.count("/") + bool(path)


def _is_sensitive(target: str, guarded: Callable[[str], bool]) -> bool:
    """Whether a link to `target` would let an innocent name read a credential or change a hook."""
    if ".git" in target.lower().split("/") or guarded(target):
        return True
    # What lies in a folder named .env is a virtual environment's.
    above = (folder for folder in parents(target) if not folder.endswith(".env"))
    return any(map(is_credential, (target, *above)))


def _is_python(path: str) -> bool:
    if not os.path.isabs(path) or path != os.path.normpath(path):
        return False
    real = os.path.realpath(path)
    names = os.path.basename(path), os.path.basename(real)
    # Paths in /proc and /dev resolve differently for each process.
    if path.startswith(("/proc/", "/dev/", "//")) or not all(map(_PYTHON.fullmatch, names)):
        return False
    if not os.path.lexists(path):
        return os.path.dirname(path) in ("/usr/bin", "/usr/local/bin")  # It exists in an image.
    with contextlib.suppress(OSError):
        if os.path.isfile(real) and os.access(real, os.X_OK):
            with open(real, "rb") as file:
                return file.read(4) in _PROGRAM_MAGIC
    return False


def hold_back(edits: list[Edit], root: str, protected: Callable[[str], bool]) -> None:
    """Mark as protected each new link that may leave `root`, whichever other edits are applied."""
    links = {e.path: e.new.content for e in edits if e.new and e.new.kind == LINK}
    if not links:
        return
    by_path = {edit.path: edit for edit in edits}

    def lookup(path: str) -> Iterable[str | None]:
        # Beneath a link that a folder replaces, the host's path would lead somewhere else.
        above = (by_path[folder].old for folder in parents(path) if folder in by_path)
        is_behind_link = any(old and old.kind == LINK for old in above)
        now = None if is_behind_link else read_link(f"{root}/{path}")
        if path not in by_path:
            return [now]
        is_new = by_path[path].old is None and now is None
        return dict.fromkeys([links.get(path)] if is_new else [links.get(path), now])

    def is_venv(folder: str) -> bool:
        edit = by_path.get(marker := join(folder, "pyvenv.cfg"))
        return edit.new is not None if edit else os.path.isfile(f"{root}/{marker}")

    # A folder that merely holds a protected file is no protected place to lead to.
    held = Resolver(root, lookup).leaving(links, lambda path: protected(f"{path}/*/*"), is_venv)
    for path in held:
        by_path[path].protected = True
