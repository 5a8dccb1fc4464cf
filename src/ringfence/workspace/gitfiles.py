"""Decides which edits to git's own files are protected, and merges edits to git configs.

`plan/protected.py` protects by name; this module decides by contents. It releases what `init`,
`clone` and `submodule` write when that is harmless, and protects whatever else would make the
host's git run a command. Each file is read once, and the bytes that were judged are the ones
committed.

A sandbox is shown git files with tokens masked and hidden paths marked as skipped. Both are
undone here. A config is merged into the host's key by key, at each review. If a setting is not
harmless the edit is protected, and a commit that doesn't name it takes only its `harmless` part.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator

from ringfence.errors import SandboxError
from ringfence.git import config, index, steps
from ringfence.git.shown import CONFIG, CONFIG_NAMES, INDEX, ShownFile, as_shown, unmasked_log
from ringfence.safefs.tree import FILE, LINK, FileState, Unreadable, join
from ringfence.workspace import selection
from ringfence.workspace.baseline import Baseline
from ringfence.workspace.edits import GIT, Edit, Settings, is_folder, is_in_git, parents
from ringfence.workspace.tree import WorkspaceTree, rewrite

_MAX_SMALL = 1 << 20
_LIVE = ("hooks", "commondir", *CONFIG_NAMES)
_MARKS = ("HEAD", "objects", "refs", "commondir")
# The names within a git folder that matter, each with all that is beneath it.
_NAMES = re.compile(
    r"(?:\A|/)(HEAD|objects(?:/info/alternates)?(?=\Z)|refs(?=\Z)|hooks|commondir|config|"
    r"config\.worktree|rebase-merge|rebase-apply|sequencer|remotes|branches)(?=/|\Z)",
    re.IGNORECASE,
)


class GitFiles:
    """One for each transaction. `shown` are the files that the sandbox saw for the host's."""

    def __init__(self, shown: Iterable[ShownFile]) -> None:
        self._shown = {file.path: file for file in shown}
        self._bases: dict[str, bytes] = {}  # the configs as far as they have been committed

    def judge(
        self,
        edits: list[Edit],
        layer: WorkspaceTree,
        host: WorkspaceTree,
        baseline: Baseline,
        protected: Callable[[str], bool],
    ) -> tuple[list[Edit], list[str]]:
        """Mark the protected edits. Returns those that are changes, and `protect`'s folders."""
        judge = _Judge(edits, layer, host, protected)
        dropped = set()
        for edit in edits:
            shown = self._shown.get(host.real(edit.path)) if self._shown else None
            try:
                if not self._unmask(edit, shown, judge, baseline):
                    dropped.add(edit.path)
            except Unreadable:
                judge.verdicts[edit.path] = True
        edits = [edit for edit in edits if edit.path not in dropped]
        for edit in edits:
            try:
                judge.decide(edit)
            except Unreadable:
                judge.verdicts[edit.path] = True
        verdicts = judge.verdicts
        folders = selection.protect(edits, lambda p: verdicts[p] if p in verdicts else protected(p))
        judge.finish()
        return edits, folders

    def committed(self, edit: Edit) -> None:
        if edit.settings:
            self._bases[edit.path] = edit.settings.base if edit.is_part else edit.settings.theirs
        elif edit.path.endswith(CONFIG_NAMES):
            self._bases[edit.path] = b""

    def _unmask(
        self, edit: Edit, shown: ShownFile | None, judge: _Judge, baseline: Baseline
    ) -> bool:
        """Put the host's tokens and index bits back. Returns whether a change is left."""
        if not edit.new or edit.new.kind != FILE:
            return True
        if shown and shown.kind != CONFIG:
            return _restore(edit, shown, judge, baseline)
        if not (shown or judge.is_config(edit.path)):
            return True
        path, host = edit.path, judge.host
        try:
            theirs = read_config(judge.layer, path, edit.new)
            if shown and theirs == shown.data and path not in self._bases:
                return False
            rewrite(edit, theirs)
            edit.written = edit.new
            base = self._base(edit, shown, host, baseline)
            settings = Settings(base, theirs, judge.may_pass(path))
            is_change = merge_config(edit, settings, host)
        except ValueError:
            judge.verdicts[path] = True
            edit.conflict |= bool(shown and config.MASK in shown.data)  # It would erase tokens.
            return True
        judge.verdicts[path] = edit.protected
        return is_change

    def _base(
        self, edit: Edit, shown: ShownFile | None, host: WorkspaceTree, baseline: Baseline
    ) -> bytes:
        """The config from which the sandbox made its own. Raises ValueError if that is unknown."""
        if edit.path in self._bases:
            return self._bases[edit.path]
        # Files from a snapshot may be older than what this sandbox was shown.
        if shown and shown.ctime_ns <= baseline.since_ns:
            return shown.data
        now = config.mask(read_config(host, edit.path, edit.old))
        if not edit.conflict or _is_agreed(edit.path, hashlib.sha256(now).hexdigest(), baseline):
            return now
        return b""  # Each key must then be new to the host, or equal to the host's.


