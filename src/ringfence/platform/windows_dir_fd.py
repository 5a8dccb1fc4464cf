"""The `os` module with `dir_fd`, for Windows. No call here follows a link in its last name.

A folder is opened without sharing deletion, so until it is closed neither it nor one above it can
be moved or replaced. That makes its path as good as its descriptor.
"""

import ctypes
import errno
import os as _os
import re
import stat
import sys
from ctypes import wintypes
from types import SimpleNamespace
from typing import Any

from ringfence.platform.portable import LINK_TAG, is_link, slashed

assert sys.platform == "win32"

import msvcrt  # noqa: E402

from ringfence.platform.windows import kernel32  # noqa: E402

O_DIRECTORY = 1 << 24
O_NOFOLLOW, O_NONBLOCK, O_NOCTTY = 1 << 25, 0, 0
SEEK_HOLE, ST_RDONLY = _os.SEEK_END, 1

# A separator, a stream, a wildcard, what other programs would trim, or what they take for a device.
_UNFIT = re.compile(r'[\0-\x1f\\/:*?"<>|]|[. ]\Z|\A(con|prn|aux|nul|com\d|lpt\d)\Z', re.IGNORECASE)
_READ, _WRITE, _WRITE_TIMES = 0x80000000, 0x40000000, 0x100
_SHARE_CONTENT, _SHARE_ALL = 3, 7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_FOLDERS_AND_LINKS_TOO = 0x02200000
_LONGEST_PATH = 32768
_UNIX_EPOCH = 116444736000000000  # in Windows's steps of 100 ns
_FIELDS = "st_dev st_ino st_nlink st_size st_mtime st_atime_ns st_mtime_ns st_ctime_ns".split()


def __getattr__(name: str) -> Any:
    return getattr(_os, name)


def __dir__() -> list[str]:
    return [*dir(_os), *globals()]


def path_of(fd: int) -> str:
    text, handle = ctypes.create_unicode_buffer(_LONGEST_PATH), msvcrt.get_osfhandle(fd)
    size = kernel32().GetFinalPathNameByHandleW(wintypes.HANDLE(handle), text, _LONGEST_PATH, 0)
    if not 0 < size < _LONGEST_PATH:
        raise ctypes.WinError(ctypes.get_last_error())
    return text.value


def _path(name: str, folder: int | None) -> str:
    if folder is None:
        return name
    if name == ".":
        return path_of(folder)
    if _UNFIT.search(name):
        raise OSError(errno.EINVAL, "No file on Windows can have this name", name)
    return f"{path_of(folder)}\\{name}"


def _open(path: str, access: int, sharing: int, creation: int) -> int:
    handle = kernel32().CreateFileW(
        path, wintypes.DWORD(access), sharing, None, creation, _FOLDERS_AND_LINKS_TOO, None
    )
    if handle == wintypes.HANDLE(-1).value:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, _os.O_NOINHERIT)


def open(name: str, flags: int, mode: int = 0, *, dir_fd: int | None = None) -> int:
    path, writes = _path(name, dir_fd), bool(flags & (_os.O_WRONLY | _os.O_RDWR))
    if writes and _os.path.isdir(path):
        raise OSError(errno.EISDIR, "")
    creation = _CREATE_NEW if flags & _os.O_EXCL else _OPEN_ALWAYS
    fd = _open(
        path,
        _READ | _WRITE * writes,
        _SHARE_CONTENT if flags & O_DIRECTORY else _SHARE_ALL,
        creation if flags & _os.O_CREAT else _OPEN_EXISTING,
    )
    try:
        if _is_link(fd):
            raise OSError(errno.EPERM, "")
        if flags & O_DIRECTORY and not stat.S_ISDIR(_os.fstat(fd).st_mode):
            raise OSError(errno.ENOTDIR, "")
        if flags & _os.O_TRUNC:
            _os.ftruncate(fd, 0)
    except BaseException:
        _os.close(fd)
        raise
    return fd


def _is_link(fd: int) -> bool:
    """`fstat` leaves out the tag that tells."""
    facts, tag_class = (wintypes.DWORD * 2)(), 9
    if not _os.fstat(fd).st_file_attributes & stat.FILE_ATTRIBUTE_REPARSE_POINT:
        return False
    handle = wintypes.HANDLE(msvcrt.get_osfhandle(fd))
    known = kernel32().GetFileInformationByHandleEx(handle, tag_class, facts, ctypes.sizeof(facts))
    return not known or bool(facts[1] & LINK_TAG)


def _described(found: _os.stat_result) -> Any:
    return SimpleNamespace(
        **{name: getattr(found, name) for name in _FIELDS},
        st_mode=stat.S_IFLNK | 0o777 if is_link(found) else found.st_mode,
        st_blocks=-(-found.st_size // 512),
    )


def fstat(fd: int) -> Any:
    return _described(_os.fstat(fd))


def lstat(name: str, *, dir_fd: int) -> Any:
    return _described(_os.lstat(_path(name, dir_fd)))


def access(name: str, mode: int, *, dir_fd: int, follow_symlinks: bool) -> bool:
    return _os.access(_path(name, dir_fd), mode)


def readlink(name: str, *, dir_fd: int) -> str:
    try:
        text = slashed(_os.readlink(_path(name, dir_fd)))
    except ValueError:  # It is another kind of reparse point.
        raise OSError(errno.EINVAL, "") from None
    return f"/{text}" if text[1:2] == ":" else text


def scandir(fd: int) -> Any:
    return _os.scandir(path_of(fd))


def pread(fd: int, size: int, offset: int) -> bytes:
    _os.lseek(fd, offset, _os.SEEK_SET)
    return _os.read(fd, size)


def mkdir(name: str, mode: int, *, dir_fd: int) -> None:
    _os.mkdir(_path(name, dir_fd))


def rmdir(name: str, *, dir_fd: int) -> None:
    _os.rmdir(_path(name, dir_fd))


def unlink(name: str, *, dir_fd: int) -> None:
    _os.unlink(_path(name, dir_fd))


def rename(old: str, new: str, *, src_dir_fd: int, dst_dir_fd: int) -> None:
    _os.replace(_path(old, src_dir_fd), _path(new, dst_dir_fd))


def utime(name: str, *, ns: tuple[int, int], dir_fd: int, follow_symlinks: bool) -> None:
    fd = _open(_path(name, dir_fd), _WRITE_TIMES, _SHARE_ALL, _OPEN_EXISTING)
    try:
        times = (ctypes.byref(ctypes.c_int64(each // 100 + _UNIX_EPOCH)) for each in ns)
        if not kernel32().SetFileTime(wintypes.HANDLE(msvcrt.get_osfhandle(fd)), None, *times):
            raise ctypes.WinError(ctypes.get_last_error())
    finally:
        _os.close(fd)


def chmod(*_: object, **__: object) -> None:
    """Neither Windows nor WASI has modes."""


def symlink(*_: object, **__: object) -> None:
    """Making a link takes a privilege, and there are no FIFOs."""
    raise OSError(errno.EPERM, "")


fchmod, mkfifo = chmod, symlink
