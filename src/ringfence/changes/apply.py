"""Applies staged edits to the host's folder. After a crash, doing it again completes it.

Every caller holds the workspace's lock in the store.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import time

from ringfence.changes import store
from ringfence.changes.edits import FOLDER, LINK, Edit, Entry, is_folder, join, naming, parents
from ringfence.changes.pending import PendingSet
from ringfence.changes.tree import Tree, Vanished, copy
from ringfence.errors import Conflict, SandboxError

_Due = list[tuple[Edit, Entry | None]]  # each edit that is still to do, and what the host has there


def commit(changes: PendingSet, chosen: list[Edit], *, keep: bool) -> None:
    """Apply all of `chosen`, or none. Unless `keep`, the set goes if nothing was applied."""
    with Tree.of_workspace(changes.summary.workspace) as host:
        due, clashes = _examine(host, chosen, resuming=False)
        refuse(clashes)
        changes.journal = [edit.path for edit in chosen]
        changes.save()
        try:
            places = _prepare(host, changes, due)
            refuse([edit.path for edit, found in due if _has_changed(host, edit.path, found)])
        except BaseException:
            _clear(host, changes, chosen)
            changes.finish([] if keep else changes.edits)
            raise
        _swap(host, changes, due, places)
    changes.finish(chosen)


def complete(root: str) -> list[Edit]:
    """Finish the commits to `root` that were cut short, and return their edits."""
    completed: list[Edit] = []
    for summary in reversed(store.summaries(root)):
        if not summary.interrupted:
            continue
        changes = store.load(summary)
        journal = set(changes.journal)
        chosen = [edit for edit in changes.edits if edit.path in journal]
        with Tree.of_workspace(root) as host:
            _clear(host, changes, chosen)
            due, clashes = _examine(host, chosen, resuming=True)
            held = set(clashes)
            chosen = [e for e in chosen if held.isdisjoint((e.path, *parents(e.path)))]
            due = [pair for pair in due if held.isdisjoint(parents(pair[0].path))]
            _swap(host, changes, due, _prepare(host, changes, due))
        changes.finish(chosen)
        completed += chosen
        if clashes:
            raise Conflict(
                f"an interrupted commit was completed, except for {naming(clashes)}, edited on the "
                f"host since; see `ringfence diff {summary.id}`. Nothing else was applied"
            )
    return completed


def abandon(changes: PendingSet) -> None:
    """Remove what an interrupted commit had prepared in the workspace, if that still exists."""
    with contextlib.suppress(SandboxError), Tree.of_workspace(changes.summary.workspace) as host:
        _clear(host, changes, changes.edits)


def refuse(clashes: list[str]) -> None:
    if clashes:
        raise Conflict(
            f"{naming(clashes)} changed on the host too, so nothing was applied; "
            "commit other paths by name, or merge by hand from the diff"
        )


def _examine(host: Tree, edits: list[Edit], *, resuming: bool) -> tuple[_Due, list[str]]:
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


def _is_as_it_was(host: Tree, edit: Edit, found: Entry | None) -> bool:
    if found and edit.old and edit.old.size and not edit.old.content:
        return found.stamp == edit.old.stamp
    return host.holds(edit.path, found, edit.old)


def _has_changed(host: Tree, path: str, found: Entry | None) -> bool:
    now = host.look(path)
    if now is None or found is None or is_folder(found):
        return (now and now.kind) != (found and found.kind)
    return now.stamp != found.stamp


def _prepare(host: Tree, changes: PendingSet, due: _Due) -> dict[str, str]:
    """Make each new thing under a temporary name, as near its place as can be, and say where.

    All that can run out of space or permission happens here, before anything is replaced.
    """
    places = {}
    top = os.fstat(host.top)
    owner = (top.st_uid, top.st_gid) if os.geteuid() == 0 else (-1, -1)
    for edit, _ in due:
        place = next(path for path in parents(edit.path) if not path or is_folder(host.look(path)))
        folder, places[edit.path] = host.folder(place), place
        try:
            if not os.access(".", os.W_OK | os.X_OK, dir_fd=folder, effective_ids=True):
                raise PermissionError(errno.EACCES, "its folder is read-only")
            if edit.new:
                _make(folder, _temporary(changes, edit), edit.new, changes.blob(edit.path), owner)
        except OSError as error:
            raise SandboxError(f"could not commit {edit.path!r}: {error.strerror}") from None
    return places


def _make(folder: int, name: str, entry: Entry, blob: str, owner: tuple[int, int]) -> None:
    if entry.kind == LINK:
        os.symlink(entry.content, name, dir_fd=folder)
        os.chown(name, *owner, dir_fd=folder, follow_symlinks=False)
        return
    if entry.kind == FOLDER:
        os.mkdir(name, 0o700, dir_fd=folder)
    flags = os.O_DIRECTORY if entry.kind == FOLDER else os.O_WRONLY | os.O_CREAT | os.O_EXCL
    fd = os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=folder)
    try:
        os.fchown(fd, *owner)
        if entry.kind == FOLDER:
            # The owner can always get in. A shared folder hands its setgid bit down.
            os.fchmod(fd, entry.mode | 0o700 | os.fstat(fd).st_mode & stat.S_ISGID)
            return
        with open(blob, "rb") as source:
            if copy(source.fileno(), fd, entry.size) != entry.size:
                raise OSError(errno.EIO, "its copy in the state folder is damaged")
        os.fchmod(fd, entry.mode)
        now = time.time_ns()
        os.utime(fd, ns=(now, min(max(entry.mtime_ns, 0), now)))  # Build tools go by these.
    finally:
        os.close(fd)


def _swap(host: Tree, changes: PendingSet, due: _Due, places: dict[str, str]) -> None:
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
        _clear(host, changes, [each for each, _ in due])
        why = error.strerror if isinstance(error, OSError) else "its folder is gone"
        raise SandboxError(
            f"the commit stopped at {edit.path!r} ({why}); nothing is lost: mend that, then run "
            f"`ringfence commit {changes.summary.id}`"
        ) from None


def _remove(folder: int, name: str, found: Entry) -> None:
    try:
        (os.rmdir if found.kind == FOLDER else os.unlink)(name, dir_fd=folder)
    except OSError as error:
        # A folder that the user has since put something in stays.
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
            raise


def _clear(host: Tree, changes: PendingSet, edits: list[Edit]) -> None:
    for edit in edits:
        for folder in parents(edit.path) if edit.new else ():
            if found := host.look(path := join(folder, _temporary(changes, edit))):
                _remove(*host.at(path), found)


def _temporary(changes: PendingSet, edit: Edit) -> str:
    return f".ringfence-{changes.summary.id}-{os.path.basename(changes.blob(edit.path))}"