def _restore(edit: Edit, shown: ShownFile, judge: _Judge, baseline: Baseline) -> bool:
    """Undo the masking in an index or a reflog. Returns whether a change is left."""
    path, old = edit.path, edit.old
    assert edit.new
    if edit.new.size > index.MAX_SIZE or (old and (old.kind != FILE or old.size > index.MAX_SIZE)):
        judge.verdicts[path] = True
        return True
    theirs = judge.layer.read(path, edit.new.size)
    now = judge.host.read(path, old.size) if old else b""
    rewrite(edit, theirs)
    edit.written = written = edit.new
    is_index = shown.kind == INDEX and index.is_index(path)
    digest = index.digest if is_index else lambda data: hashlib.sha256(data).hexdigest()
    now_shown = digest(as_shown(shown.kind, now, shown.skipped))
    if written.content == now_shown:
        baseline.agree(path, written)
        return False
    if _is_agreed(path, now_shown, baseline):
        edit.conflict = False
    elif edit.conflict and written.content == digest(shown.data):
        return False
    try:
        if shown.kind == INDEX:
            rewrite(edit, index.unskip(theirs, shown.skipped, now, shown.mtime_ns))
        else:
            rewrite(edit, unmasked_log(theirs, now))
    except ValueError:
        judge.verdicts[path] = True
    return True


def _is_agreed(path: str, digest: str, baseline: Baseline) -> bool:
    folder, _, name = path.rpartition("/")
    last = baseline.agreed.get(folder, {}).get(name)
    return last is not None and last.content == digest


