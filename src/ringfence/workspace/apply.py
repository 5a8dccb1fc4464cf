"""Applies staged edits to the host's folder, under a journal that lets a crash be recovered.

Every caller holds the workspace's lock in the store. Each step is on disk before the next
begins: the journal, the new files under temporary names, the renames, and the journal's removal.
The journal also records the real mode of each read-only folder that is made writable meanwhile.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterator

from ringfence import safefs
from ringfence.errors import Conflict, SandboxError
from ringfence.safefs.durable import Batch
from ringfence.safefs.tree import FILE, FOLDER, LINK, FileState, Vanished, copy, join
from ringfence.workspace import readonly, refs, store, worktrees
from ringfence.workspace.edits import GIT, Edit, is_folder, is_in_git, naming, parents
from ringfence.workspace.pending import FULL, PendingSet
from ringfence.workspace.repositories import Read
from ringfence.workspace.tree import WorkspaceTree, digest

_Due = list[tuple[Edit, FileState | None]]  # each unapplied edit, and the host's state at its path


def lacked_space(error: Exception) -> bool:
    """Whether a commit failed, with nothing applied, since the store or the workspace is full."""
    cause = error.__cause__ if isinstance(error, SandboxError) else error
    return isinstance(cause, OSError) and cause.errno in FULL


def commit(
    changes: PendingSet, chosen: list[Edit], *, keep: bool, layer: WorkspaceTree | None = None
) -> None:
    """Apply all of `chosen`, or none. Without `keep`, a commit that applies nothing drops the
    set.

    If the set has no copies, the new files are read from `layer`.
    """
    with changes.open_host() as host:
        worktrees.require_same_repository(host, changes.git_folder, chosen)
        due, clashes = _examine(host, chosen, resuming=False)
        refuse(clashes)
        read_new = _reader(chosen, layer) if layer and not changes.has_copies else changes.read
        refs.require_known_branches(chosen, host, read_new, changes.heads or {})
        changes.journal = [edit.path for edit in chosen]
        changes.unlocked = readonly.modes(host, chosen)
        try:
            changes.save()
        except OSError as error:
            # The caller can free a new set's copies and retry. Any other commit goes ahead without
            # a journal.
            if error.errno not in FULL or (changes.has_copies and not keep):
                raise
        try:
            readonly.unlock(host, changes.unlocked)
            places = _prepare(host, changes, due, layer)
            refuse([edit.path for edit, found in due if _has_changed(host, edit.path, found)])
        except BaseException:
            _clear(host, changes, chosen)
            readonly.lock(host, changes.unlocked)
            changes.finish([] if keep else changes.edits)
            raise
        try:
            _swap(host, changes, due, places)
        finally:
            readonly.lock(host, changes.unlocked)
        _sync_folders(host, _touched(chosen, places))
    changes.finish(chosen)


def complete(root: str) -> list[Edit]:
    """Finish the commits to `root` that were cut short, and return their edits."""
    cut_short = (summary for summary in reversed(store.summaries(root)) if summary.interrupted)
    return [edit for summary in cut_short for edit in _complete(store.load(summary))]


def _complete(changes: PendingSet) -> list[Edit]:
    journal = set(changes.journal)
    chosen = [edit for edit in changes.edits if edit.path in journal]
    with changes.open_host() as host, _unlocked(host, changes, chosen):
        worktrees.require_same_repository(host, changes.git_folder, chosen)
        refs.require_known_branches(chosen, host, changes.read, changes.heads or {})
        ready = {} if changes.has_copies else _find_prepared(host, changes, chosen)
        _clear(host, changes, [edit for edit in chosen if edit.path not in ready])
        due, clashes = _examine(host, chosen, resuming=True)
        held = set(clashes)
        chosen = [e for e in chosen if held.isdisjoint((e.path, *parents(e.path)))]
        due = [pair for pair in due if held.isdisjoint(parents(pair[0].path))]
        unmade = [pair for pair in due if pair[0].path not in ready]
        if not changes.has_copies and any(_is_file(edit.new) for edit, _ in unmade):
            _clear(host, changes, changes.edits)
            readonly.lock(host, changes.unlocked)
            changes.finish(changes.edits)
            raise SandboxError(
                "an interrupted commit was dropped: the state folder had no room for copies of "
                "its files, and they had not all been written. Nothing else was applied; try again"
            )
        places = ready | _prepare(host, changes, unmade, None)
        _swap(host, changes, due, places)
        _sync_folders(host, _touched(chosen, places))
    changes.finish(chosen if changes.has_copies else changes.edits)
    if clashes:
        name = changes.summary.id
        theirs = (
            f"`ringfence diff {name}`" if changes.has_copies else f"the files .ringfence-{name}-*"
        )
        raise Conflict(
            f"an interrupted commit was completed, except for {naming(clashes)}, edited on the "
            f"host since; see {theirs}. Nothing else was applied"
        )
    return chosen


def abandon(changes: PendingSet) -> None:
    """Remove what an interrupted commit had prepared in the workspace, if that still exists."""
    with (
        contextlib.suppress(SandboxError),
        changes.open_host() as host,
        _unlocked(host, changes, changes.edits),
    ):
        _clear(host, changes, changes.edits)


@contextlib.contextmanager
def _unlocked(host: WorkspaceTree, changes: PendingSet, edits: list[Edit]) -> Iterator[None]:
    """Make the read-only folders writable for a block, wherever an interrupted commit stopped."""
    readonly.lock(host, changes.unlocked)
    earlier, changes.unlocked = changes.unlocked, readonly.modes(host, edits)
    if not changes.unlocked.items() <= earlier.items():
        changes.save()
    try:
        readonly.unlock(host, changes.unlocked)
        yield
    finally:
        readonly.lock(host, changes.unlocked)


def _reader(edits: list[Edit], layer: WorkspaceTree) -> Read:
    data = {edit.path: edit.data for edit in edits if edit.data is not None}
    return lambda path, size: data[path][:size] if path in data else layer.read(path, size)


def refuse(clashes: list[str]) -> None:
    if clashes:
        raise Conflict(
            f"{naming(clashes)} changed on the host too, so nothing was applied; "
            "commit other paths by name, or merge by hand from the diff"
        )


def _examine(host: WorkspaceTree, edits: list[Edit], *, resuming: bool) -> tuple[_Due, list[str]]:
    due: _Due = []
    clashes = []
    by_path = {edit.path: edit for edit in edits}
    for edit in edits:
        path, found = edit.path, host.look(edit.path)
        if host.holds(path, found, edit.new):
            continue
        # A folder and a file can't trade places in one step.
        halfway = resuming and found is None and is_folder(edit.old) != is_folder(edit.new)
        fine = halfway or (not edit.conflict and _is_as_it_was(host, edit, found))
        if fine and edit.new and is_folder(found):
            fine = all(join(path, name) in by_path for name in host.names(path))
        elif fine and edit.new and (parent := next(parents(path))) and parent not in by_path:
            fine = is_folder(host.look(parent))
        if fine:
            due.append((edit, found))
        else:
            clashes.append(path)
    above = {folder for path in clashes for folder in parents(path)}
    clashes += [edit.path for edit, found in due if is_folder(found) and edit.path in above]
    return [pair for pair in due if not (is_folder(pair[1]) and pair[0].path in above)], clashes


def _is_as_it_was(host: WorkspaceTree, edit: Edit, found: FileState | None) -> bool:
    if found and edit.old and edit.old.size and not edit.old.content:
        return found.stamp == edit.old.stamp
    return host.holds(edit.path, found, edit.old)


def _has_changed(host: WorkspaceTree, path: str, found: FileState | None) -> bool:
    now = host.look(path)
    if now is None or found is None or is_folder(found):
        return (now and now.kind) != (found and found.kind)
    return now.stamp != found.stamp


def _prepare(
    host: WorkspaceTree, changes: PendingSet, due: _Due, layer: WorkspaceTree | None
) -> dict[str, str]:
    """Create each new entry under a temporary name, and return its folder by the edit's path.

    That is the nearest existing folder above the path. Every step that can fail for lack of
    space or permission happens here, before anything is replaced.
    """
    places, path = {}, ""
    owners = {False: _owner(host.top), True: _owner(host.folder(GIT * bool(host.git_folder)))}
    try:
        with Batch(len(due)) as batch:
            for edit, _ in due:
                path = edit.path
                place = readonly.place(host, path)
                folder, places[path] = host.folder(place), place
                if not readonly.is_writable(folder):
                    raise PermissionError(errno.EACCES, "its folder is read-only")
                if edit.new:
                    _make(folder, changes, edit, layer, owners[is_in_git(path)], batch)
            if not changes.has_copies:  # No other copy exists, so the names must be durable too.
                for place in set(places.values()):
                    batch.add_folder(".", host.folder(place))
    except OSError as error:
        raise SandboxError(f"could not commit {path!r}: {error.strerror}") from error
    return places


def _owner(folder: int) -> tuple[int, int]:
    found = os.fstat(folder)
    return (found.st_uid, found.st_gid) if os.geteuid() == 0 else (-1, -1)


def _make(
    folder: int,
    changes: PendingSet,
    edit: Edit,
    layer: WorkspaceTree | None,
    owner: tuple[int, int],
    batch: Batch,
) -> None:
    name, entry = _temporary(changes, edit), edit.new
    assert entry
    if entry.kind == LINK:
        os.symlink(entry.content, name, dir_fd=folder)
        os.chown(name, *owner, dir_fd=folder, follow_symlinks=False)
        return
    if entry.kind == FOLDER:
        os.mkdir(name, 0o700, dir_fd=folder)
    flags = os.O_DIRECTORY if entry.kind == FOLDER else os.O_RDWR | os.O_CREAT | os.O_EXCL
    fd = safefs.open_file(name, folder, flags)
    try:
        os.fchown(fd, *owner)
        if entry.kind == FOLDER:
            # The owner always keeps access, and a setgid bit inherited from the parent stays.
            os.fchmod(fd, entry.mode | 0o700 | os.fstat(fd).st_mode & stat.S_ISGID)
        else:
            _fill(fd, changes, edit, entry, layer)
            os.fchmod(fd, entry.mode)
            now = time.time_ns()
            os.utime(fd, ns=(now, min(max(entry.mtime_ns, 0), now)))  # Build tools need this.
        batch.add(fd)
    finally:
        os.close(fd)


def _fill(
    fd: int, changes: PendingSet, edit: Edit, entry: FileState, layer: WorkspaceTree | None
) -> None:
    if edit.data is not None:
        with open(fd, "wb", closefd=False) as file:
            file.write(edit.data)
    elif changes.has_copies:
        with open(changes.blob(edit.path), "rb") as blob:
            if copy(blob.fileno(), fd, entry.size) != entry.size:
                raise OSError(errno.EIO, "its copy in the state folder is damaged")
    else:
        assert layer
        with layer.file(edit.path) as (source, _):
            size = copy(source, fd, entry.size)
        if (size, digest(fd, size, edit.path)) != (entry.size, entry.content):
            raise Vanished(edit.path)


def _find_prepared(host: WorkspaceTree, changes: PendingSet, edits: list[Edit]) -> dict[str, str]:
    """The folder of each new file that is there in full under its temporary name."""
    places = {}
    for edit in edits:
        for folder in parents(edit.path) if _is_file(edit.new) else ():
            if _is_file(host.look(path := join(folder, _temporary(changes, edit)))):
                with host.file(path) as (fd, found):
                    found = found._replace(content=digest(fd, found.size, edit.path))
                if edit.new and found[:4] == edit.new[:4]:
                    places[edit.path] = folder
    return places


def _is_file(entry: FileState | None) -> bool:
    return entry is not None and entry.kind == FILE


def _swap(host: WorkspaceTree, changes: PendingSet, due: _Due, places: dict[str, str]) -> None:
    try:
        for edit, found in reversed(due):
            if found and (edit.new is None or is_folder(found) or is_folder(edit.new)):
                _remove(*host.at(edit.path), found)
        for edit, _ in due:
            if edit.new:
                source = os.dup(host.folder(places[edit.path]))
                try:
                    folder, name = host.at(edit.path)
                    os.rename(_temporary(changes, edit), name, src_dir_fd=source, dst_dir_fd=folder)
                finally:
                    os.close(source)
    except (OSError, Vanished) as error:
        if changes.has_copies:
            _clear(host, changes, [each for each, _ in due])
        why = error.strerror if isinstance(error, OSError) else "its folder is gone"
        raise SandboxError(
            f"the commit stopped at {edit.path!r} ({why}); nothing is lost: mend that, then run "
            f"`ringfence commit {changes.summary.id}`"
        ) from None


def _touched(edits: list[Edit], places: dict[str, str]) -> set[str]:
    return {next(parents(edit.path)) for edit in edits}.union(places.values())


def _sync_folders(host: WorkspaceTree, paths: set[str]) -> None:
    with Batch(len(paths)) as batch:
        for path in sorted(paths):
            with contextlib.suppress(Vanished):  # The commit removed the folder.
                batch.add_folder(".", host.folder(path))


def _remove(folder: int, name: str, found: FileState) -> None:
    try:
        (os.rmdir if found.kind == FOLDER else os.unlink)(name, dir_fd=folder)
    except OSError as error:
        # A folder that the user has since put something in stays.
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
            raise


def _clear(host: WorkspaceTree, changes: PendingSet, edits: list[Edit]) -> None:
    for edit in edits:
        for folder in parents(edit.path) if edit.new else ():
            if found := host.look(path := join(folder, _temporary(changes, edit))):
                _remove(*host.at(path), found)


def _temporary(changes: PendingSet, edit: Edit) -> str:
    return f".ringfence-{changes.summary.id}-{os.path.basename(changes.blob(edit.path))}"
