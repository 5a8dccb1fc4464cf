"""Reads compressed data and tar files that may be hostile, in bounded memory."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import hashlib
import io
import lzma
import shutil
import subprocess
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

from ringfence.images.limits import MAX_HEADER, BadImage

CHUNK = 1 << 16
_MAX_ATTRIBUTES = 256
_ZSTD = b"\x28\xb5\x2f\xfd"
_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
DAMAGE = (
    *(tarfile.TarError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError),
    # What tarfile lets through from a header that makes no sense.
    *(ValueError, OverflowError, IndexError, RecursionError),
)
# Helper programs run unconfined, and the caller's PATH often leads into a folder that sandboxes
# write.
_PROGRAM_FOLDERS = "/usr/bin:/usr/local/bin:/bin:/opt/homebrew/bin:/run/current-system/sw/bin"


class HashingReader(io.RawIOBase):
    """Passes a stream on, hashing it, and telling `watch` the size of each piece."""

    def __init__(self, source: IO[bytes], watch: Callable[[int], None]) -> None:
        self._source, self._watch = source, watch
        self._hash = hashlib.sha256()
        self.stream = cast("IO[bytes]", self)

    def read(self, size: int = CHUNK, /) -> bytes:
        data = self._source.read(size)
        self._hash.update(data)
        self._watch(len(data))
        return data

    def finish(self) -> str:
        """Read what is left, and return the digest of the whole."""
        while self.read():
            pass
        return f"sha256:{self._hash.hexdigest()}"


def is_compressed(start: bytes) -> bool:
    return start.startswith((_ZSTD, *_OPENERS))


@contextlib.contextmanager
def decompressed(source: IO[bytes], start: bytes, work: str) -> Iterator[IO[bytes]]:
    """`start` is the first bytes of `source`, and `work` a folder for temporary files."""
    if not start.startswith(_ZSTD):
        opener = next((_OPENERS[magic] for magic in _OPENERS if start.startswith(magic)), None)
        yield opener(source) if opener else source
        return
    if not (program := find_program("zstd")):
        raise BadImage("it is compressed with zstd; install the zstd program")
    with tempfile.TemporaryFile(dir=work) as packed:
        shutil.copyfileobj(source, packed)
        packed.seek(0)
        with subprocess.Popen(
            [program, "-dcq"], stdin=packed, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as child:
            assert child.stdout
            yield child.stdout
    if child.returncode:
        raise BadImage("its zstd data is damaged")


class _LimitedReader(io.RawIOBase):
    """Limits what tarfile reads, since it takes in a header whole, however long that claims to
    be.
    """

    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        self.bytes_left = MAX_HEADER

    def read(self, size: int = CHUNK, /) -> bytes:
        self.bytes_left -= size
        if self.bytes_left < 0 or size < 0:
            raise BadImage(f"an entry's header is longer than {MAX_HEADER >> 10} KiB")
        return self._source.read(size)

    def seek(self, offset: int, whence: int = 0, /) -> int:
        return self._source.seek(offset, whence)

    def tell(self) -> int:
        return self._source.tell()


def entries(source: IO[bytes], seek: bool) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """The members of a tar file. Unless it may `seek`, each can be read until the next comes."""
    limited = _LimitedReader(source)
    stream = cast("IO[bytes]", limited)
    with tarfile.open(None, "r:" if seek else "r|", stream, CHUNK) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if member.size < 0 or len(member.pax_headers) > _MAX_ATTRIBUTES:
                raise BadImage(f"the header of {member.name[:200]!r} is damaged")
            limited.bytes_left = MAX_HEADER + (0 if seek else member.size)
            yield archive, member
            limited.bytes_left = MAX_HEADER


def find_program(name: str) -> str | None:
    return shutil.which(name, path=_PROGRAM_FOLDERS)
