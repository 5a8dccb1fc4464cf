"""Keeps a commit from destroying history in the host's repositories, or clashing with `git gc`.

An object's name is the hash of its contents, so the host's objects and the sandbox's can always
stand side by side. `spare` lets new objects through, and lets no old one be removed or replaced.

`git gc`, which git also runs unasked, packs objects and refs, removes their emptied folders and
rewrites the reflogs. Each looks like an edit of the user's, though the repository means the same
as before. `reconcile_with_gc` clears those false conflicts.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile

from ringfence.safefs.tree import FILE, FOLDER, LINK, FileState, Unreadable, join
from ringfence.workspace import refs
from ringfence.workspace.edits import Edit, hold, is_folder, parents
from ringfence.workspace.repositories import Read, Repositories, ask_git, contents
from ringfence.workspace.tree import WorkspaceTree, rewrite

_STORES = re.compile(r"(?:lfs/|annex/)?objects(?:/|\Z)")
# Caches that git trusts over the objects. The host's stay valid, since no object is removed.
_CACHES = re.compile(r"objects/(?:info/commit-graph|pack/multi-pack-index)")
_ALTERNATES = ("objects/info/alternates", "objects/info/http-alternates")
_OBJECT_ID = re.compile(rb"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_MAX_SHALLOW = 1 << 20
_MAX_PACK_INDEX = 256 << 20
_MAX_LOG = 64 << 20
_OBJECT = re.compile(r"objects/(?:[0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[0-9a-f]+\.\w+)")
_LOG = re.compile(r"(?:worktrees/[^/]+/)?logs/HEAD|logs/refs/(?:heads|remotes)/.+")
_PRUNED = ("objects/", "refs/", "logs/refs/")


def spare(
    edits: list[Edit], host: WorkspaceTree, read_new: Read, *, rewrites: bool = True
) -> list[Edit]:
    """`edits` without those that erase objects, and with those that could do so later protected.

    Unless `rewrites`, an edit that is safe only with other contents is protected instead.
    """
    dropped: set[str] = set()
    held: set[str] = set()
    for folder, found in Repositories(host).group(edits).items():
        for name, edit in found.items():
            if _stays(name.lower(), edit, host):
                dropped.add(edit.path)
            elif _is_held(name.lower(), edit):
                held.add(edit.path)
        if is_removal(found):
            inside = join(folder, "")
            held.update(e.path for e in edits if e.path.startswith(inside) and not e.new)
        elif shallow := found.get("shallow"):
            before = contents(shallow.path, host.look(shallow.path), host.read, _MAX_SHALLOW)
            after = contents(shallow.path, shallow.new, read_new, _MAX_SHALLOW)
            merged = _Shallow(folder, found, host, read_new).merge(before, after)
            if merged is None or is_folder(shallow.new) or (merged != after and not rewrites):
                held.add(shallow.path)
            elif merged == before:
                dropped.add(shallow.path)
            elif shallow.new and rewrites:  # Fix the bytes, whatever the sandbox writes next.
                rewrite(shallow, merged)
            elif merged != after:
                held.add(shallow.path)
    if not dropped and not held:
        return edits
    hold(edits, dropped | held)
    # Nothing can go into a folder that was to take the place of a file which stays.
    blocked = {e.path for e in edits if e.path in dropped and is_folder(e.new)}
    return [
        edit
        for edit in edits
        if edit.path not in dropped and (not blocked or blocked.isdisjoint(parents(edit.path)))
    ]


def is_removal(found: dict[str, Edit]) -> bool:
    """Whether these edits to one git folder leave something that git takes for no repository."""
    head = found.get("HEAD")
    return bool(head and head.old and (head.new is None or is_folder(head.new)))


def _stays(name: str, edit: Edit, host: WorkspaceTree) -> bool:
    """Whether the host keeps what it has at `name` in its git folder, whatever the sandbox did."""
    if name in ("refs", "lfs", "annex"):
        return edit.old is not None
    if not _STORES.match(name) or name == "objects/info/packs":
        return False
    if name in _ALTERNATES:
        return edit.new is None
    if edit.old or _CACHES.match(name):
        return True
    # A bitmap or reverse index for one of the host's packs could misstate what it holds.
    stem = edit.path.rpartition(".")[0]
    return name.startswith("objects/pack/") and all(
        host.look(f"{stem}.{suffix}") for suffix in ("pack", "idx")
    )


def _is_held(name: str, edit: Edit) -> bool:
    if name in _ALTERNATES:
        return edit.old is not None
    if name == "info/grafts":  # The host's next `git gc` would prune what a graft cuts off.
        return True
    # Through a link, git would read refs or objects that no review has seen.
    return bool(edit.new and edit.new.kind == LINK and not name.startswith("annex/"))


class _Shallow:
    """Merges two versions of `shallow`, the list of commits whose parents a repository lacks."""

    def __init__(
        self, folder: str, found: dict[str, Edit], host: WorkspaceTree, read_new: Read
    ) -> None:
        self._folder, self._found = folder, found
        self._host, self._read_new = host, read_new

    def merge(self, before: bytes | None, after: bytes | None) -> bytes | None:
        """A list that cuts off no commit of the host's, and leaves none without its parents."""
        if before is None or after is None:
            return None
        old, new = set(before.splitlines()), set(after.splitlines())
        if not all(map(_OBJECT_ID.fullmatch, old | new)):
            return None
        if (commits := self._on_host(old ^ new)) is None:
            return None
        wanted = {parent for each in commits.values() for parent in each}
        if (present := self._on_host(wanted)) is None:
            return None
        absent = wanted.difference(present)
        missing = self._not_arriving(absent)
        merged = old & new
        merged.update(c for c in new - old if c not in commits or absent.intersection(commits[c]))
        merged.update(c for c in old - new if missing.intersection(commits.get(c, ())))
        if merged in (old, new):
            return before if merged == old else after
        return b"".join(name + b"\n" for name in sorted(merged))

    def _on_host(self, names: set[bytes]) -> dict[bytes, list[bytes]] | None:
        """The parents of each of these commits that the host has, or None if git can't say."""
        if not names:
            return {}
        objects = self._host.real(join(self._folder, "objects"))
        # Git runs in a new, empty repository, so the workspace's settings and hooks have no effect.
        with tempfile.TemporaryDirectory() as empty:
            os.mkdir(f"{empty}/refs")
            hashes = "sha256" if len(min(names)) == 64 else "sha1"
            settings = f"[core]\nrepositoryformatversion=1\n[extensions]\nobjectformat={hashes}\n"
            for name, text in (("HEAD", "ref: refs/heads/main\n"), ("config", settings)):
                with open(f"{empty}/{name}", "w") as file:
                    file.write(text)
            env = {"GIT_DIR": empty, "GIT_OBJECT_DIRECTORY": objects, "GIT_CONFIG_NOSYSTEM": "1"}
            walk = ["rev-list", "--no-walk", "--parents", "--ignore-missing", "--stdin"]
            listed = ask_git(self._host.root, walk, env, stdin=b"\n".join(names) + b"\n")
        if listed is None:
            return None
        return {line[0]: line[1:] for line in map(bytes.split, listed.splitlines())}

    def _not_arriving(self, names: set[bytes]) -> set[bytes]:
        """Those of `names` that are among none of the sandbox's new objects."""
        found = self._found
        left = {n for n in names if f"objects/{n[:2].decode()}/{n[2:].decode()}" not in found}
        for name, edit in found.items():
            is_index = name.startswith("objects/pack/") and name.endswith(".idx")
            if left and is_index and edit.new and edit.new.kind == FILE:
                index = contents(edit.path, edit.new, self._read_new, _MAX_PACK_INDEX) or b""
                left = {each for each in left if bytes.fromhex(each.decode()) not in index}
        return left


