import gzip
import lzma
import struct

import pytest

from ringfence import Unavailable
from ringfence.backends.vm.firecracker.kernel import unpack

ELF = b"\x7fELF" + bytes(100)
ARM = bytes(56) + b"ARM\x64" + bytes(100)


def bzimage(payload):
    setup = bytearray(2 * 512)
    setup[0x1F1], setup[0x202:0x206] = 1, b"HdrS"
    struct.pack_into("<II", setup, 0x248, 16, len(payload) + 4)
    return bytes(setup + bytes(16) + payload + struct.pack("<I", len(ELF)) + b"more")


def zboot(payload):
    return b"MZ\0\0zimg" + struct.pack("<II", 16, len(payload)) + payload


@pytest.mark.parametrize(
    ("image", "kernel"),
    [
        (ELF, ELF),
        (bzimage(lzma.compress(ELF)), ELF),
        (bzimage(gzip.compress(ELF)), ELF),
        (ARM, ARM),
        (gzip.compress(ARM), ARM),
        (zboot(gzip.compress(ARM)), ARM),
    ],
    ids=["elf", "xz", "gzip", "arm", "arm gzip", "arm zboot"],
)
def test_a_distributions_kernel_is_unpacked(image, kernel):
    assert unpack(image, "k") == kernel


@pytest.mark.parametrize(
    "image",
    [b"", b"text", bzimage(lzma.compress(ELF)[:-30]), bzimage(b"BZh9"), gzip.compress(b"text")],
    ids=["empty", "text", "cut short", "bzip2", "packed text"],
)
def test_anything_else_is_refused(image):
    with pytest.raises(Unavailable, match="the kernel k can't be unpacked"):
        unpack(image, "k")
