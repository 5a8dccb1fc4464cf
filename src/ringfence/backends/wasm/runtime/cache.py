"""Folders of compiled code. Loading one runs it natively, so each is checked before it is used."""

import contextlib
import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator

from ringfence.backends.wasm.runtime.terms import BuildError
from ringfence.platform import files

_SEAL = "seal-1.json"
_PARTIAL = "partial-"


class Cache:
    """The cache entries of one kind. Past the size limit, the least recently used are dropped."""

    def __init__(self, folder: str, kind: str, max_size: int) -> None:
        self._parent, self._folder, self._max_size = folder, os.path.join(folder, kind), max_size

    def find(self, key: str) -> str | None:
        """The entry's folder, if it is whole and this user's."""
        self._open()
        entry = os.path.join(self._folder, key)
        try:
            if not files.is_private(entry):
                return None
            with open(os.path.join(entry, _SEAL), "rb") as file:
                seal = json.load(file)
            # Reading it all is slow, and needless while no file has been touched.
            if seal["stamp"] != _stamp(entry):
                if seal["digest"] != _digest(entry):
                    return None
                _seal(entry, seal["digest"])
            os.utime(entry)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return entry

    def get(self, key: str, fill: Callable[[str], None]) -> str:
        """The entry's folder. If need be, `fill` is given an empty one to make it in."""
        if found := self.find(key):
            return found
        entry = os.path.join(self._folder, key)
        try:
            with files.locked(os.path.join(self._folder, "lock")):
                if found := self.find(key):
                    return found
                self.drop(key)
                partial = tempfile.mkdtemp(prefix=_PARTIAL, dir=self._folder)
                try:
                    fill(partial)
                    _seal(partial, _digest(partial))
                    os.rename(partial, entry)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
                self._prune(entry)
        except OSError as error:
            raise BuildError(
                f"can't keep compiled code in {self._folder} ({error}); "
                "make room there, or set XDG_STATE_HOME to another folder"
            ) from error
        return entry

    def drop(self, key: str) -> None:
        entry = os.path.join(self._folder, key)
        if os.path.islink(entry) or os.path.isfile(entry):
            os.unlink(entry)
        elif os.path.exists(entry):  # Moving works even where its content is another's.
            gone = os.path.join(self._folder, _PARTIAL + os.urandom(8).hex())
            os.rename(entry, gone)
            shutil.rmtree(gone, ignore_errors=True)

    def _open(self) -> None:
        for folder in (self._parent, self._folder):
            try:
                os.makedirs(folder, 0o700, exist_ok=True)
            except OSError as error:
                raise BuildError(f"can't make {folder} ({error}); set XDG_STATE_HOME") from error
            if not files.is_private(folder):
                raise BuildError(
                    f"{folder} is a link, is another user's or can be written by others, "
                    "so the compiled code in it can't be trusted; remove it"
                )

    def _prune(self, newest: str) -> None:
        entries = [each for each in os.scandir(self._folder) if each.is_dir(follow_symlinks=False)]
        used = 0
        for each in sorted(entries, key=lambda each: -each.stat().st_mtime_ns):
            with contextlib.suppress(OSError):
                # A partial entry whose maker died, since this process holds the lock.
                if each.name.startswith(_PARTIAL):
                    shutil.rmtree(each.path)
                    continue
                used += sum(found.st_size for _, found in _files(each.path))
                if used > self._max_size and each.path != newest:
                    self.drop(each.name)


def _files(folder: str, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    for each in sorted(os.scandir(folder), key=lambda each: each.name):
        found = each.stat(follow_symlinks=False)
        if not files.is_ours(found) or stat.S_IFMT(found.st_mode) not in (
            stat.S_IFDIR,
            stat.S_IFREG,
        ):
            raise PermissionError(f"{each.path} is not a plain file of this user's")
        if stat.S_ISDIR(found.st_mode):
            yield from _files(each.path, f"{prefix}{each.name}/")
        elif prefix or not each.name.startswith(_SEAL):
            yield prefix + each.name, found


def _stamp(entry: str) -> str:
    facts = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in _files(entry)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _digest(entry: str) -> str:
    whole = hashlib.sha256()
    for name, _ in _files(entry):
        with open(os.path.join(entry, name), "rb") as file:
            whole.update(os.fsencode(name) + b"\0" + hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


def _seal(entry: str, digest: str) -> None:
    fd, draft = tempfile.mkstemp(prefix=_SEAL, dir=entry)
    with open(fd, "w", encoding="utf-8") as file:
        json.dump({"digest": digest, "stamp": _stamp(entry)}, file)
    os.replace(draft, os.path.join(entry, _SEAL))