def reconcile_with_gc(edits: list[Edit], host: WorkspaceTree, read_new: Read) -> list[Edit]:
    """Rebase `edits` on the host's repositories as they are after packing, if that loses
    nothing.
    """
    paths, remade = {edit.path for edit in edits}, {}
    for folder, found in Repositories(host).group(edits).items():
        repository = _CollectedRepository(folder, found, host, read_new)
        for name, edit in found.items():
            with contextlib.suppress(Unreadable):
                if edit.new and edit.new.kind == FILE:
                    repository.update(name, edit)
                if edit.new and not edit.conflict and not edit.protected:
                    for path in repository.pruned_above(name, paths):
                        remade[path] = Edit(path, None, FileState(FOLDER, 0o755), implied=True)
    # A folder comes before what is in it.
    return sorted([*edits, *remade.values()], key=lambda e: e.path.split("/")) if remade else edits


class _CollectedRepository:
    def __init__(
        self, folder: str, found: dict[str, Edit], host: WorkspaceTree, read_new: Read
    ) -> None:
        self._folder, self._found = folder, found
        self._host, self._read_new = host, read_new
        self._refs = refs.Side(folder, host)

    def update(self, name: str, edit: Edit) -> None:
        """Make `edit` start from what the host has now, if only packing has changed that."""
        now = self._host.look(edit.path)
        if not edit.conflict and (now and now.stamp) == (edit.old and edit.old.stamp):
            return
        if _LOG.fullmatch(name):
            is_safe = self._continued_log(name) is not None
        elif now is None and name.startswith("refs/"):
            is_safe = self._was_packed(name, edit)
        else:
            is_safe = now is None and bool(_OBJECT.fullmatch(name))
        if is_safe:
            edit.old, edit.conflict = now and self._host.identify(edit.path, now), False

    def pruned_above(self, name: str, edited: set[str]) -> list[str]:
        above = (join(self._folder, each) for each in parents(name) if each.startswith(_PRUNED))
        return [path for path in above if path not in edited and not self._host.look(path)]

    def _was_packed(self, name: str, edit: Edit) -> bool:
        """Whether the host's packed ref has a value that the sandbox started from."""
        if not (value := self._refs.packed().get(name)):
            return False
        if edit.old and edit.old.content and not edit.conflict:
            return edit.old.content == hashlib.sha256(f"{value}\n".encode()).hexdigest()
        log = _LOG.fullmatch(f"logs/{name}") and self._continued_log(f"logs/{name}")
        return log[-1].split(b" ")[1:2] == [value.encode()] if log else False

    def _continued_log(self, name: str) -> list[bytes] | None:
        """The lines of the host's reflog, if the sandbox's has them all."""
        edit = self._found.get(name)
        if not edit or not (now := self._host.look(edit.path)) or now.kind != FILE:
            return None
        ours = contents(edit.path, now, self._host.read, _MAX_LOG)
        theirs = edit.data or contents(edit.path, edit.new, self._read_new, _MAX_LOG)
        if ours is None or theirs is None:
            return None
        lines = ours.splitlines()
        return lines if set(lines) <= set(theirs.splitlines()) else None
