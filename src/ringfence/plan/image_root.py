"""What a sandbox has from an image, in place of the host's programs.

The guest stays a fork of the host's Python, so the image needs nothing to start. Its files are
only read here, through `Image.follow`, and only jobs run them.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator

from ringfence import images
from ringfence.errors import PolicyError, Unavailable
from ringfence.images.image import DEFAULT_PATH
from ringfence.linux.mounts import Mount
from ringfence.paths import nearest
from ringfence.plan import system
from ringfence.policy import Policy

_LIBRARIES = "/.ringfence/lib"
_LOADER = re.compile(rb"/[\w/.+-]*/ld-[\w.+-]+")
_MAX_ACCOUNTS = 1 << 20  # bytes


class ImageRoot:
    def __init__(self, policy: Policy, runtime: system.Runtime, hosts_python: bool = False) -> None:
        """With `hosts_python`, that is mounted even if the image has its own."""
        assert policy.image
        if policy.preload:
            raise PolicyError("preload: in an image, Python starts anew each time; remove preload")
        for field in ("read", "write"):
            if "/" in map(os.path.realpath, getattr(policy, field)):
                raise PolicyError(f'{field}: "/" would cover the image; name the folders to open')
        self.image = image = images.resolve(policy.image)
        # What can be written can't be run under noexec, and the image's programs have to be.
        self.writable = not (policy.read_only or policy.noexec)
        self.workdir = image.follow(image.workdir).rstrip("/")
        self.search = (image.env.get("PATH") or DEFAULT_PATH).split(":")
        self.shell = "/bin/bash" if self.has("/bin/bash") else "/bin/sh"
        self.python_paths: list[str] = []
        """What the host's Python needs of the system's folders, which the image replaces."""
        self.libraries: list[Mount] = []
        self.hosts_python: tuple[str, ...] = ()
        """The command that starts the host's Python inside, if that is mounted."""
        own = None if policy.python else image.python()
        if hosts_python or not own:
            self._mount_python(runtime)
        self.python = (own,) if own else self.hosts_python
        """The command that runs Python code."""

    def has(self, path: str) -> bool:
        return os.path.exists(self.image.root + self.image.follow(path))

    def has_folder(self, path: str) -> bool:
        return os.path.isdir(self.image.root + self.image.follow(path))

    def accounts(self, ours: dict[str, str]) -> dict[str, str]:
        """Our files for /etc, with the image's users and groups after our own."""
        merged = dict(ours)
        for path in ("/etc/passwd", "/etc/group"):
            if os.path.isfile(real := self.image.root + self.image.follow(path)):
                with open(real, encoding="ascii", errors="replace") as file:
                    theirs = file.read(_MAX_ACCOUNTS).splitlines()
                taken = {line.partition(":")[0] for line in ours[path].splitlines()}
                merged[path] += "".join(
                    f"{line}\n" for line in theirs if line.partition(":")[0] not in taken
                )
        return merged

    def root(self, user: tuple[int, int] | None) -> Mount:
        found = os.stat(self.image.root)
        return Mount(
            "root",
            "",
            self.image.root,
            writable=self.writable,
            identity=(found.st_dev, found.st_ino),
            owner=(found.st_uid, found.st_gid) if user else None,
            fresh=True,
            name="image",
        )

    def _mount_python(self, runtime: system.Runtime) -> None:
        """At its own paths, but started by the host's loader, on the host's libraries."""
        python = runtime.python
        program = os.path.realpath(python.executable)
        wanted = [os.path.realpath(path) for path in python.packages if os.path.exists(path)]
        for path in (program, *wanted):
            if nearest(path, system.PROGRAMS) and not nearest(path, self.python_paths):
                self.python_paths.append(path)
        with open(program, "rb") as file:
            start = file.read(4096)
        if not start.startswith(b"\x7fELF"):
            raise Unavailable(f"image: {program} can't be mounted; use an image with Python 3.9+")
        self.hosts_python = (python.executable,)
        if named := _LOADER.search(start):
            loader = os.fsdecode(named[0])
            folder, name = os.path.split(os.path.realpath(loader))
            shared = [f"{prefix}/lib" for prefix in python.prefixes if _has_libpython(prefix)]
            # Its own come first, since the system may have another libpython of the same name.
            folders = dict.fromkeys([*map(os.path.realpath, shared), folder])
            places = {each: f"{_LIBRARIES}/{number}" for number, each in enumerate(folders)}
            ours = f"{places[folder]}/{name}"
            self.libraries = [Mount("bind", place, each) for each, place in places.items()]
            self.libraries += self._usual_places(loader, folder, ours)
            command = (ours, "--library-path", ":".join(places.values()))
            self.hosts_python = (*command, python.executable)

    def _usual_places(self, loader: str, folder: str, ours: str) -> Iterator[Mount]:
        """In an image with no C library like the host's, `sys.executable` can start by itself."""
        if not self.has(loader) and not self.has(folder):
            yield Mount("link", self.image.follow(loader), ours)
            yield Mount("link", self.image.follow(folder), os.path.dirname(ours))


def _has_libpython(prefix: str) -> bool:
    return bool(glob.glob("libpython3*.so*", root_dir=f"{prefix}/lib"))
