"""Describes a set of edits for its reviewer: refs in words, and one line for each bulk of files."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import NamedTuple, TypedDict

from ringfence.errors import printable
from ringfence.result import Change
from ringfence.safefs.tree import LINK, join
from ringfence.workspace import history, ignored, patch, refs, selection
from ringfence.workspace.edits import Edit, is_folder, listed, parents
from ringfence.workspace.refs import RefChange
from ringfence.workspace.repositories import Read, Repositories
from ringfence.workspace.tree import WorkspaceTree

# What everyday git commands write. Its other files, such as `info/exclude`, are listed by name.
_ROUTINE = re.compile(
    r"(.*?(?:^|/)\.git)/(?:modules/.+?/|worktrees/[^/]+/)?"
    r"(?:(?:objects|refs|logs|lfs|reftable|rr-cache|branches)(?:/(?!.*alternates\Z).*)?"
    r"|index|sharedindex\.\w+|packed-refs|info/refs|[A-Z_]+)",
    re.DOTALL,
)
_UNDER_WAY = {
    "rebase-merge": "a rebase",
    "rebase-apply": "a rebase or `git am`",
    "sequencer": "a cherry-pick or revert",
}
_OPERATION = re.compile(
    rf"(.*?(?:^|/)\.git/(?:modules/.+?/|worktrees/[^/]+/)?({'|'.join(_UNDER_WAY)}))/.+", re.DOTALL
)
_SAMPLE_HOOK = re.compile(r"(.*?(?:^|/)\.git/(?:modules/.+/)?hooks)/[^/]+\.sample", re.DOTALL)
_MOST_MINOR_REFS = 10
_WIDEST_LEFT_OUT = 200  # characters of a path that may have been left out for its length


class Sides(NamedTuple):
    """A workspace's edits, with the means to read both of their sides."""

    edits: list[Edit]
    protected_folders: list[str]
    left_out: dict[str, str]
    host: WorkspaceTree | None
    read_new: Read


class ReportData(TypedDict):
    """What `--json` gives beside the changes."""

    refs: list[dict[str, str | None]]
    ignored: list[dict[str, str | int]]
    left_out: list[dict[str, str]]


