"""Copies the workspace for a back end that has no overlay, without its secrets.

`safefs.copying` does the copying. This module adds the rules for credentials and git's files.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Container, Iterable, Mapping
from typing import NamedTuple

from ringfence import credential_names, safefs
from ringfence.errors import PolicyError, SandboxError
from ringfence.git.shown import ShownFile
from ringfence.policy import format_size
from ringfence.safefs.copying import Manifest as Manifest
from ringfence.safefs.copying import Stamp, Substitutions, TooLarge, TreeCopier

COPY_LESS = "name a smaller folder, or `hide` what is not needed"
OTHER_WAYS = 'name a smaller folder, `hide` what is not needed, or use workspace_mode="write"'


class Replica(NamedTuple):
    """A whole copy of a workspace. Whoever gets it closes `fd`."""

    fd: int
    manifest: Manifest
    git_files: tuple[ShownFile, ...] = ()

    def stand_ins(self) -> list[str]:
        """The relative paths that aren't copies of the host's."""
        return [
            os.path.join(folder, name)
            for folder, stamps in self.manifest.items()
            for name, stamp in stamps.items()
            if stamp is None
        ]


class Copier:
    """Each path here is a real one on the host.

    Those in `omitted` get an empty stand-in, or git would take them to be deleted. In place of the
    keys of `links` come links, and the files in `texts` get that content. `advice` ends an error.
    `git_files` take the place of the host's, and count as copies. `is_secret` judges what is named
    like a credential, since the user may have made it after `omitted` was worked out.
    """

    def __init__(
        self,
        omitted: Container[str],
        links: Mapping[str, str],
        texts: Mapping[str, str],
        owner: tuple[int, int] | None,
        advice: str,
        git_files: Iterable[ShownFile] = (),
        is_secret: Callable[[str], bool] = lambda path: False,
    ) -> None:
        contents = {file.path: file.data for file in git_files}
        substitutions = Substitutions(
            omitted, links, texts, contents, credential_names.candidates, is_secret
        )
        self._copier = TreeCopier(substitutions, owner)
        self._advice = advice
        self.links_out = self._copier.links_out

    def copy(self, source: str, target: str) -> Manifest:
        """Make the new folder `target` equal to `source`."""
        try:
            return self._copier.copy(source, target)
        except TooLarge as error:
            limit = f"{error.limit:,} {error.unit}"
            if error.unit == "bytes":
                limit = format_size(error.limit)
            raise PolicyError(
                f"workspace: this back end works on a copy, and {source!r} has more than {limit}; "
                f"{self._advice}"
            ) from None
        except OSError as error:
            fix = "make room in the state folder, or set XDG_STATE_HOME"
            raise SandboxError(
                f"workspace: this back end works on a copy, and could not copy {self._copier.at!r} "
                f"({error.strerror}); {fix if error.errno == errno.ENOSPC else self._advice}"
            ) from None

    def refresh_index(self, checkout: tuple[str, str], copy: str) -> Stamp | None:
        """Make the index at `copy` vouch for the copied files, and return its new stamp.

        `checkout` is the host's folder and its copy. Git would take each file to be changed, and
        some commands, such as `sparse-checkout`, don't look again.
        """
        from ringfence.git import index

        tops = [os.fsencode(f"{top}/") for top in checkout]

        def look(name: bytes) -> tuple[os.stat_result, os.stat_result] | None:
            try:
                return (
                    None if b"../" in name else (os.lstat(tops[0] + name), os.lstat(tops[1] + name))
                )
            except OSError:
                return None

        with (
            contextlib.suppress(OSError, ValueError),
            safefs.Closing(safefs.open_file(copy, flags=os.O_RDWR)) as fd,
        ):
            found = os.fstat(fd)
            data = index.restat(os.pread(fd, min(found.st_size, index.MAX_SIZE + 1), 0), look)
            with open(fd, "wb", closefd=False) as file:
                file.write(data)
            return self._copier.finish(fd, found)
        return None

    def settle(self, folder: str) -> int:
        """See `TreeCopier.settle`."""
        return self._copier.settle(folder)
