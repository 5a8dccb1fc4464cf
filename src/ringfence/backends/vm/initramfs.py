"""Builds a machine's first root: the kernel's modules, and as much of Python as the guest takes.

With those in memory, the guest starts before any of the host's folders is mounted. So one snapshot
serves every policy, and a root with no Python of its own needs none.
"""

from __future__ import annotations

import marshal
import os
import shutil
import stat
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ringfence.backends import launching
from ringfence.backends.vm import early, store
from ringfence.backends.vm.kernels import Kernel
from ringfence.errors import SandboxError
from ringfence.guest import wire
from ringfence.plan.access import trace

_LISTING_TIME = 120
_LEAST_STACK = 1 << 20
_DEVICES = {"/dev/console": (5, 1), "/dev/null": (1, 3), "/dev/urandom": (1, 9)}

_listed: dict[object, tuple[list[str], str]] = {}


class _Member(NamedTuple):
    mode: int
    data: bytes = b""
    mtime: int = 0  # Python's bytecode goes by it.
    device: tuple[int, int] = (0, 0)


class Boot(NamedTuple):
    """All that shapes a machine's first root."""

    kernel: Kernel
    modules: Sequence[str]
    python: str
    env: dict[str, str]
    stack: int | None

    def folder(self) -> str:
        """The store's folder with `vmlinuz` and `initrd`. It is rebuilt if a source has changed."""
        paths, stamps = self._inventory()
        return store.obtain("boot", store.digest(self, stamps), lambda top: self._fill(top, paths))

    def arguments(self) -> str:
        """For the kernel's command line, which /init gets as its environment."""
        # With no /proc yet, the loader can't tell where the program is.
        origin = os.path.dirname(os.path.realpath(self.python))
        return f'quiet panic=-1 LD_ORIGIN_PATH="{origin}"'

    def _inventory(self) -> tuple[list[str], str]:
        key = self.python, self.env["HOME"]
        if (known := _listed.get(key)) and known[1] == _stamps(known[0]):
            return known
        try:
            done = subprocess.run(
                [self.python, launching.script(), "backends.vm.inventory"],
                env=self.env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_LISTING_TIME,
            )
            paths = marshal.loads(bytes.fromhex(done.stdout.split()[-1].decode()))
        except subprocess.TimeoutExpired:
            raise SandboxError(f"{self.python} did not start in {_LISTING_TIME} s") from None
        except (IndexError, ValueError, EOFError):
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise SandboxError(f"{self.python} can't be a virtual machine's init: {said}") from None
        _listed[key] = known = paths, _stamps(paths)
        return known

    def _fill(self, folder: str, paths: list[str]) -> None:
        modules = {f"{name}.ko": data for name, data in self.kernel.modules(self.modules).items()}
        stack = -1 if self.stack is None else max(self.stack, _LEAST_STACK)
        settings = (
            list(modules),
            stack,
            [self.python, launching.script(), "backends.vm.init"],
            self.env,
        )
        ours = {**modules, "settings": marshal.dumps(settings, wire.MARSHAL_VERSION)}
        first = f"#!{early.BOOT}/python -IS\n".encode() + Path(early.__file__).read_bytes()
        members = {
            **dict(_copies(paths)),
            **{
                f"{early.BOOT}/{n}": _Member(stat.S_IFREG | 0o600, data) for n, data in ours.items()
            },
            **{path: _Member(stat.S_IFCHR | 0o666, device=n) for path, n in _DEVICES.items()},
            f"{early.BOOT}/python": _link(os.path.realpath(self.python)),
            "/init": _Member(stat.S_IFREG | 0o755, first),
        }
        for path in list(members):
            while path := path.rpartition("/")[0]:
                members.setdefault(path, _Member(stat.S_IFDIR | 0o755))
        with open(f"{folder}/initrd", "wb") as file:
            file.writelines(_cpio([*sorted(members.items()), ("/TRAILER!!!", _Member(0))]))
        shutil.copyfile(self.kernel.image, f"{folder}/vmlinuz")


def _stamps(paths: list[str]) -> str:
    # A folder's contents don't matter, except that site-packages may have gained a .pth file.
    files = (path for path in paths if path.endswith("-packages") or not os.path.isdir(path))
    return store.digest(*((path, store.stamp(path)) for path in (*files, early.__file__)))


def _link(text: str) -> _Member:
    return _Member(stat.S_IFLNK | 0o777, os.fsencode(text))


def _copies(paths: list[str]) -> Iterator[tuple[str, _Member]]:
    for path in paths:
        real, links = trace(path)
        yield from ((link, _link(text)) for link, text in links.items())
        found = os.stat(real)
        if stat.S_ISREG(found.st_mode):
            yield real, _Member(stat.S_IFREG | 0o755, Path(real).read_bytes(), int(found.st_mtime))
        elif stat.S_ISDIR(found.st_mode) and real != "/":
            yield real, _Member(stat.S_IFDIR | 0o755)


def _cpio(members: list[tuple[str, _Member]]) -> Iterator[bytes]:
    """The "newc" format."""
    for inode, (path, (mode, data, mtime, device)) in enumerate(members, 1):
        name = os.fsencode(path[1:]) + b"\0"
        fields = inode, mode, 0, 0, 1, mtime & 0xFFFFFFFF, len(data), 0, 0, *device, len(name), 0
        for part in (b"070701" + b"%08x" * len(fields) % fields + name, data):
            yield part
            yield bytes(-len(part) % 4)
