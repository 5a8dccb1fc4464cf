"""The host's files that a sandbox's Python runs and imports from, and no others.

They are the parts of its prefixes, and what can be imported from each other entry of `sys.path`.
The user's own files within those are withheld.
"""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Container, Iterator
from typing import NamedTuple

from ringfence.paths import nearest, within
from ringfence.plan import system
from ringfence.plan.access import Access, home_folder, trace
from ringfence.platform import portable
from ringfence.policy import installations
from ringfence.policy.installations import Survey, is_site

MAX_PARTS = 64  # of one entry of sys.path, each a mount; past that its other files are masked
MAX_NAMESPACE_DEPTH = 6
_PACKAGES_PAUSE = 1.0  # seconds between looks at the inner folders of editable packages
_REMEMBERED = 32
_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py")
_MODULES = (".py", ".so")
_SYSTEM_PREFIXES = ("/", "/usr", "/usr/local")


class Selection(NamedTuple):
    """What one sandbox gets of Python's files."""

    paths: list[str]
    withheld: list[str]
    installed: list[
        str
    ]  # what is withheld, by `Access` too, in folders that only an installer changes
    emptied: list[str]  # the prefixes of which `paths` has only parts


class PythonFiles:
    """The files of one interpreter, as real paths. Get one from `of`: it is hashed by identity."""

    def __init__(self, python: system.Interpreter) -> None:
        self.interpreter, self._survey = python, Survey()
        self.links: dict[str, str] = {}
        """Those on the way to the paths, with their texts."""
        self._shown: dict[str, str] = {}  # with the prefix or entry of sys.path that each is in
        self._strays: dict[str, list[str]] = {}  # by prefix, all in it that isn't shown
        self._installed: list[str] = []
        self._in_packages: list[str] = []
        for prefix in dict.fromkeys(python.prefixes):
            self._add_prefix(prefix)
        packages = [path for entry in python.packages for path in self._add_entry(entry)]
        if python.prefixes:  # An image's Python has none on the host.
            for path in filter(None, (python.executable, system.deno_program())):
                self._show(path, path)
        for prefix in self._strays:
            self._strays[prefix] = self._survey.others(prefix, self._shown)
            self._installed += self._strays[prefix] * _is_always_shown(prefix)
        self._stamps = dict(self._survey.stamps)
        for package in packages:
            self._search(package)
        self._all_stamps, self._looked = self._survey.stamps, time.monotonic()
        self._stamps |= {path: self._all_stamps.get(path) for path in packages}
        self.paths = [path for path in self._shown if not _is_always_shown(path)]
        self.prefixes = list(self._strays)
        del self._survey

    def select(self, access: Access, whole: Container[str] = ()) -> Selection:
        """The files for a sandbox with `access`. Nothing is withheld where the policy opens it.

        Such a prefix is listed whole, so that it can be kept read-only. So is one with nothing
        but parts, and those in `whole`, with the rest of their files withheld.
        """
        grants, hidden = dict(access.grants), set(access.hidden)
        places = {*grants, *hidden, *access.withheld}

        def is_open(path: str) -> bool:
            return nearest(path, places) in grants

        prefixes = [top for top in self.prefixes if not _is_always_shown(top)]
        tops = [top for top in prefixes if is_open(top) or top in whole or not self._strays[top]]
        paths = [path for path in self.paths if not nearest(path, tops)]
        # Hiding a folder above Python leaves Python, but `hide` holds for a file within it.
        paths = [path for path in paths if len(nearest(path, hidden)) <= len(self._shown[path])]
        installed = [*self._installed, *(path for top in tops for path in self._strays[top])]
        installed = [path for path in dict.fromkeys(installed) if not is_open(path)]
        others = [path for path in self._in_packages if not is_open(path)]
        emptied = [top for top in prefixes if top not in tops]
        return Selection(
            [*tops, *paths], installed + others, [*installed, *access.installed], emptied
        )

    def is_current(self) -> bool:
        stamps, now = self._stamps, time.monotonic()
        if now - self._looked > _PACKAGES_PAUSE:
            stamps = self._all_stamps
        if all(installations.stamp(folder) == known for folder, known in stamps.items()):
            self._looked = now if stamps is self._all_stamps else self._looked
            return True
        fresh = PythonFiles(self.interpreter)
        if fresh._contents() != self._contents():
            return False
        self._stamps, self._all_stamps, self._looked = fresh._stamps, fresh._all_stamps, now
        return True

    def _contents(self) -> object:
        # Landlock has a rule for each inode beside a withheld file, so a new one counts too.
        split = {
            folder: known
            for folder, known in self._stamps.items()
            if any(within(path, folder) for path in self._installed)
        }
        return self._shown, self.links, self._strays, self._installed, self._in_packages, split

    def _show(self, path: str, top: str) -> str:
        """Show a path. Returns its real path, or "" if that is shown already."""
        real, on_the_way = trace(path)
        self.links.update(on_the_way)
        if nearest(real, self._shown) or not os.path.exists(real) or within(home_folder(), real):
            return ""
        self._shown[real] = top
        return real

    def _add_prefix(self, prefix: str) -> None:
        real, on_the_way = trace(prefix)
        self.links.update(on_the_way)
        if real in _SYSTEM_PREFIXES or within(real, "/nix/store"):
            self._installed += filter(os.path.isfile, [f"{real.rstrip('/')}/pip.conf"])
            return
        if within(os.path.realpath(f"{home_folder()}/.local"), real) or _is_project(real):
            parts = [f"{real}/{name}" for name in installations.ESSENTIAL]
        else:
            parts, self._strays[real] = self._survey.parts(real), []
        for part in parts:
            if shown := self._show(part, real):
                self._installed += self._survey.private_files(shown)

    def _add_entry(self, entry: str) -> list[str]:
        """Show what can be imported from an entry of `sys.path`. Returns the packages there."""
        if nearest(entry, self._shown) and not os.path.islink(entry):
            return []
        real, on_the_way = trace(entry)
        if not os.path.exists(real):
            return []
        self.links.update(on_the_way)
        if is_site(entry):
            self._installed += self._survey.private_files(real) if self._show(real, real) else ()
            return []
        if nearest(real, self._shown) or system.is_system(real):
            return []
        is_mapped = entry in self.interpreter.mapped
        if is_mapped or not os.path.isdir(real) or real.endswith(".egg"):
            return list(filter(os.path.isdir, [self._show(real, real)]))
        is_shared = _is_project(real) or within(os.path.realpath(home_folder()), real)
        parts = list(self._importable(real, 0 if is_shared else MAX_NAMESPACE_DEPTH, True))
        if _is_always_shown(real) or (len(parts) > MAX_PARTS and not is_shared):
            self._in_packages += self._survey.others(real, parts)
            self._show(real, real)
        else:
            parts = [self._show(part, real) for part in parts]
        return [part for part in parts if os.path.isdir(part) and not os.path.islink(part)]

    def _importable(self, folder: str, depth: int, is_top: bool = False) -> Iterator[str]:
        """A folder's modules, packages and metadata, and those up to `depth` plain folders down.

        A folder with no `__init__.py` may be a namespace package, or hold a script and its data.
        So its other files are shown only if an installed distribution has its name.
        """
        for entry in self._survey.entries(folder):
            name, path = entry.name, entry.path
            if not installations.stays_within(path, folder):
                continue
            if not entry.is_dir():
                yield from [path] * (name.endswith(_MODULES) and not name.startswith("."))
            elif name.endswith((".egg-info", ".dist-info", ".libs")):
                yield from [path] * is_top
            elif name == "__pycache__":
                yield from [path] * any(
                    e.name.endswith(".py") for e in self._survey.entries(folder)
                )
            elif not name.isidentifier() or self._survey.is_spent:
                continue
            elif os.path.exists(f"{path}/__init__.py"):
                yield path
            elif is_top and self._is_declared(name):
                yield from [path] * any(self._importable(path, MAX_NAMESPACE_DEPTH))
            elif depth and not entry.is_symlink():
                yield from self._importable(path, depth - 1)

    def _is_declared(self, name: str) -> bool:
        """Whether an installed distribution is called `name`, or `name` and more."""
        start = re.compile(rf"{re.escape(name)}[-_.].*(dist-info|egg-link)", re.IGNORECASE)
        sites = map(os.path.realpath, filter(is_site, self.interpreter.packages))
        return any(start.fullmatch(e.name) for site in sites for e in self._survey.entries(site))

    def _search(self, package: str) -> None:
        """Withhold the credentials in a package that is imported from where it is written."""
        pending = [package]
        while pending:
            folder = pending.pop()
            if self._survey.is_spent and folder != package:
                self._in_packages.append(folder)
                continue
            everything = self._survey.entries(folder)
            entries = [entry for entry in everything if not entry.name.endswith(_MODULES)]
            has_modules = len(entries) < len(everything)
            is_private = (
                installations.is_private_in_package if has_modules else installations.is_private
            )
            for entry in entries:
                if entry.is_symlink() or entry.name == "__pycache__":
                    continue
                if is_private(entry) or entry.name == "direct_url.json":
                    self._in_packages.append(entry.path)
                elif entry.is_dir():
                    pending.append(entry.path)


def _is_always_shown(path: str) -> bool:
    return bool(nearest(path, system.PROGRAMS))


def _is_project(folder: str) -> bool:
    """An editable install can name a whole project, of which only the code is Python's."""
    return any(os.path.exists(f"{folder}/{mark}") for mark in _PROJECT_MARKS)


NO_PYTHON = system.Interpreter("", [], [], None)
"""Stands for a Python of which the host has no files."""

_known: dict[object, PythonFiles] = {}
_guard = threading.Lock()


def of(python: system.Interpreter) -> PythonFiles:
    """The same object for as long as the files are the same."""
    key = python.executable, *python.packages, home_folder()
    # Threads would each make their own, and before Python 3.12 `sysconfig` can't start in two.
    with _guard:
        if not ((known := _known.get(key)) and known.is_current()):
            if len(_known) >= _REMEMBERED:
                _known.clear()
            known = _known[key] = PythonFiles(python)
    return known


def _renew_guard() -> None:
    global _guard
    _guard = threading.Lock()


portable.after_fork(_renew_guard)