@dataclass
class Report:
    changes: list[Change] = field(default_factory=list)
    refs: list[RefChange] = field(default_factory=list)
    ignored: dict[str, str] = field(default_factory=dict)
    """For each new path that git ignores, the folder whose line stands for it."""
    links: dict[str, str] = field(default_factory=dict)
    """The targets of the links that are held back."""
    removed: list[str] = field(default_factory=list)
    """The git folders that the sandbox removed, and the host keeps."""
    left_out: dict[str, str] = field(default_factory=dict)
    """By path, why a change could not be brought out, or waits because another couldn't."""

    def lines(self, changes: Iterable[Change] | None = None) -> list[str]:
        """List all changes, or some. Protected and ordinary files come before git's and ignored."""
        rows: dict[tuple[int, str, str], list[Change]] = {}
        for change in self.changes if changes is None else changes:
            rows.setdefault(self._row(change), []).append(change)
        lines = []
        for (_, path, note), group in sorted(rows.items()):
            first, kinds = group[0], {change.kind for change in group}
            if len(group) > 1:
                path, note = f"{path or '.'}/", f"{len(group):,} files{note}"
            else:
                path, note = first.path, note.removeprefix(", ")
                path += f" -> {self.links[path]}" if path in self.links else ""
            kind = first.kind if len(kinds) == 1 else "modified"
            mark = "[protected] " * first.protected
            lines.append(printable(f"{kind:8} {mark}{path}{f' ({note})' if note else ''}"))
        return lines

    def _row(self, change: Change) -> tuple[int, str, str]:
        path = change.path
        for folder in self.removed if change.protected and change.kind == "deleted" else ():
            if path.startswith(join(folder, "")):
                return 0, folder, ", a git repository"
        if change.protected:
            sample = _SAMPLE_HOOK.fullmatch(path)
            return (0, sample[1], ", named *.sample") if sample else (0, path, "")
        if path in self.ignored:
            return 3, self.ignored[path], ", ignored by git"
        if state := _OPERATION.fullmatch(path):
            return 2, state[1], f", git's record of {_UNDER_WAY[state[2]]} in progress"
        if routine := _ROUTINE.fullmatch(path):
            return 2, routine[1], ", git's own"
        return 1, path, ""

    def ref_lines(self) -> list[str]:
        """Gives the old id of every local ref that changed, since no other record may remain."""
        minor = [r for r in self.refs if r.kind == "added" or r.name.startswith("refs/remotes/")]
        unsaid = set(minor[_MOST_MINOR_REFS:])
        lines = [str(ref) for ref in self.refs if ref not in unsaid]
        return lines + [f"and {len(unsaid):,} more, new or remote-tracking"] * bool(unsaid)

    def left_out_lines(self) -> list[str]:
        return [printable(f"{_cut(path)}: {why}") for path, why in sorted(self.left_out.items())]

    def holds(self, changes: Iterable[Change]) -> list[str]:
        """Why the protected ones among `changes` are held back: a sentence for each reason."""
        reasons: dict[str, None] = {}
        for change in changes:
            if not change.protected or change.path in self.left_out:
                continue
            if self._row(change)[1] in self.removed:
                reason = "a commit removes no git repository; if you mean to, delete it yourself"
            elif change.path in self.links:
                reason = "a link may lead outside the workspace, or to a file that is protected"
            else:
                reason = "the host may execute protected files, or take settings from them"
            reasons[reason] = None
        return list(reasons)

    def nameable(self, changes: Iterable[Change]) -> bool:
        """Whether one of `changes` is held back only until the user names it."""
        return any(c.protected and self._row(c)[1] not in self.removed for c in changes)

    def as_data(self) -> ReportData:
        folders = Counter(self.ignored.values())
        return {
            "refs": [{**asdict(ref), "message": str(ref)} for ref in self.refs],
            "ignored": [{"folder": path or ".", "count": n} for path, n in sorted(folders.items())],
            "left_out": [{"path": p, "reason": why} for p, why in sorted(self.left_out.items())],
        }


def describe(sides: Sides, edits: list[Edit] | None = None) -> Report:
    """The report on all the edits, or on some of them."""
    edits = sides.edits if edits is None else edits
    groups = Repositories(sides.host).group(edits) if sides.host else {}
    return Report(
        listed(edits),
        ref_changes(sides._replace(edits=edits)),
        _ignored(sides, edits),
        {e.path: e.new.content for e in edits if e.protected and e.new and e.new.kind == LINK},
        [folder for folder, found in groups.items() if history.is_removal(found)],
        sides.left_out,
    )


def ref_changes(sides: Sides) -> list[RefChange]:
    return refs.changed(sides.edits, sides.host, sides.read_new)


def of_commit(sides: Sides) -> Report:
    """The report on what a commit takes when it is given no paths."""
    return describe(sides, selection.choose(sides.edits, None, sides.protected_folders))


def shown(sides: Sides, report: Report, with_ignored: bool = False) -> list[Edit]:
    """The edits of `report` that its patch has."""
    paths = {c.path for c in report.changes if with_ignored or c.path not in report.ignored}
    return [edit for edit in sides.edits if edit.path in paths]


def diff(sides: Sides, report: Report | None = None, with_ignored: bool = False) -> str:
    """The patch, under comments on the refs that moved or went, which `git apply` skips."""
    report = report or describe(sides)
    comments = "".join(f"# {ref}\n" for ref in report.refs if ref.kind != "added")
    return comments + patch.render(shown(sides, report, with_ignored), sides.host, sides.read_new)


def _cut(path: str) -> str:
    return path if len(path) <= _WIDEST_LEFT_OUT else f"{path[:_WIDEST_LEFT_OUT]}…"


def _ignored(sides: Sides, edits: list[Edit]) -> dict[str, str]:
    new = [edit for edit in edits if edit.kind == "added" and edit.old is None]
    causes = ignored.find(sides.edits, new, sides.host.root if sides.host else None, sides.read_new)
    folders = {edit.path for edit in new if is_folder(edit.new)}
    return {
        path: cause if cause != path or path in folders else next(parents(path))
        for path, cause in causes.items()
    }
