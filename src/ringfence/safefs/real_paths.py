"""Opens and lists files on the host by their real paths, and fails at a link in any part of one.

A real path has no link in it, so one that is met was swapped in since, as a sandbox can do to a
folder that was just listed. No descriptor is kept between calls, so a search may go in any order,
and as deep as PATH_MAX. Windows has no descriptors for folders, and guards only a file's own name.
"""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator

from ringfence import safefs
from ringfence.platform import portable

_PATH_MAX = 4096


def lstat(path: str) -> os.stat_result:
    with _in_parent(path) as (parent, name):
        return os.lstat(name, dir_fd=parent)


def readlink(path: str) -> str:
    with _in_parent(path) as (parent, name):
        return os.readlink(name, dir_fd=parent)


def open_file(path: str) -> int:
    """For reading. As with `safefs.open_file`, the result may not be a regular file."""
    with _in_parent(path) as (parent, name):
        return portable.open_unfollowed(path) if parent is None else safefs.open_file(name, parent)


@contextlib.contextmanager
def scandir(path: str) -> Iterator[Iterator[os.DirEntry[str]]]:
    """The entries serve only within the `with` block, and their `path` not at all."""
    with contextlib.ExitStack() as stack:
        folder: int | str = path
        with _in_parent(path) as (parent, name):
            if parent is not None:
                folder = stack.enter_context(safefs.Closing(safefs.open_folder(name, parent)))
        yield stack.enter_context(os.scandir(folder))


@contextlib.contextmanager
def _in_parent(path: str) -> Iterator[tuple[int | None, str]]:
    """The parent's descriptor and the last name. An `OSError` in the block names all of `path`."""
    if portable.WINDOWS:
        yield None, path
        return
    try:
        if len(os.fsencode(path)) >= _PATH_MAX:
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
        folder, name = os.path.split(path)
        with _locate(folder) as parent:
            yield parent, name or "."
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def _locate(folder: str) -> safefs.Closing:
    if sys.platform == "linux":  # One call at any depth, so a deep tree can't slow a search.
        from ringfence.linux import calls

        try:
            return safefs.Closing(calls.locate(calls.AT_FDCWD, folder))
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.EPERM):  # An old kernel, or a container.
                raise
    with safefs.Closing(safefs.open_folder("/", locate=True)) as root:
        return safefs.folder_at(root, folder, locate=True)
