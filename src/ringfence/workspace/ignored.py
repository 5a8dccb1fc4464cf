"""Which changed paths the host's git ignores.

The rules are read from the host's files alone, so nothing that a sandbox writes can hide a file
from its review. Where a rule or an index can't be read, files count as not ignored.
"""

from __future__ import annotations

import functools
import glob
import os
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from ringfence.git import index
from ringfence.paths import within
from ringfence.safefs.tree import join
from ringfence.workspace.edits import Edit, is_folder, parents
from ringfence.workspace.repositories import Read, ask_git, contents, git_folders, read_file

MAX_RULES = 1 << 20  # bytes in one file of rules
_MAX_STARS = 3  # in one name of a pattern; matching takes a name's length to this power
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": " \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": " \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}


def find(edits: list[Edit], among: list[Edit], root: str | None, read_new: Read) -> dict[str, str]:
    """For each of `among` that is ignored, the outermost ignored folder above it, or itself.

    What is protected, or in a git folder, or tracked on the host or after `edits`, never is.
    """
    among = [e for e in among if not e.protected and ".git" not in e.path.lower().split("/")]
    if root is None or not among:
        return {}
    folders, found = _Folders(root), {}
    staged = functools.cache(lambda: _staged(edits, read_new))
    for edit in among:
        folder = folders.at(next(parents(edit.path)))
        whole = os.path.join(root, edit.path)
        is_directory = all(is_folder(side) for side in (edit.old, edit.new) if side)
        if cause := folder.ignored or (folder.matches(whole, is_directory) and whole):
            name = whole[len(folder.work_tree.top) :].lstrip("/")
            # A sparse index has one entry for a whole folder.
            names = [os.fsencode(each) for each in (name, *(f"{up}/" for up in parents(name)))]
            indexes = staged(), folder.work_tree.tracked
            if all(each is not None and each.isdisjoint(names) for each in indexes):
                found[edit.path] = os.path.relpath(cause, root)
    return found


def _staged(edits: list[Edit], read_new: Read) -> set[bytes] | None:
    """The paths in every index that the sandbox wrote, whichever work tree each is for."""
    return _paths_in(
        contents(edit.path, edit.new, read_new, index.MAX_SIZE)
        for edit in edits
        if index.is_index(re.sub(r"/sharedindex\.\w+\Z", "/index", edit.path))
        and "refs" not in edit.path.rpartition(".git/")[2].split("/")
    )


def _paths_in(indexes: Iterator[bytes | None]) -> set[bytes] | None:
    found: set[bytes] = set()
    for data in indexes:
        if data is None:
            return None
        try:
            found.update(index.names(data) if data else ())
        except ValueError:
            return None
    return found


class _Pattern(NamedTuple):
    names: list[re.Pattern[str] | None]  # None stands for any number of folders
    ignores: bool
    folders_only: bool

    def matches(self, names: list[str]) -> bool:
        reached = {0}
        for glob_ in self.names:
            if glob_ is None:
                reached = set(range(min(reached), len(names) + 1))
            else:
                reached = {at + 1 for at in reached if at < len(names) and glob_.match(names[at])}
            if not reached:
                return False
        return len(names) in reached


class _Rules:
    """One file of patterns, for the paths beneath `base`.

    pathspec compiles each name of a pattern. Its whole patterns also match all that is beneath a
    match, which git's don't: with those, `!docs` would bring back `docs/a.log`.
    """

    def __init__(self, base: str, data: bytes | None, flags: int) -> None:
        self._base = base.rstrip("/")
        # Git matches bytes, which Latin-1 keeps one to a character.
        text = "!*" if data is None else data.removeprefix(b"\xef\xbb\xbf").decode("latin-1")
        lines = (line.removesuffix("\r").partition("\0")[0] for line in text.split("\n"))
        self._patterns = [pattern for line in lines if (pattern := _pattern(line, flags))][::-1]
        lasts = (pattern.names[-1] for pattern in self._patterns)
        self._any_last = re.compile("|".join(last.pattern for last in lasts if last), flags)

    def decide(self, path: str, is_directory: bool) -> bool | None:
        below = os.fsencode(path[len(self._base) + 1 :]).decode("latin-1")
        names = [f"{name}/" for name in below.split("/")]
        for pattern in self._patterns if self._any_last.match(names[-1]) else ():
            if (is_directory or not pattern.folders_only) and pattern.matches(names):
                return pattern.ignores
        return None


