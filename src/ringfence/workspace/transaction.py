"""Lists, stores and commits a live sandbox's changes to its workspace.

The sandbox may still be running, so each call compares its layer with the host afresh, and
starts again if a file vanishes meanwhile. `Transaction._judge` has the rules for what is
committed, in order.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple, TypeVar

from ringfence.errors import Conflict, PolicyError, SandboxError, Unavailable
from ringfence.git.shown import ShownFile
from ringfence.paths import within
from ringfence.result import Change
from ringfence.safefs.tree import LINK, Vanished
from ringfence.workspace import (
    apply,
    dependents,
    history,
    links,
    patch,
    pending,
    readonly,
    refs,
    report,
    selection,
    store,
    worktrees,
)
from ringfence.workspace.baseline import Baseline
from ringfence.workspace.compare import Comparison
from ringfence.workspace.edits import GIT, Edit, is_in_git, listed, parents
from ringfence.workspace.gitfiles import GitFiles
from ringfence.workspace.layer import (
    Allowance,
    CopySurvey,
    GitLayer,
    Manifest,
    Node,
    has_own_git_folder,
    merged_manifest,
    survey,
)
from ringfence.workspace.pending import FULL, PendingSet
from ringfence.workspace.staging import NO_ROOM, Stager, by_priority, has_file
from ringfence.workspace.tree import WorkspaceTree, rewrite

T = TypeVar("T")

MAX_DETACHED = 256 << 20  # bytes of files held in memory
_RETRIES = 4  # when a file goes while it is being read


class Proposal(NamedTuple):
    """What a commit would apply. `digest` covers exactly these paths, modes and contents."""

    changes: list[Change]
    patch: str
    digest: str
    report: report.Report


class _ChangeView:
    """One comparison of the layer with the host."""

    def __init__(
        self, layer: WorkspaceTree, host: WorkspaceTree | None, allowance: Allowance, last_try: bool
    ) -> None:
        self.layer, self.host, self.allowance, self.last_try = layer, host, allowance, last_try
        self.edits: list[Edit] = []
        self.covers: list[str] = []
        self.protected_folders: list[str] = []
        self.left_out: dict[str, str] = {}
        self.git_folder: str | None = None
        self.heads: dict[str, str] = {}
        self.rewritten: dict[str, bytes] = {}  # the `data` of the edits that have it

    def read(self, path: str, size: int) -> bytes:
        """The new contents at `path`."""
        data = self.rewritten.get(path)
        return self.layer.read(path, size) if data is None else data[:size]

    def sides(self) -> report.Sides:
        return report.Sides(self.edits, self.protected_folders, self.left_out, self.host, self.read)

    def leave_out(self, failed: dict[str, str]) -> None:
        self.edits = dependents.withhold(self.edits, failed, self.layer, self.host)
        self.left_out |= failed

    def begin(
        self, sets_folder: str | None, *, has_copies: bool = True
    ) -> tuple[PendingSet, Stager]:
        assert self.host
        root = self.host.root
        changes = PendingSet.begin(
            sets_folder, root, self.protected_folders, self.git_folder, has_copies=has_copies
        )
        changes.heads = self.heads
        stager = Stager(changes, self.layer, self.host, self.allowance, last_try=self.last_try)
        return changes, stager


class Transaction:
    """Owns `layer`, an overlay's upper folder above `root`. For one thread at a time.

    With a `manifest`, `layer` is instead a whole copy of `root`, and the manifest says what was
    copied. With no `layer` nothing can change, and with no `root` the workspace is scratch.
    Whatever changed on the host since `baseline` is the user's. `limit` is the policy's `disk`.

    `survey` builds the tree of nodes, for a layer that marks deletions in its own way. The layer
    of `git` is owned too. `shown` are the git files that the sandbox saw for the host's.
    `scratch_files` reads the sandbox's scratch space.
    """

    def __init__(
        self,
        *,
        layer: int | None,
        root: str | None,
        baseline: Baseline,
        protected: Callable[[str], bool],
        limit: int | None,
        manifest: Manifest | None = None,
        survey: Callable[[WorkspaceTree, Allowance], Node] = survey,
        git: GitLayer | None = None,
        shown: Iterable[ShownFile] = (),
        scratch_files: dependents.ScratchFiles | None = None,
    ) -> None:
        self._scratch_files = scratch_files
        self._git_files = GitFiles(shown)
        self._layer, self._root, self._manifest = layer, root, manifest
        self._protected, self._limit = protected, limit
        self._baseline, self._survey, self._git = baseline, survey, git
        self.left_out: dict[str, str] = {}
        """By path, why the latest call left out or held back a change."""

    def changes(self) -> list[Change]:
        return self._look(lambda view: listed(view.edits)) or []

    def diff(self, ignored: bool = False) -> str:
        return self.inspect(lambda sides: report.diff(sides, with_ignored=ignored)) or ""

    def inspect(self, work: Callable[[report.Sides], T]) -> T | None:
        """Do `work` with the changes as they are now, unless nothing can change."""
        return self._look(lambda view: work(view.sides()))

    def export(self, take: Callable[[list[Edit], WorkspaceTree], None]) -> None:
        """If there is a `git` layer, give `take` the edits and the layer. It may be retried."""
        self._look(lambda view: take(view.edits, view.layer) if view.git_folder else None)

    def propose(self, paths: selection.Paths = None, inside: str = "") -> Proposal | None:
        """Describe a commit, from copies that the sandbox can't change meanwhile."""
        root = self._require_root()
        named = selection.relative(paths, root, inside)

        def describe(view: _ChangeView) -> Proposal | None:
            if not (staged := _stage_chosen(view, sets_folder, named, sync=False)).edits:
                return None
            sides = view.sides()._replace(edits=staged.edits, read_new=staged.read)
            found = report.describe(sides)
            text = patch.render(report.shown(sides, found), view.host, staged.read)
            return Proposal(found.changes, text, _digest(staged.edits), found)

        with store.locked(root) as sets_folder:  # Unlocking sweeps the copies away.
            return self._look(describe)

    def commit(
        self, paths: selection.Paths = None, inside: str = "", digest: str | None = None
    ) -> list[Change]:
        """Apply the changes, or those at and beneath `paths`, and return them.

        With a proposal's `digest`, apply them only if they are still what it described.
        """
        root = self._require_root()
        named = selection.relative(paths, root, inside)
        if self._layer is None:
            return listed(selection.beneath([], named))

        def attempt(view: _ChangeView, has_copies: bool) -> list[Change]:
            changes = _stage_chosen(view, sets_folder, named, has_copies=has_copies)
            chosen = changes.edits
            if digest not in (None, _digest(chosen)):
                raise Conflict(
                    "the files changed after they were shown for approval, so nothing was "
                    "committed; stop what is writing to them, and ask again"
                )
            if chosen:
                apply.commit(changes, chosen, keep=False, layer=view.layer)
            for edit in chosen:
                self._git_files.committed(edit)
                if not edit.is_part:
                    self._baseline.agree(edit.path, edit.written or edit.new)
            done = {edit.path for edit in chosen}
            self._baseline.catch_up(view.covers, (e for e in view.edits if e.path not in done))
            view.left_out = {
                path: reason
                for path, reason in view.left_out.items()
                if path not in done
                and (named is None or not named.isdisjoint((path, *parents(path))))
            }
            return listed(chosen)

        with _locked_if_possible(root) as sets_folder:
            if sets_folder:
                apply.complete(root)
                try:
                    return self._look(lambda view: attempt(view, True)) or []
                except (OSError, SandboxError) as error:
                    # If store and workspace share a disk, the copies may be what filled it.
                    if not apply.lacked_space(error):
                        raise
        with _locked_if_possible(root) as sets_folder:  # Unlocking swept the copies away.
            return self._look(lambda view: attempt(view, False)) or []

    def keep(self, *, interim: bool = False) -> PendingSet | None:
        """Put the changes, if there are any, in the store, where they outlive the sandbox.

        Raises `OSError` if the state folder has no room for any of them.
        """
        root = self._require_root()

        def save(view: _ChangeView) -> PendingSet | None:
            if not view.edits:
                return None
            with store.locked(root) as sets_folder:
                changes, stager = view.begin(sets_folder)
                changes.left_out = view.left_out
                return _keep(changes, stager, view.edits, interim)

        return self._look(save)

    def keep_or_detach(self) -> tuple[PendingSet | None, Detached | None]:
        """Keep the changes. If some didn't fit and memory can hold more, also detach them."""
        try:
            kept = self.keep()
        except OSError as error:
            if error.errno not in FULL:
                raise
            return None, self._detach()
        is_short = NO_ROOM in self.left_out.values()
        could_gain = is_short and (not kept or kept.summary.size < MAX_DETACHED)
        return kept, self._detach() if could_gain else None

    def _detach(self) -> Detached | None:
        """Read the changes into memory, smallest first, up to `MAX_DETACHED` bytes."""

        def read(view: _ChangeView) -> Detached:
            bytes_left, failed = MAX_DETACHED, {}
            for edit in by_priority(filter(has_file, view.edits)):
                assert edit.new
                if edit.new.size > bytes_left:
                    failed[edit.path] = NO_ROOM
                    continue
                try:
                    rewrite(edit, view.read(edit.path, edit.new.size))
                except SandboxError as error:
                    if isinstance(error, Vanished) and not view.last_try:
                        raise
                    failed[edit.path] = "it could not be read"
                bytes_left -= edit.new.size
            view.leave_out(failed)
            return Detached(self._require_root(), view)

        return self._look(read)

    def differences(self) -> tuple[dict[str, bool], set[str]]:
        """Each path that differs from the host's, with whether it conflicts; and those left out."""

        def read(view: _ChangeView) -> tuple[dict[str, bool], set[str]]:
            return {edit.path: edit.conflict for edit in view.edits}, set(view.left_out)

        return self._look(read, judged=False) or ({}, set())

    def pass_over(self, paths: Container[str]) -> None:
        """Count the present state of `paths` as unchanged, until the sandbox changes them again."""

        def agree(view: _ChangeView) -> None:
            for edit in view.edits:
                if edit.path in paths:
                    new = edit.new and view.layer.identify(edit.path, edit.new)
                    self._baseline.agree(edit.path, new)

        self._look(agree, judged=False)

    def close(self) -> None:
        self._drop_git()
        if self._layer is not None:
            os.close(self._layer)
            self._layer = None

    def _drop_git(self) -> None:
        if self._git:
            os.close(self._git.layer)
            self._git = None

    def _require_root(self) -> str:
        if self._root is None:
            raise PolicyError(
                "workspace: a scratch workspace has no folder to commit to; open the sandbox with "
                'workspace="PATH", or take files out with files.download()'
            )
        return self._root

    def _look(self, work: Callable[[_ChangeView], T], *, judged: bool = True) -> T | None:
        if self._layer is None:
            return None
        for _ in range(_RETRIES):
            with contextlib.suppress(Vanished):
                return self._look_once(self._layer, work, judged, last_try=False)
        return self._look_once(self._layer, work, judged, last_try=True)

    def _look_once(
        self, fd: int, work: Callable[[_ChangeView], T], judged: bool, *, last_try: bool
    ) -> T:
        notes = self._choose_git(fd) if self._git and has_own_git_folder(fd) else {}
        with self._compare(fd, self._baseline, last_try) as view:
            if not judged:
                return work(view)
            self._judge(view)
            view.left_out |= notes
            try:
                return work(view)
            finally:
                self.left_out = view.left_out

    @contextlib.contextmanager
    def _compare(self, fd: int, baseline: Baseline, last_try: bool) -> Iterator[_ChangeView]:
        with contextlib.ExitStack() as stack:
            git, manifest, is_copy = self._git, self._manifest, self._manifest is not None
            host = None
            if self._root:
                host = stack.enter_context(
                    WorkspaceTree.of_workspace(self._root, git and git.folder)
                )
            layer = stack.enter_context(WorkspaceTree(os.dup(fd), unlocks=is_copy))
            if git:
                layer.attach(GIT, git.layer)
            view = _ChangeView(layer, host, Allowance(self._limit, of_copy=is_copy), last_try)
            if manifest is None:
                top = self._survey(layer, view.allowance)
            else:
                manifest = merged_manifest(manifest, git) if git else manifest
                top = CopySurvey(layer, manifest, view.allowance, baseline).top
            if git and host and not host.git_folder:
                reason = f"the repository {git.folder!r} was moved or removed"
                top.children[GIT] = Node(None, left_out=reason)
            found = Comparison(top, layer, host, baseline)
            view.edits, view.covers, view.left_out = found.edits, found.covers, found.left_out
            view.git_folder = git and git.folder
            yield view

    def _judge(self, view: _ChangeView) -> None:
        """Decide which edits are dropped, rewritten, or committed only by name."""
        host, git = view.host, self._git

        def protected(path: str) -> bool:
            return git.protected(path) if git and is_in_git(path) else self._protected(path)

        if host and git and within(host.root, git.folder):
            # A bare repository may hold its worktrees, whose files have their own paths here.
            view.edits = [
                edit
                for edit in view.edits
                if not (is_in_git(edit.path) and within(host.real(edit.path), host.root))
            ]
        if not host:
            view.protected_folders = selection.protect(view.edits, protected)
        else:
            view.edits, view.protected_folders = self._git_files.judge(
                view.edits, view.layer, host, self._baseline, protected
            )
            links.hold_back(view.edits, host.root, protected)
            # Such a link starts from the outside git folder.
            for edit in view.edits if git else ():
                edit.protected |= bool(edit.new and edit.new.kind == LINK and is_in_git(edit.path))
            worktrees.judge(view.edits, host, view.layer.read, protected)
            view.edits = history.spare(view.edits, host, view.layer.read)
            view.edits = history.reconcile_with_gc(view.edits, host, view.layer.read)
        view.rewritten = {edit.path: edit.data for edit in view.edits if edit.data is not None}
        if host:
            view.heads = refs.known_branches(view.edits, host, view.read, self._baseline)
        view.leave_out(view.left_out)
        if host and self._scratch_files:
            view.left_out |= dependents.withhold_moved_out(
                view.edits, self._scratch_files, view.layer, host
            )

    def _choose_git(self, fd: int) -> dict[str, str]:
        """Choose between the outside git folder and a `.git` folder that the sandbox has made.

        The outside one wins if it has changes too. Returns the reason for what is then left out.
        """
        with self._compare(fd, self._baseline.branch(), last_try=False) as view:
            if any(is_in_git(e.path) and not e.path.endswith("/index") for e in view.edits):
                return {f"./{GIT}": f"the repository {view.git_folder!r} was changed too"}
        self._drop_git()
        self._baseline.forget_git()
        return {}


