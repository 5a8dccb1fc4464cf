"""Carries pip's installs through a save and a restore. Runs in the sandbox, on Python 3.9+.

A snapshot holds only the workspace, and packages are installed outside it. They are therefore
packed into an archive in the workspace before a save, and unpacked after a restore.
"""

import contextlib
import csv
import os
import site
import sys

ARCHIVE = ".ringfence-installs.tar.gz"
_INFO = ".dist-info"


def pack(archive: str, since: int) -> None:
    """Pack each distribution that was installed after `since`."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    found = [info for folder in folders for info in _installed(folder)]
    if new := [info for info in found if os.lstat(info).st_ctime_ns >= since]:
        import tarfile

        with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
            for path in (path for info in new for path in _files(info)):
                if os.path.lexists(path) and not path.endswith(".pyc"):
                    tar.add(path, recursive=False)


def unpack(archive: str) -> None:
    import shutil
    import tarfile

    with tarfile.open(archive) as tar:
        for info in {f"/{os.path.dirname(name)}" for name in tar.getnames()}:
            # The new sandbox has the host's version of an upgraded package, so remove that.
            for other in _installed(os.path.dirname(info)) if info.endswith(_INFO) else ():
                if _project(other) == _project(info):
                    for path in _files(other):
                        with contextlib.suppress(OSError):
                            os.unlink(path)
                    shutil.rmtree(other, ignore_errors=True)
        # The sandbox wrote the archive, and this runs inside it.
        tar.extraction_filter = lambda member, path: member
        tar.extractall("/")
    os.unlink(archive)


def _installed(folder: str) -> "list[str]":
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return [f"{folder}/{name}" for name in names if name.endswith(_INFO)]


def _project(info: str) -> str:
    return os.path.basename(info).partition("-")[0].lower().replace(".", "_")


def _files(info: str) -> "list[str]":
    try:
        with open(f"{info}/RECORD", encoding="utf-8", newline="") as record:
            return [os.path.normpath(f"{info}/../{row[0]}") for row in csv.reader(record) if row]
    except FileNotFoundError:
        return []


if __name__ == "__main__":
    action, path, since = sys.stdin.read().split("\0")
    pack(path, int(since)) if action == "pack" else unpack(path)
