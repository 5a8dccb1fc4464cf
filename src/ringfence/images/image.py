"""An image in the store, as the back ends see it."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import os
import re
import tarfile

import msgspec

from ringfence.errors import PolicyError
from ringfence.images import folders, formats, store
from ringfence.images.folders import follow

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OLDEST_PYTHON = 9
_PYTHON_NAME = re.compile(r"python3\.(\d{1,3})")

_MAX_PLACES = 256


@dataclasses.dataclass(frozen=True)
class Image:
    digest: str
    """The digest of its configuration, which covers every layer."""
    root: str
    """The unpacked folder. Never write to it, and reach into it only by way of `follow`."""
    env: dict[str, str] = dataclasses.field(compare=False)
    workdir: str
    """Absolute, or empty if the image names none."""
    architecture: str

    @classmethod
    def load(cls, digest: str) -> Image:
        folder = store.folder_of(digest)
        with open(f"{folder}/config.json", "rb") as file:
            config = formats.parse(file.read(), formats.Config, "configuration")
        settings = config.config or formats.Settings()
        pairs = (each.partition("=") for each in settings.env or () if "\0" not in each)
        env = {name: value for name, equals, value in pairs if name and equals}
        workdir = settings.working_dir or ""
        workdir = workdir and os.path.normpath("/" + workdir.replace("\0", "").lstrip("/"))
        return cls(digest, f"{folder}/root", env, workdir, config.architecture)

    @property
    def folder(self) -> str:
        """Where to keep what is derived from it, so that it is removed with the image."""
        return os.path.dirname(self.root)

    @property
    def tag(self) -> str:
        """Its name in an engine that has loaded `archive()`."""
        return f"localhost/ringfence-image:{self.digest.removeprefix('sha256:')}"

    def follow(self, path: str) -> str:
        """Where `path` leads inside. `root` + the answer has no link in it."""
        try:
            return follow(self.root, path)
        except OSError:
            raise PolicyError(f"image: its links at {path!r} go round in a circle") from None

    def which(self, name: str) -> str | None:
        """The program's path inside, by the image's own PATH."""
        places = f"{self.env.get('PATH', '')}:{DEFAULT_PATH}".split(":")[:_MAX_PLACES]
        for path in (os.path.join(place, name) for place in places):
            real = self.root + self.follow(path)
            if path.startswith("/") and os.path.isfile(real) and os.stat(real).st_mode & 0o111:
                return path
        return None

    def python(self) -> str | None:
        """Its Python 3.9 or later, as a path inside. Nothing is run to find that out."""
        for path in filter(None, map(self.which, ("python3", "python"))):
            folder, name = os.path.split(self.follow(path))
            library = self.root + self.follow(f"{folder}/../lib")
            beside = os.listdir(library) if os.path.isdir(library) else []
            named = _PYTHON_NAME.fullmatch(name)
            versions = [named] if named else filter(None, map(_PYTHON_NAME.fullmatch, beside))
            if any(int(version[1]) >= _OLDEST_PYTHON for version in versions):
                return path
        return None

    def archive(self) -> str:
        """A file that `docker load` takes: one layer, made from the root that was checked."""
        path = f"{self.folder}/image.tar"
        if not os.path.exists(path):
            with store.workplace() as work:
                self._save(f"{work}/layer.tar", f"{work}/image.tar")
                with contextlib.suppress(FileExistsError):
                    os.link(f"{work}/image.tar", path)
        return path

    def _save(self, layer: str, path: str) -> None:
        folders.pack(self.root, layer)
        with open(layer, "rb") as file:
            digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
        settings = formats.Settings([f"{k}={v}" for k, v in self.env.items()], self.workdir)
        config = formats.one_layer(digest, settings)
        name = formats.digest_of(config).removeprefix("sha256:") + ".json"
        manifest = [{"Config": name, "RepoTags": [self.tag], "Layers": ["layer.tar"]}]
        with open(path, "wb") as file:
            with tarfile.open(fileobj=file, mode="w") as archive:
                for title, data in (name, config), ("manifest.json", msgspec.json.encode(manifest)):
                    info = tarfile.TarInfo(title)
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))
                archive.add(layer, "layer.tar")
            file.flush()
            os.fsync(file.fileno())
