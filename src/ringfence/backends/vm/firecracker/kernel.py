"""A distribution's kernel in the form that Firecracker loads: ELF on x86-64, `Image` on aarch64."""

import lzma
import shutil
import struct
import subprocess
import zlib
from pathlib import Path

from ringfence.backends.vm import store
from ringfence.backends.vm.kernels import Kernel
from ringfence.errors import Unavailable
from ringfence.plan import system

MAX_KERNEL = 256 << 20

_ELF, _GZIP, _XZ = b"\x7fELF", b"\x1f\x8b", b"\xfd7zXZ\0"
_PROGRAMS = {b"\x28\xb5\x2f\xfd": "zstd", b"\x02\x21\x4c\x18": "lz4"}
_UNPACKING_TIME = 120  # seconds


def unpacked(kernel: Kernel) -> str:
    """The path of the unpacked kernel in the store."""

    def fill(folder: str) -> None:
        image = unpack(Path(kernel.image).read_bytes(), kernel.release)
        Path(folder, "vmlinux").write_bytes(image)

    return f"{store.obtain('unpacked', store.digest(kernel.folder), fill)}/vmlinux"


def unpack(image: bytes, name: str) -> bytes:
    """`name` is for errors."""
    try:
        if image[0x202:0x206] == b"HdrS":  # A bzImage: see the kernel's x86 boot protocol.
            offset, size = struct.unpack_from("<II", image, 0x248)
            start = ((image[0x1F1] or 4) + 1) * 512 + offset
            image = _expand(image[start : start + size])
        elif image[:2] + image[4:8] == b"MZzimg":  # EFI's wrapper
            start, size = struct.unpack_from("<II", image, 8)
            image = _expand(image[start : start + size])
        elif image.startswith(_GZIP):
            image = _expand(image)
    except (lzma.LZMAError, zlib.error, struct.error, subprocess.TimeoutExpired):
        image = b""
    if len(image) >= MAX_KERNEL or not (image.startswith(_ELF) or image[56:60] == b"ARM\x64"):
        raise Unavailable(f"backend: the kernel {name} can't be unpacked; use another, or qemu")
    return image


def _expand(packed: bytes) -> bytes:
    if packed.startswith(_XZ):
        return _whole(lzma.LZMADecompressor(), packed)
    if packed.startswith(_GZIP):
        return _whole(zlib.decompressobj(31), packed)
    if not (name := _PROGRAMS.get(packed[:4])):
        return b""
    if not (program := shutil.which(name, path=":".join(system.PATH))):
        raise Unavailable(f"backend: the kernel is packed with {name}; install that program")
    # The build puts the size after the stream, and the program would take that for damage.
    for stream in (packed[:-4], packed):
        done = subprocess.run(
            [program, "-dc"], input=stream, capture_output=True, timeout=_UNPACKING_TIME
        )
        if done.returncode == 0:
            return done.stdout
    return b""


def _whole(expander: "lzma.LZMADecompressor | zlib._Decompress", packed: bytes) -> bytes:
    data = expander.decompress(packed, MAX_KERNEL)
    return data if expander.eof else b""
