"""Hides the credentials that the host makes or moves in a project while a sandbox is open.

The supervisor makes each of the sandbox's own files there. So one that is named like a credential,
wasn't shown at the start and wasn't made since by a program, is the user's.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator

from ringfence import credential_names
from ringfence.guest.supervisor.call import Call, failure
from ringfence.guest.supervisor.view import below, upwards

MAX_SHOWN = 65536  # the oldest then counts as the host's
MAX_SEARCHED = 1_000_000  # entries of a folder that is moved


class NewCredentials:
    def __init__(self, project: bytes, overlay: bytes | None, shown: list[bytes]) -> None:
        """`overlay` is a part of `project` that programs change without the supervisor."""
        self._project, self._overlay = project, overlay
        self._shown = dict.fromkeys(shown)

    def hides(self, path: bytes) -> bool:
        path = path.removesuffix(b" (deleted)")
        if not credential_names.candidates(os.fsdecode(path[len(self._project) :]).split("/")):
            return False
        return any(self._is_named_so(each) and self._is_hosts(each) for each in upwards(path))

    def add(self, path: bytes) -> None:
        """A program is about to make `path`."""
        if self._is_named_so(path):
            self._shown[path] = None
            if len(self._shown) > MAX_SHOWN:
                del self._shown[next(iter(self._shown))]

    def forget(self, path: bytes) -> None:
        """A program has removed `path` or moved it away, so whatever comes there is new."""
        for each in [each for each in self._shown if below(each, path)]:
            if not os.path.lexists(each):
                del self._shown[each]

    def move(self, call: Call, old: bytes, new: bytes) -> None:
        """A program is about to move `old`, which may hold the user's credentials or its own."""
        is_folder = os.path.isdir(old) and not os.path.islink(old)
        if not (is_folder and (self._is_searched(old) or self._is_searched(new))):
            return
        arrivals = []
        for path in _candidates(old):
            if self._is_named_so(path) and self._is_hosts(path):
                call.note = b"H" + path
                raise failure(errno.EBUSY)
            arrivals.append(new + path[len(old) :])
        for path in arrivals:
            if not os.path.lexists(path):
                self.add(path)

    def _is_in_project(self, path: bytes) -> bool:
        is_apart = self._overlay and below(path, self._overlay)
        return path != self._project and below(path, self._project) and not is_apart

    def _is_searched(self, folder: bytes) -> bool:
        return self._is_named_so(folder + b"/.env")

    def _is_named_so(self, path: bytes) -> bool:
        relative = os.fsdecode(path[len(self._project) + 1 :])
        return self._is_in_project(path) and credential_names.is_credential(relative)

    def _is_hosts(self, path: bytes) -> bool:
        try:
            mode = 0 if path in self._shown else os.lstat(path).st_mode
        except OSError:
            return False
        # A folder with the name of a file of variables is mostly a virtual environment.
        is_venv = credential_names.is_variables_file(os.fsdecode(os.path.basename(path)))
        return stat.S_ISREG(mode) or (stat.S_ISDIR(mode) and not is_venv)


def _candidates(top: bytes) -> Iterator[bytes]:
    """What may be a credential beneath `top`. If that is unknown, `mv` has to copy the folder."""
    pending, count = [os.fsdecode(top)], 0
    while pending:
        try:
            with os.scandir(folder := pending.pop()) as scan:
                is_folder = {entry.name: entry.is_dir(follow_symlinks=False) for entry in scan}
        except OSError:
            raise failure(errno.EXDEV) from None
        if (count := count + len(is_folder)) > MAX_SEARCHED:
            raise failure(errno.EXDEV)
        pending += (f"{folder}/{name}" for name in is_folder if is_folder[name])
        for name in credential_names.candidates(is_folder):
            yield os.fsencode(f"{folder}/{name}")
