"""Takes a distribution's kernel into the store, with the modules that a guest may need."""

from __future__ import annotations

import glob
import gzip
import json
import lzma
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ringfence.backends.vm import store
from ringfence.errors import Unavailable
from ringfence.plan import system

SETTING = "RINGFENCE_VM_KERNEL"
MODULES = (
    "virtio_pci virtio_mmio virtio_console 9pnet_virtio 9pnet_fd 9p overlay "
    "vmw_vsock_virtio_transport"
).split()
_KIND = "kernels"
_FIX = "install your distribution's kernel, or unpack its package and run `ringfence image vm DIR`"


class InstalledKernel(NamedTuple):
    """A kernel as a distribution installs it."""

    release: str
    image: str
    modules: str


class Kernel(NamedTuple):
    """A kernel in the store."""

    folder: str
    release: str
    built_in: list[str] | None  # None if its package didn't say

    @property
    def image(self) -> str:
        return f"{self.folder}/vmlinuz"

    def lacks(self, name: str) -> bool:
        is_module = os.path.exists(f"{self.folder}/{name}.ko")
        return not is_module and self.built_in is not None and name not in self.built_in

    def modules(self, names: Iterable[str]) -> dict[str, bytes]:
        """Those that aren't built in, each after the ones it depends on."""
        return dict(_in_order(names, _index(self.folder)))


def current() -> Kernel:
    """The operator's, else the last one prepared, else the newest that is installed."""
    if named := os.environ.get(SETTING):
        return prepare(named)
    known = store.entries(_KIND)
    return _load(known[0]) if known else prepare("/")


def prepare(top: str) -> Kernel:
    """Store the newest kernel beneath `top`, and make it the current one."""
    source = find(top)
    key = store.digest(source, store.stamp(source.image), store.stamp(source.modules), MODULES)
    try:
        return _load(store.obtain(_KIND, key, lambda folder: _take(source, folder)))
    except (OSError, EOFError, lzma.LZMAError, subprocess.SubprocessError) as error:
        raise Unavailable(
            f"backend: can't take the kernel {source.image} ({error}); {_FIX}"
        ) from None


def find(top: str) -> InstalledKernel:
    """`top` is laid out as a system's root, or holds just `vmlinuz` and `modules`."""
    top = os.path.abspath(top).rstrip("/")
    found = [InstalledKernel(os.path.basename(top), f"{top}/vmlinuz", f"{top}/modules")]
    for modules in (f"{top}/lib/modules", f"{top}/usr/lib/modules"):
        for folder in glob.glob(f"{glob.escape(modules)}/*"):
            release = os.path.basename(folder)
            images = f"{top}/boot/vmlinuz-{release}", f"{folder}/vmlinuz"
            found += [InstalledKernel(release, image, folder) for image in images]
    found = [each for each in found if os.path.isfile(each.image) and os.path.isdir(each.modules)]
    if not found:
        raise Unavailable(f"backend: there is no kernel for the guest in {top or '/boot'}; {_FIX}")
    return max(found, key=lambda each: [int(n) for n in re.findall(r"\d+", each.release)])


def _take(source: InstalledKernel, folder: str) -> None:
    shutil.copyfile(source.image, f"{folder}/vmlinuz")
    for name, module in _in_order(MODULES, _index(source.modules)):
        Path(folder, f"{name}.ko").write_bytes(module)
    listing = Path(source.modules, "modules.builtin")
    built_in = list(map(_name, listing.read_text().split())) if listing.exists() else None
    Path(folder, "kernel.json").write_text(json.dumps([source.release, built_in]))


def _load(folder: str) -> Kernel:
    return Kernel(folder, *json.loads(Path(folder, "kernel.json").read_text()))


def _name(path: str) -> str:
    return os.path.basename(path).partition(".")[0].replace("-", "_")


def _index(folder: str) -> dict[str, str]:
    paths = (f"{top}/{name}" for top, _, names in os.walk(folder) for name in names)
    return {_name(path): path for path in paths if re.search(r"\.ko(\.\w+)?$", path)}


def _in_order(names: Iterable[str], paths: dict[str, str]) -> Iterator[tuple[str, bytes]]:
    for name in map(_name, names):
        if path := paths.pop(name, None):
            module = _unpack(path)
            needs = re.search(rb"\0depends=([\w,-]*)\0", module)
            yield from _in_order(needs[1].decode().split(",") if needs else (), paths)
            yield name, module


def _unpack(path: str) -> bytes:
    data = Path(path).read_bytes()
    if path.endswith(".zst"):
        env = {"PATH": ":".join(system.PATH)}
        command = ["zstd", "--decompress"]
        return subprocess.run(command, input=data, env=env, capture_output=True, check=True).stdout
    if path.endswith(".xz"):
        return lzma.decompress(data)
    return gzip.decompress(data) if path.endswith(".gz") else data
