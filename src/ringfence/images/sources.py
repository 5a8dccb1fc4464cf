"""Brings what the policy's `image` names into the store."""

import contextlib
import os
from collections.abc import Iterator

from ringfence.errors import PolicyError, Unavailable
from ringfence.images import folders, formats, registry, store
from ringfence.images.image import Image
from ringfence.images.limits import BadImage, Progress, silent
from ringfence.images.unpack import unpack

_MAX_TAGS = 32


def resolve(image: str, progress: Progress = silent) -> Image:
    """An absolute path, a name or digest in the store, or else a reference to pull.

    Its files then stay for as long as this process lives.
    """
    with _explained(image):
        is_path = image.startswith("/")
        digest = store.find(spelling(image), _stamp(image) if is_path else None)
        if digest and store.hold(digest):
            return Image.load(digest)
    if store.is_digest(image):
        raise PolicyError(f"image: {image} is not in the store; see `ringfence image list`")
    return _import(image, [], False, progress) if is_path else pull(image, progress)


def spelling(image: str) -> str:
    """The name by which the store knows it."""
    return image if image.startswith("/") or store.is_digest(image) else registry.normal(image)


def import_path(path: str, name: str | None = None, progress: Progress = silent) -> Image:
    """With no `name`, it gets those of the archive's own tags that no other image has."""
    names = [registry.normal(name)] if name else []
    return _import(os.path.abspath(path), names, not name, progress)


def pull(reference: str, progress: Progress = silent) -> Image:
    name = registry.normal(reference)
    with _explained(name), store.workplace() as work:
        image, _ = _add(registry.fetch(name, work, progress), work, progress)
        store.give_name(store.Name(name, image.digest), work)
    return image


def _import(path: str, names: list[str], take_tags: bool, progress: Progress) -> Image:
    with _explained(path), store.workplace() as work:
        stamp = _stamp(path)
        image, tags = _add(path, work, progress)
        store.give_name(store.Name(path, image.digest, stamp), work)
        for tag in tags[:_MAX_TAGS] if take_tags else ():
            # An archive mustn't pass itself off as an image that is trusted, or pinned.
            with contextlib.suppress(PolicyError):
                if "@" not in tag and not store.find(name := registry.normal(tag)):
                    names.append(name)
        for name in names:
            store.give_name(store.Name(name, image.digest), work)
    return image


def _add(path: str, work: str, progress: Progress) -> tuple[Image, list[str]]:
    os.mkdir(built := f"{work}/image", 0o700)
    contents = unpack(path, work, f"{built}/root", progress)
    with open(f"{built}/config.json", "wb") as file:
        file.write(contents.config)
    store.add(built, digest := formats.digest_of(contents.config))
    return Image.load(digest), contents.tags


def _stamp(path: str) -> str:
    if not (os.path.isfile(path) or os.path.isdir(path)):
        raise BadImage("there is no such archive or folder")
    return folders.stamp(path)


@contextlib.contextmanager
def _explained(image: str) -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise PolicyError(f"image: can't use {image}: {error}") from None
    except OSError as error:
        raise Unavailable(f"image: can't bring {image} into the store: {error}") from None