class Detached:
    """Changes in memory, which can be kept once the sandbox has freed its scratch space."""

    def __init__(self, root: str, view: _ChangeView) -> None:
        self._root, self._git_folder, self._heads = root, view.git_folder, view.heads
        self._protected_folders, self._allowance = view.protected_folders, view.allowance
        self.edits, self.left_out = view.edits, view.left_out

    def keep(self, earlier: PendingSet | None) -> PendingSet | None:
        """As `Transaction.keep`. The `earlier` set, a subset of this, is first discarded for
        space.
        """
        root = self._root
        with (
            store.locked(root) as sets_folder,
            WorkspaceTree.of_workspace(root, self._git_folder) as host,
        ):
            if earlier:
                store.discard(earlier.summary)
            changes = PendingSet.begin(sets_folder, root, self._protected_folders, self._git_folder)
            changes.heads, changes.left_out = self._heads, self.left_out
            stager = Stager(changes, None, host, self._allowance, last_try=True)
            return _keep(changes, stager, self.edits, interim=False)


def _keep(
    changes: PendingSet, stager: Stager, edits: list[Edit], interim: bool
) -> PendingSet | None:
    stager.keep(edits)
    if not changes.summary.changes:
        return None
    if not interim:
        store.drop_repeats(changes)
    return changes


