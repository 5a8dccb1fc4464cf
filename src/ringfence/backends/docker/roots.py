"""Finds the image that a container is made from, and inspects it without running any of it."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import re
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import docker.errors

from ringfence.backends.docker import removal
from ringfence.backends.docker.client import Engine
from ringfence.errors import PolicyError

DEFAULT_IMAGE = "python:3.13-slim"
MAX_CONTENTS = 16 << 20  # of a working folder that is copied into the workspace
LABELS = {"ringfence": "sandbox"}

_EMPTY = "localhost/ringfence-empty"
_USUAL_PATH = "/usr/local/bin:/usr/bin:/bin"
_MOST_FOLDERS = 32
_TOO_OLD = re.compile(r"python(2.*|3\.[0-8]m?)")
_REMEMBERED = 16
_MOST_VOLUMES = 32
_RESERVED = (".ringfence", "proc", "dev")
_PLAIN_PATH = re.compile(r"(?:/[\w.+@~ -]+){1,16}/?")  # Other signs are options to Podman.


@dataclass(frozen=True)
class Root:
    image: str
    env: Mapping[str, str] = field(default_factory=dict, compare=False)
    workdir: str = ""
    volumes: tuple[str, ...] = ()
    python: str = ""
    shell: str = "/bin/sh"
    contents: bytes | None = field(default=None, compare=False)
    """An archive of `workdir`, if that can become the workspace."""
    links: tuple[tuple[str, str], ...] | None = None
    """All that an empty root holds."""

    def provide(self, engine: Engine) -> None:
        """Import the image, which the engine lacks. Only an empty root can be made again."""
        if self.links is None:
            return
        made = io.BytesIO()
        with tarfile.open(fileobj=made, mode="w") as archive:
            top = tarfile.TarInfo(".")
            top.type, top.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(top)
            for path, text in self.links:
                link = tarfile.TarInfo(path[1:])
                link.type, link.linkname = tarfile.SYMTYPE, text
                archive.addfile(link)
        with engine.importing:  # A second import would take the name from the first.
            if not _inspect(engine, self.image):
                engine.api.import_image_from_data(made.getvalue(), self.image)


def new_name() -> str:
    return f"ringfence-{os.urandom(8).hex()}"


def empty(links: Mapping[str, str]) -> Root:
    """A root to mount the host's programs in. It holds `links`, which can't be mounted."""
    pairs = tuple(sorted(links.items()))
    return Root(f"{_EMPTY}:{hashlib.sha256(ascii(pairs).encode()).hexdigest()[:16]}", links=pairs)


def find(engine: Engine, image: str) -> Root:
    """From our store, else from the engine's, else pulled by the engine."""
    with engine.asking("image"):
        found = _from_store(engine, image) or _inspect(engine, image) or _pull(engine, image)
        if found.get("Architecture") != engine.architecture:
            raise PolicyError(
                f"image: {image} is for {found.get('Architecture')}, and the engine runs "
                f"{engine.architecture}; use a build for that"
            )
        known: dict[str, Root] = engine.memo.setdefault("roots", {})
        if not (root := known.get(found["Id"])):
            if len(known) >= _REMEMBERED:
                known.clear()
            root = known[found["Id"]] = _examine(engine, found)
        return root


def _inspect(engine: Engine, image: str) -> Any:
    try:
        return engine.api.inspect_image(image)
    except docker.errors.NotFound:
        return None


def _from_store(engine: Engine, image: str) -> Any:
    from ringfence.images import resolve, sources, store

    if not (image.startswith("/") or store.find(sources.spelling(image), None)):
        return None
    stored = resolve(image)
    if found := _inspect(engine, stored.tag):
        return found
    with open(stored.archive(), "rb") as file:
        _follow(engine.api.load_image(file), f"the engine could not load {image}")
    return engine.api.inspect_image(stored.tag)


