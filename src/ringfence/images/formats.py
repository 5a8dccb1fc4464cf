"""Finds the configuration and the layers in an OCI layout, or in what `docker save` writes."""

from __future__ import annotations

import hashlib
import os
import platform
import posixpath
import re
from typing import NamedTuple, TypeVar

import msgspec

from ringfence.images.limits import (
    MAX_DOCUMENT,
    MAX_ENTRIES,
    MAX_ENVIRONMENT,
    MAX_LAYERS,
    MAX_WORKDIR,
    BadImage,
)
from ringfence.images.streams import entries

_T = TypeVar("_T")
_MACHINES = {"x86_64": "amd64", "aarch64": "arm64"}
_MAX_NESTING = 4
_PART_OF_IMAGE = re.compile(r"blobs/sha256/.*|[0-9a-f]+(/layer\.tar|/VERSION|\.json|\.tar)")


class Settings(msgspec.Struct, rename="pascal"):
    env: list[str] | None = None
    working_dir: str | None = None


class _Layers(msgspec.Struct):
    diff_ids: list[str] | None = None


class _Platform(msgspec.Struct):
    architecture: str = ""
    os: str = "linux"


class Config(_Platform):
    config: Settings | None = None
    rootfs: _Layers = msgspec.field(default_factory=_Layers)


class _Descriptor(msgspec.Struct):
    digest: str
    platform: _Platform | None = None


class _Manifest(msgspec.Struct):
    """An OCI manifest, or an index of manifests."""

    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: list[_Descriptor] | None = None


class _Saved(msgspec.Struct, rename="pascal"):
    config: str
    layers: list[str]
    repo_tags: list[str] | None = None


class Blob(NamedTuple):
    """A range of a file, and the digest that it should have."""

    file: str
    offset: int
    size: int
    digest: str | None = None


class Contents(NamedTuple):
    config: bytes
    layers: list[Blob]
    tags: list[str]


def host_architecture() -> str:
    return _MACHINES.get(platform.machine(), platform.machine())


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def check_digest(what: str, found: str, expected: str | None) -> None:
    if expected is not None and found != expected:
        raise BadImage(
            f"{what} has the wrong digest, {found} in place of {expected[:80]!r}; it is damaged "
            "or was tampered with, so fetch it again"
        )


def parse(data: bytes, kind: type[_T], what: str) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise BadImage(f"its {what} is damaged ({str(error)[:200]})") from None


def check_platform(offered: list[_Platform]) -> None:
    if not any(map(_runs_here, offered)):
        names = ", ".join(f"{each.os}/{each.architecture}" for each in offered)[:200]
        raise BadImage(
            f"it is for another architecture, {names!r}; use one for linux/{host_architecture()}"
        )


def check_settings(settings: Settings | None) -> None:
    if settings and sum(map(len, settings.env or ())) > MAX_ENVIRONMENT:
        raise BadImage(f"its environment is longer than {MAX_ENVIRONMENT >> 10} KiB")
    if settings and len(settings.working_dir or "") > MAX_WORKDIR:
        raise BadImage(f"its working folder's path is longer than {MAX_WORKDIR} characters")


def _runs_here(wanted: _Platform | None) -> bool:
    return wanted is None or (wanted.os, wanted.architecture) == ("linux", host_architecture())


def one_layer(digest: str, settings: Settings | None = None) -> bytes:
    """The configuration of an image that is only files."""
    rootfs = {"type": "layers", "diff_ids": [digest]}
    platform = {"architecture": host_architecture(), "os": "linux"}
    return msgspec.json.encode({**platform, "config": settings or {}, "rootfs": rootfs})


def is_layout(folder: str) -> bool:
    return os.path.isfile(f"{folder}/oci-layout")