def _digest(edits: list[Edit]) -> str:
    outcome = [(edit.path, edit.new and edit.new[:4]) for edit in edits]
    return hashlib.sha256(ascii(outcome).encode()).hexdigest()


def _choose(view: _ChangeView, named: set[str] | None) -> list[Edit]:
    if missing := sorted((named or set()).intersection(view.left_out)):
        present = {path for edit in view.edits for path in (edit.path, *parents(edit.path))}
        for path in (path for path in missing if path not in present):
            raise SandboxError(f"could not commit {path!r}: {view.left_out[path]}")
    return selection.choose(view.edits, named, view.protected_folders)


def _stage_chosen(
    view: _ChangeView,
    sets_folder: str | None,
    named: set[str] | None,
    *,
    has_copies: bool = True,
    sync: bool = True,
) -> PendingSet:
    chosen = _choose(view, named)
    if view.host and (blocked := readonly.blocked(view.host, chosen)):
        view.leave_out(blocked)
        chosen = [edit for edit in _choose(view, named) if edit.path not in blocked]
    apply.refuse([edit.path for edit in chosen if edit.conflict])
    try:
        changes, stager = view.begin(sets_folder, has_copies=has_copies)
    except OSError as error:
        if has_copies or error.errno not in FULL:
            raise
        changes, stager = view.begin(None, has_copies=False)
    try:
        if failed := stager.stage(chosen, must_fit=True, sync=sync):
            view.leave_out(failed)
            staged = {edit.path for edit in chosen}
            chosen = [edit for edit in _choose(view, named) if edit.path in staged]
    except BaseException:
        if changes.folder:
            pending.remove(changes.folder)
        raise
    changes.edits = chosen
    return changes


@contextlib.contextmanager
def _locked_if_possible(root: str) -> Iterator[str | None]:
    """As `store.locked`, but yields None if the state folder is full or unusable."""
    with contextlib.ExitStack() as stack:
        sets_folder = None
        try:
            sets_folder = stack.enter_context(store.locked(root))
        except Unavailable:
            pass
        except OSError as error:
            if error.errno not in FULL:
                raise
        yield sets_folder