def _pull(engine: Engine, image: str) -> Any:
    problem = f"the engine has no {image}, and could not pull it"
    try:
        _follow(engine.api.pull(image, stream=True, decode=True), problem)
    except docker.errors.APIError as error:
        raise PolicyError(f"image: {problem} ({error.explanation}); check its name") from None
    return engine.api.inspect_image(image)


def _follow(progress: Any, problem: str) -> None:
    for step in progress:
        if "error" in step:
            raise PolicyError(f"image: {problem} ({step['error']}); check its name")


def _examine(engine: Engine, found: dict[str, Any]) -> Root:
    """Read the image's settings and files, from a container that is never started."""
    settings = found.get("Config") or {}
    env = dict(each.split("=", 1) for each in settings.get("Env") or () if "=" in each)
    workdir = os.path.normpath("/" + (settings.get("WorkingDir") or "").lstrip("/")).rstrip("/")
    folders = dict.fromkeys(f"{env.get('PATH', '')}:{_USUAL_PATH}".split(":")[-_MOST_FOLDERS:])
    places = [f"{folder}/python3" for folder in folders if folder.startswith("/")]
    volumes = tuple(sorted(settings.get("Volumes") or ()))
    _check_mount_points([*volumes, *filter(None, [workdir])], volumes)
    with _unstarted(engine, found["Id"]) as name:
        targets = ((path, _target(engine, name, path)) for path in places)
        python = next((path for path, real in targets if real and not _TOO_OLD.fullmatch(real)), "")
        shell = "/bin/bash" if _target(engine, name, "/bin/bash") else "/bin/sh"
        # A workspace mounted there would cover a virtual environment.
        is_free = workdir and not python.startswith(f"{workdir}/")
        contents = _archive(engine, name, workdir) if is_free else None
    return Root(found["Id"], env, workdir, volumes, python, shell, contents)


def _check_mount_points(paths: list[str], volumes: tuple[str, ...]) -> None:
    """The engine mounts at these, and must not put the image's files over the guest's own."""
    if len(volumes) > _MOST_VOLUMES:
        raise PolicyError(f"image: it has more than {_MOST_VOLUMES} volumes; build it with fewer")
    for path in paths:
        names = path.rstrip("/").split("/")[1:]
        reserved = (*_RESERVED, "etc") if path in volumes and len(names) == 1 else _RESERVED
        if not _PLAIN_PATH.fullmatch(path) or {".", ".."} & set(names):
            problem = "is not a plain absolute path"
        elif names[0] in reserved or path.startswith("/etc/ld.so"):
            problem = "is where the sandbox has its own files"
        else:
            continue
        raise PolicyError(
            f"image: its volume or working folder {path[:200]!r} {problem}; change that in the "
            "image, or use the native back end"
        )


@contextlib.contextmanager
def _unstarted(engine: Engine, image: str) -> Iterator[str]:
    name = new_name()
    with contextlib.ExitStack() as undo:
        undo.callback(removal.Guard(engine.address, name).dismiss)
        undo.callback(removal.remove, engine.api, name)
        settings = {"Image": image, "Entrypoint": ["/none"], "Labels": LABELS}
        engine.api.create_container_from_config(
            settings | {"HostConfig": {"NetworkMode": "none"}}, name
        )
        yield name


def _target(engine: Engine, container: str, path: str) -> str:
    """The name of the file that `path` leads to, or "" if there is none."""
    try:
        pieces, found = engine.api.get_archive(container, path)
    except docker.errors.APIError:
        return ""
    _gather(pieces)
    return os.path.basename(found.get("linkTarget") or path)


def _archive(engine: Engine, container: str, folder: str) -> bytes | None:
    try:
        return _gather(engine.api.get_archive(container, folder)[0])
    except docker.errors.NotFound:
        return b""


def _gather(pieces: Iterator[bytes]) -> bytes | None:
    whole = bytearray()
    for piece in pieces:
        whole += piece
        if len(whole) > MAX_CONTENTS:
            return None
    return bytes(whole)