def _pattern(line: str, flags: int) -> _Pattern | None:
    trimmed = line.rstrip(" ")
    is_escaped = (len(trimmed) - len(trimmed.rstrip("\\"))) % 2
    line = line[: len(trimmed) + is_escaped]
    if line.startswith("#"):
        return None
    ignores, folders_only = not line.startswith("!"), line.endswith("/")
    body = line.removeprefix("!").removesuffix("/")
    parts = body.removeprefix("/").split("/") if "/" in body else ["**", body]
    if re.fullmatch(r"\*\*+", parts[-1]):
        parts.append("*")
    names: list[re.Pattern[str] | None] = []
    for part in parts:
        if re.fullmatch(r"\*\*+", part):
            names.append(None)
            continue
        part = re.sub(r"(?<!\\)\*+", "*", part)
        if part.count("*") > _MAX_STARS:
            if ignores:
                return None
            part = "*"  # An exception that is too wide only shows more.
        if not (compiled := _name(part, flags)):
            return None
        names.append(compiled)
    return _Pattern(names, ignores, folders_only)


def _name(part: str, flags: int) -> re.Pattern[str] | None:
    """Matches a name with a slash after it. None for a bad pattern, which git skips too."""
    from pathspec import GitIgnoreSpec

    part = re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], found[0]), part)
    try:
        with warnings.catch_warnings(action="ignore"):  # `re` warns of "[[".
            (pattern,) = GitIgnoreSpec.from_lines([f"/{part}/"]).patterns
            regex = getattr(pattern, "regex", None) if part else None
            # Without names, the groups of several can be joined in one expression.
            return regex and re.compile(re.sub(r"\(\?P<\w+>", "(?:", regex.pattern), flags)
    except (ValueError, re.error):
        return None


class _WorkTree:
    """A repository's top folder on the host, or a workspace that is in no repository."""

    def __init__(self, top: str, root: str) -> None:
        self.top, self.flags = top, 0
        self.rules: tuple[_Rules, ...] = ()
        self._git = git_folders(top)
        if not self._git:
            return
        own, shared = self._git
        # Reading settings runs nothing that a repository chose.
        asked = [f"--git-dir={own}", "config", "-z", "--get-regexp", r"^core\."]
        listing = os.fsdecode(ask_git(root, asked, os.environ) or b"")
        settings = dict(entry.partition("\n")[::2] for entry in listing.split("\0"))
        if settings.get("core.ignorecase", "no").lower() in ("", "true", "yes", "on", "1"):
            self.flags = re.IGNORECASE | re.ASCII
        default = f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/git/ignore"
        personal = os.path.join(top, os.path.expanduser(settings.get("core.excludesfile", default)))
        self.rules = tuple(
            _Rules(top, data, self.flags)
            for path in (f"{shared}/info/exclude", personal)
            if (data := read_file(path, MAX_RULES, follow=True)) != b""
        )

    @functools.cached_property
    def tracked(self) -> set[bytes] | None:
        if not self._git:
            return set()
        own = self._git[0]
        files = (f"{own}/index", *glob.glob(f"{glob.escape(own)}/sharedindex.*"))
        return _paths_in(read_file(path, index.MAX_SIZE) for path in files)


class _Folder(NamedTuple):
    work_tree: _WorkTree
    rules: tuple[_Rules, ...]  # the strongest first
    ignored: str = ""  # the outermost ignored folder at or above it
    on_host: bool = True

    def matches(self, path: str, is_directory: bool) -> bool:
        verdicts = (rules.decide(path, is_directory) for rules in self.rules)
        return next((verdict for verdict in verdicts if verdict is not None), False)


class _Folders:
    """The rules in force in each folder of the workspace `root`, read when first needed."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._known = {"": self._workspace()}

    def at(self, path: str) -> _Folder:
        unknown = []
        while path not in self._known:
            unknown.append(path)
            path = next(parents(path))
        folder = self._known[path]
        for path in reversed(unknown):
            folder = self._known[path] = self._enter(folder, os.path.join(self._root, path))
        return folder

    def _workspace(self) -> _Folder:
        root, home = self._root, os.path.realpath(os.path.expanduser("~"))
        above = [root]
        while not git_folders(above[-1]) and above[-1] != "/":
            above.append(os.path.dirname(above[-1]))
        # A repository of dotfiles ignores whole projects, as any may ignore a scratch folder.
        # Such a workspace is no part of that repository, and its files are real work.
        if not within(home, above[-1]):
            folder = self._top(above.pop())
            for path in reversed(above):
                folder = self._enter(folder, path)
            if not folder.ignored:
                return folder
        return self._top(root)

    def _top(self, path: str) -> _Folder:
        work_tree = _WorkTree(path, self._root)
        return _with_rules(_Folder(work_tree, work_tree.rules), path)

    def _enter(self, parent: _Folder, path: str) -> _Folder:
        on_host = parent.on_host and os.path.isdir(path) and not os.path.islink(path)
        if on_host and git_folders(path):
            return self._top(path)
        ignored = parent.ignored or (path if parent.matches(path, True) else "")
        folder = parent._replace(ignored=ignored, on_host=on_host)
        return _with_rules(folder, path) if on_host and not ignored else folder


def _with_rules(folder: _Folder, path: str) -> _Folder:
    if (data := read_file(join(path, ".gitignore"), MAX_RULES)) == b"":
        return folder
    return folder._replace(rules=(_Rules(path, data, folder.work_tree.flags), *folder.rules))