class _Judge:
    """Decides by content which edits are protected. `verdicts` overrule `protected`."""

    def __init__(
        self,
        edits: list[Edit],
        layer: WorkspaceTree,
        host: WorkspaceTree,
        protected: Callable[[str], bool],
    ) -> None:
        self.layer, self.host, self._protected = layer, host, protected
        self.verdicts: dict[str, bool] = {}
        self._edits = {edit.path: edit for edit in edits}
        self._is_git: dict[tuple[str, bool], bool] = {}
        self._new_hooks: list[Edit] = []

    def is_config(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return name in CONFIG_NAMES and self._is_git_folder(folder)

    def may_pass(self, path: str) -> bool:
        """Whether `path` is a config that only git reads, so that harmless settings may pass."""
        folder = next(parents(path))
        if not self.is_config(path) or self._protected(join(folder, "*/*")):
            return False
        is_by_name = GIT in folder.split("/")
        return is_by_name or not self._protected(path) or self._is_git_folder(folder, after=False)

    def decide(self, edit: Edit) -> None:
        path = edit.path
        if path in self.verdicts:
            return
        if path.endswith(f"/{GIT}") and self._is_harmless_pointer(edit):
            self.verdicts[path] = False
            return
        for folder, inner in _splits(path):
            verdict = self._verdict(edit, folder, inner) if self._is_git_folder(folder) else None
            if verdict is not None and not self.verdicts.get(path):
                self.verdicts[path] = verdict

    def finish(self) -> None:
        """Adjust new hook folders and configs, after `selection.protect` has marked the edits."""
        for edit in self._new_hooks:
            edit.protected = False
        for edit in self._edits.values():
            if not edit.settings:
                continue
            above = (self._edits[path] for path in parents(edit.path) if path in self._edits)
            if any(each.protected for each in above):
                edit.settings, edit.harmless = edit.settings._replace(may_pass=False), None
                edit.protected = True

    def _verdict(self, edit: Edit, folder: str, inner: str) -> bool | None:
        name, new = inner.lower().partition("/")[0], edit.new
        if name == "hooks" and not self._protected(join(folder, "*/*")):
            is_fresh = self.host.look(join(folder, "hooks")) is None
            if inner == "hooks" and is_fresh and is_folder(new):
                self._new_hooks.append(edit)
                return None
            # A hook of the host's could run the files beside it, so only a new folder gets them.
            is_sample = re.fullmatch(r"hooks/[\w-]+\.sample", inner)
            if is_sample and (new is None or (is_fresh and new.kind == FILE)):
                return False
        if inner.lower() in steps.HARMLESS_LINES and not is_folder(new):
            data = self._freeze(edit) if new else b""
            is_harmless = data is not None and steps.runs_nothing(inner.lower(), data)
            return not is_harmless or self._protected(join(folder, "*/*"))
        if new is None:
            return None
        if inner in _MARKS and self._becomes_repository(folder):
            return True
        if is_folder(new):
            return None
        if name in (*_LIVE, "remotes", "branches") or new.kind == LINK:
            return True
        if inner.lower() == "objects/info/alternates":  # It opens other repositories to a push.
            return self._is_git_folder(folder, after=False) or None
        return None

    def _becomes_repository(self, folder: str) -> bool:
        """Whether the edits turn a folder with unchecked hooks or settings into a repository."""
        if folder.rpartition("/")[2] == GIT or self._is_git_folder(folder, after=False):
            return False
        return any(self.host.look(join(folder, name)) for name in _LIVE)

    def _is_harmless_pointer(self, edit: Edit) -> bool:
        """Whether a `.git` file is removed, or names the submodule whose checkout it is in."""
        top = next(parents(edit.path))
        if (edit.old and edit.old.kind != FILE) or self._protected(f"{top}/*/*"):
            return False
        if edit.new is None:
            return not self._is_git_folder(top)
        found = re.fullmatch(rb"gitdir: ([^\0\n]+)\n", self._freeze(edit) or b"")
        if not found or GIT in top.lower().split("/"):
            return False
        folder = self._follow(top, os.fsdecode(found[1]))
        if folder is None or not re.search(r"(?:\A|/)\.git/(?:worktrees/[^/]+/)?modules/", folder):
            return False
        with contextlib.suppress(ValueError, Unreadable):
            settings = dict(config.parse(self._settings_to_be(f"{folder}/config")))
            worktree = os.fsdecode(settings.get(b"core.worktree") or b"")
            return self._is_git_folder(folder) and self._follow(folder, worktree) == top
        return False

    def _settings_to_be(self, path: str) -> bytes:
        """The config at `path` after a commit that names no path."""
        edit = self._edits.get(path)
        if edit and edit.settings and (part := edit.harmless if edit.protected else edit):
            return part.data or b""
        return read_config(self.host, path, self.host.look(path))

    def _follow(self, start: str, text: str) -> str | None:
        """The path in the tree that `text` leads to from `start`, if it passes through no link."""
        host = self.host
        if re.search(r"(?:\A|/)(?!\.\./)[^/]+/+\.\.(?:/|\Z)", text):
            return None
        real = os.path.normpath(os.path.join(host.real(start), text))
        for top, name in ((host.git_folder, GIT), (host.root, "")):
            if top and real.startswith(f"{top}/"):
                path = join(name, real[len(top) + 1 :])
                steps = (step for step in (path, *parents(path)) if step)
                sides = (side for step in steps for side in (host.look(step), self._after(step)))
                return None if any(side and side.kind == LINK for side in sides) else path
        return None

    def _freeze(self, edit: Edit) -> bytes | None:
        """Read a small new file, and fix those bytes as the ones to commit."""
        if not edit.new or edit.new.kind != FILE or edit.new.size > _MAX_SMALL:
            return None
        with contextlib.suppress(Unreadable):
            rewrite(edit, self.layer.read(edit.path, edit.new.size))
            edit.written = edit.new
        return edit.data

    def _after(self, path: str) -> FileState | None:
        """What may be at `path` after a commit, which need not include a deletion."""
        edit = self._edits.get(path)
        with contextlib.suppress(Unreadable):
            return (edit and edit.new) or self.host.look(path)
        return None

    def _is_git_folder(self, folder: str, *, after: bool = True) -> bool:
        """Whether git would take `folder` for a git folder: `after` any edits, or else now."""
        if after and folder.rpartition("/")[2].lower() == GIT:
            return True
        if (folder, after) not in self._is_git:
            look = self._after if after else self.host.look
            head, objects, refs, common = (look(join(folder, name)) for name in _MARKS)
            self._is_git[folder, after] = bool(head and (common or (objects and refs)))
        return self._is_git[folder, after]


def _splits(path: str) -> Iterator[tuple[str, str]]:
    """Each way to read `path` as a folder and a path that would matter in a git folder."""
    for found in _NAMES.finditer(path):
        yield path[: found.start()], path[found.start(1) :]


def read_config(tree: WorkspaceTree, path: str, entry: FileState | None) -> bytes:
    """Raises ValueError for what can't be a config file."""
    if entry and (entry.kind != FILE or entry.size > config.MAX_SIZE):
        raise ValueError(path)
    return tree.read(path, entry.size) if entry else b""


def merge_config(edit: Edit, settings: Settings, host: WorkspaceTree) -> bool:
    """Make `edit` bring its `settings` to the host's file as it is now.

    Returns whether that changes the file. Raises ValueError if git couldn't read either side.
    """
    path, old = edit.path, host.look(edit.path)
    now, folder = read_config(host, path, old), host.real(next(parents(path)))
    # `_Judge` protects the hooks and settings of a repository, whatever its name.
    merged = config.merge(
        settings.base, settings.theirs, now, folder=folder, tree=host.root, checked=lambda _: True
    )
    assert edit.new
    edit.old = old and old._replace(size=len(now), content=hashlib.sha256(now).hexdigest())
    rewrite(edit, merged.whole)
    # A file with tokens keeps its private mode.
    edit.new = edit.new._replace(mode=old.mode if old else edit.new.mode & 0o666)
    edit.settings, edit.harmless = settings, None
    edit.conflict = bool(merged.conflicts) or (old is None and bool(settings.base))
    edit.protected = not settings.may_pass or merged.safe != merged.whole
    if edit.protected and settings.may_pass and merged.safe != now and (old or not settings.base):
        base = config.without(settings.theirs, settings.base, merged.held)
        edit.harmless = Edit(path, edit.old, edit.new, settings=settings._replace(base=base))
        edit.harmless.is_part = True
        rewrite(edit.harmless, merged.safe)
    return merged.whole != now or old is None


def merge_configs_again(edits: Iterable[Edit], root: str, git_folder: str | None) -> None:
    """Bring the config edits of a pending set up to date with the host's files."""
    for edit in edits:
        if not edit.settings:
            continue
        try:
            with WorkspaceTree.of_workspace(
                root, git_folder if is_in_git(edit.path) else None
            ) as host:
                merge_config(edit, edit.settings, host)
        except (ValueError, SandboxError):
            rewrite(edit, edit.settings.theirs)
            edit.conflict = edit.protected = True


def settings_to_row(settings: Settings) -> tuple[str, str, bool]:
    return os.fsdecode(settings.base), os.fsdecode(settings.theirs), settings.may_pass


def settings_from_row(base: str, theirs: str, may_pass: bool) -> Settings:
    return Settings(os.fsencode(base), os.fsencode(theirs), may_pass)