def in_folder(folder: str) -> Contents:
    names = ["index.json"]
    if os.path.isdir(blobs := f"{folder}/blobs/sha256"):
        names += [f"blobs/sha256/{name}" for name in os.listdir(blobs)]
    paths = {name: f"{folder}/{name}" for name in names if os.path.isfile(f"{folder}/{name}")}
    return _oci({name: Blob(path, 0, os.path.getsize(path)) for name, path in paths.items()})


def in_archive(path: str) -> Contents | None:
    """The image in a tar file. None if that holds a root's files, as from `docker export`."""
    files: dict[str, Blob] = {}
    links: dict[str, str] = {}
    with open(path, "rb") as file:
        for count, (_, member) in enumerate(entries(file, seek=True)):
            if count > MAX_ENTRIES:
                raise BadImage(f"it has more than {MAX_ENTRIES:,} files, which is the limit")
            name = posixpath.normpath(member.name)[:256]
            if member.isreg():
                files[name] = Blob(path, member.offset_data, member.size)
            elif member.issym():  # A layer that an image has twice is saved once.
                beside = posixpath.join(posixpath.dirname(name), member.linkname)
                links[name] = posixpath.normpath(beside)[:256]
    files |= {name: files[aim] for name, aim in links.items() if aim in files}
    if "manifest.json" in files:
        return _saved(files)
    if files.keys() & {"oci-layout", "index.json"}:
        return _oci(files)
    if not files or any(map(_PART_OF_IMAGE.fullmatch, files)):
        raise BadImage("it is incomplete: it has no manifest")
    return None


def _saved(files: dict[str, Blob]) -> Contents:
    def named(name: str) -> Blob:
        claim = re.fullmatch(r"blobs/sha256/([0-9a-f]{64})|([0-9a-f]{64})\.json", name)
        return _find(files, name, f"sha256:{claim[1] or claim[2]}" if claim else None)

    image = _only(parse(_read(files["manifest.json"]), list[_Saved], "manifest"))
    layers = _few([named(name) for name in image.layers])
    return Contents(_read(named(image.config)), layers, image.repo_tags or [])


def _oci(files: dict[str, Blob]) -> Contents:
    def described(item: _Descriptor) -> Blob:
        return _find(files, "blobs/" + item.digest.replace(":", "/"), item.digest)

    blob = _find(files, "index.json", None)
    for _ in range(_MAX_NESTING):
        found = parse(_read(blob), _Manifest, "manifest")
        if found.config:
            layers = _few([described(layer) for layer in found.layers or ()])
            return Contents(_read(described(found.config)), layers, [])
        usable = {each.digest: each for each in found.manifests or () if _runs_here(each.platform)}
        if found.manifests and not usable:
            check_platform([each.platform for each in found.manifests if each.platform])
        # Of the variants of one architecture, the first is the one that runs everywhere.
        choices = list(usable.values())
        blob = described(choices[0] if choices and choices[0].platform else _only(choices))
    raise BadImage(f"its indexes are nested more than {_MAX_NESTING} deep")


def _only(images: list[_T]) -> _T:
    if len(images) != 1:
        raise BadImage(f"it holds {len(images)} images; save one by itself")
    return images[0]


def _few(layers: list[Blob]) -> list[Blob]:
    if len(layers) > MAX_LAYERS:
        raise BadImage(f"it has more than {MAX_LAYERS} layers, which is the limit")
    return layers


def _find(files: dict[str, Blob], name: str, digest: str | None) -> Blob:
    if not (blob := files.get(posixpath.normpath(name))):
        raise BadImage(f"it is incomplete: {name[:200]!r} is missing")
    return blob._replace(digest=digest)


def _read(blob: Blob) -> bytes:
    if blob.size > MAX_DOCUMENT:
        raise BadImage(f"its manifest or configuration is over {MAX_DOCUMENT >> 20} MiB")
    with open(blob.file, "rb") as file:
        data = os.pread(file.fileno(), blob.size, blob.offset)
    check_digest("a manifest or configuration", digest_of(data), blob.digest)
    return data
