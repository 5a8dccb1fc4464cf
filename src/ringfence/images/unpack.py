"""Turns an archive or a folder into a configuration and a root, checking every digest."""

from __future__ import annotations

import io
import os
import shutil
from typing import IO, cast

from ringfence.images import folders, formats, streams
from ringfence.images.formats import Blob, Contents
from ringfence.images.layers import Root
from ringfence.images.limits import BadImage, Budget, Progress

_MAGIC = 8  # bytes


def unpack(path: str, work: str, root: str, progress: Progress) -> Contents:
    """Make the folder `root`, with `work` for temporary files."""
    try:
        return _unpack(path, work, root, progress)
    except streams.DAMAGE as error:
        raise BadImage(
            f"it is damaged, or no image ({str(error)[:200]}); give an OCI or `docker save` "
            "archive, or a root folder"
        ) from None


def _unpack(path: str, work: str, root: str, progress: Progress) -> Contents:
    contents: Contents | None = None
    if os.path.isfile(path):
        packed = os.path.getsize(path)
        path = _expand(path, work, progress)
        contents = formats.in_archive(path)
    elif formats.is_layout(path):
        contents = formats.in_folder(path)
        packed = sum(layer.size for layer in set(contents.layers))
    else:
        folders.pack(path, path := f"{work}/folder.tar")
        packed = os.path.getsize(path)
    # One budget for what is written, and one for what is only read, such as padding.
    tree, read = Root(root, Budget(packed)), Budget(packed)
    if contents is None:
        digest = _apply(_whole(path), tree, read, work, "Unpacking", progress)
        return Contents(formats.one_layer(digest), [], [])
    config = formats.parse(contents.config, formats.Config, "configuration")
    formats.check_platform([config])
    formats.check_settings(config.config)
    expected, count = config.rootfs.diff_ids or [], len(contents.layers)
    if len(expected) != count:
        raise BadImage(f"it has {count} layers, and its configuration lists {len(expected)}")
    for number, (layer, digest) in enumerate(zip(contents.layers, expected, strict=True), 1):
        name = f"layer {number} of {count}"
        if layer.digest:  # First, so that nothing parses a layer that was tampered with.
            with open(layer.file, "rb") as file:
                found = _watched(file, layer, f"Checking {name}", progress).finish()
            formats.check_digest(name, found, layer.digest)
        try:
            found = _apply(layer, tree, read, work, f"Unpacking {name}", progress)
        except BadImage as error:
            raise BadImage(f"in {name}, {error}") from None
        formats.check_digest(name, found, digest)
    return contents


def _whole(path: str) -> Blob:
    return Blob(path, 0, os.path.getsize(path))


def _expand(path: str, work: str, progress: Progress) -> str:
    """An archive is read out of order, so a compressed one is expanded first."""
    with open(path, "rb") as file:
        if not streams.is_compressed(start := file.read(_MAGIC)):
            return path
        packed = _watched(file, blob := _whole(path), "Expanding", progress)
        with (
            streams.decompressed(packed.stream, start, work) as plain,
            open(f"{work}/expanded.tar", "wb") as copy,
        ):
            shutil.copyfileobj(streams.Tap(plain, Budget(blob.size).spend).stream, copy)
        return copy.name


def _apply(blob: Blob, tree: Root, budget: Budget, work: str, step: str, progress: Progress) -> str:
    """Returns the digest of the layer as a plain tar file."""
    with open(blob.file, "rb") as file:
        start = os.pread(file.fileno(), _MAGIC, blob.offset)
        packed = _watched(file, blob, step, progress)
        with streams.decompressed(packed.stream, start, work) as plain:
            tap = streams.Tap(plain, budget.spend)
            tree.apply(tap.stream)
            return tap.finish()


def _watched(file: IO[bytes], blob: Blob, step: str, progress: Progress) -> streams.Tap:
    stretch = _Stretch(file, blob)
    return streams.Tap(
        cast("IO[bytes]", stretch), lambda _: progress(step, stretch.done, blob.size)
    )


class _Stretch(io.RawIOBase):
    def __init__(self, file: IO[bytes], blob: Blob) -> None:
        self._fd, self._blob, self.done = file.fileno(), blob, 0

    def read(self, size: int = streams.CHUNK, /) -> bytes:
        size = min(size, self._blob.size - self.done)
        data = os.pread(self._fd, size, self._blob.offset + self.done)
        self.done += len(data)
        return data
