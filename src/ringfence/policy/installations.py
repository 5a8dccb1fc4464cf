"""Which files of an installation its programs need, and which are its user's own.

An installation is a prefix such as a virtual environment, a conda environment or one version of
Node. Only its `parts` are shown, less the `private_files` in them. Settings, caches, other
environments and whatever else lies in the prefix are left out without being listed here.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator

from ringfence.credential_names import is_credential
from ringfence.paths import within

MAX_SEARCHED = 200_000  # names in one survey; the folders that are left are withheld whole
_MAX_RECORD = 16 << 20  # bytes
_MAX_KEY = 1 << 16  # bytes

ESSENTIAL = ("bin", "lib", "lib64", "pyvenv.cfg")
_PARTS = frozenset(
    (
        *ESSENTIAL,
        *"sbin lib32 libexec include share man shims plugins completions".split(),
        *"lib_pypy lib-python Frameworks Headers Python Resources".split(),  # PyPy and macOS
        *"compiler_compat condabin fonts ssl targets nvvm".split(),  # conda
        *"Cellar Homebrew opt".split(),
        *"boot init.d jmods jre release platform".split(),  # the JVM's tools and cloud SDKs
        *"alias default pyenv.d rbenv.d version VERSION go.env".split(),
        *"asdf.sh nvm.sh nvm-exec version.txt".split(),
    )
)
# Parts of folders that otherwise hold settings or caches.
_INNER_PARTS = ("etc/fonts", "conf/logging", "install/global", "tools/image", "tools/user")
# By a file that tells the kind of installation, the further parts that this kind has.
_BY_KIND = {"pkg/tool": ("api", "misc", "pkg", "src"), "lib/modules": ("conf",)}  # Go, a JDK

# Every start meets these tables, and compiling patterns would take longer than the survey.
# Shell code, to which a user may have added `export TOKEN=...`.
_ACTIVATION = "activate deactivate preactivate postactivate predeactivate postdeactivate".split()
_SETTINGS = frozenset(
    ".git .gemrc .mambarc .yarnrc auth.toml condarc credentials npmrc pip.ini uv.toml".split()
)
_KEY_STORES = (".p12", ".pfx", ".keystore", ".tfvars")
_DATA = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".txt")
_SECRETS = r"(^|[._-])(secrets?|credentials?|passwords?|service.?account|api.?keys?|token)[._-]"
_FOR_IMPORT = (".py", ".pyc", ".pyi", ".pth", ".zip", ".egg", ".egg-info", ".egg-link")
_NOTICES = ("README", "LICENSE", "COPYING")
_HARMLESS_DOTS = (".libs", ".dylibs", ".bin", ".lock", ".keep", ".DS_Store", ".git", ".env")


def is_site(folder: str) -> bool:
    return folder.endswith(("/site-packages", "/dist-packages"))


def stays_within(path: str, folder: str) -> bool:
    """Whether `path`, which is in `folder`, is still there once links are followed."""
    if os.path.dirname(path) == folder and not os.path.islink(path):
        return True
    return within(os.path.realpath(path), os.path.realpath(folder))


def stamp(folder: str) -> tuple[int, int] | None:
    """What changes whenever a name in `folder` is added, removed or replaced."""
    try:
        found = os.stat(folder)
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns


def is_private(entry: os.DirEntry[str]) -> bool:
    """Whether it is named as credentials or a tool's settings are, or is a private key."""
    name = entry.name.lower()
    if name in _SETTINGS or is_credential("/".join(entry.path.rsplit("/", 2)[1:])):
        return name != "credentials" or entry.is_file()  # A package may be called so.
    if name.endswith((".pem", ".key")):
        return b"PRIVATE KEY" in _read(entry.path, _MAX_KEY)
    return name.endswith(_KEY_STORES) or bool(name.endswith(_DATA) and re.search(_SECRETS, name))


def is_private_in_package(entry: os.DirEntry[str]) -> bool:
    """Beside modules, a dot entry is never imported, and no wheel would hold it."""
    is_dot = entry.name.startswith(".") and not entry.name.startswith(_HARMLESS_DOTS)
    return is_dot or is_private(entry)


class Survey:
    """One look at some installations. `stamps` has each folder that its answers rest on."""

    def __init__(self) -> None:
        self.stamps: dict[str, tuple[int, int] | None] = {}
        self._entries: dict[str, list[os.DirEntry[str]]] = {}
        self._records: dict[str, set[str]] = {}
        self._searched = 0

    @property
    def is_spent(self) -> bool:
        return self._searched > MAX_SEARCHED

    def entries(self, folder: str) -> list[os.DirEntry[str]]:
        if folder not in self._entries:
            self.stamps[folder], self._entries[folder] = stamp(folder), []
            with contextlib.suppress(OSError), os.scandir(folder) as scan:
                self._entries[folder] = list(scan)
            self._searched += len(self._entries[folder])
        return self._entries[folder]

    def parts(self, prefix: str) -> list[str]:
        """The paths in `prefix` that its programs run from."""
        # A sandbox may have left a link there, to have another folder shown in its name.
        return [path for path in self._named_parts(prefix) if stays_within(path, prefix)]

    def _named_parts(self, prefix: str) -> list[str]:
        entries = self.entries(prefix)
        if os.path.exists(f"{prefix}/pyvenv.cfg"):
            return [e.path for e in entries if e.name in ESSENTIAL or self._is_installed(prefix, e)]
        found = [e.path for e in entries if _is_part(e.name)]
        more = list(_INNER_PARTS)
        for mark, names in _BY_KIND.items():
            more += names if os.path.exists(f"{prefix}/{mark}") else ()
        return found + [path for name in more if os.path.exists(path := f"{prefix}/{name}")]

    def private_files(self, part: str) -> list[str]:
        """What is the user's own in one real part. A link shows nothing, so none is listed."""
        prefix, name = os.path.split(part)
        if is_site(part):
            found = self._in_site(part)
        elif name == "bin":
            found = self._in_programs(part)
        elif os.path.exists(f"{prefix}/pyvenv.cfg"):
            found = self._in_environment(prefix, part)
        else:
            found = self._in_folder(part)
        return [entry for entry in found if not os.path.islink(entry)]

    def others(self, top: str, kept: Iterable[str]) -> list[str]:
        """The fewest paths that hold all of `top` but for `kept`, links aside."""
        kept, on_the_way = set(kept), {top}
        for path in kept:
            while (path := os.path.dirname(path)).startswith(f"{top}/"):
                on_the_way.add(path)
        inside = {path for path in on_the_way if any(f"{path}/".startswith(f"{k}/") for k in kept)}
        return [
            entry.path
            for folder in sorted(on_the_way - inside)
            for entry in self.entries(folder)
            if not (entry.path in kept or entry.path in on_the_way or entry.is_symlink())
        ]

    def sites(self, library: str) -> list[str]:
        """The folders of Python packages in a prefix's `lib`."""
        pythons = [e.path for e in self.entries(library) if e.name.startswith(("python", "pypy"))]
        places = [f"{top}/{kind}-packages" for top in pythons for kind in ("site", "dist")]
        return [path for path in places if os.path.isdir(path) and os.path.realpath(path) == path]

    def _in_programs(self, folder: str) -> Iterator[str]:
        entries = self.entries(folder)
        prefix = os.path.dirname(folder)
        # Other tools keep what their scripts read here, as Maven does m2.conf.
        is_pythons = any(os.path.exists(f"{prefix}/{m}") for m in ("pyvenv.cfg", "bin/pydoc3"))
        for entry in entries:
            name = entry.name.lower()
            if name.partition(".")[0].removesuffix("_this") in _ACTIVATION:
                yield entry.path
            elif "." not in name and _is_program(entry):
                continue
            elif is_private_in_package(entry):
                yield entry.path
            elif is_pythons and name != "__pycache__" and not _is_program(entry):
                yield from () if self._is_installed(prefix, entry) else [entry.path]

    def _in_folder(self, folder: str) -> Iterator[str]:
        yield from (entry.path for entry in self.entries(folder) if is_private(entry))
        for site in self.sites(folder):
            yield from self._in_site(site)
        # npm's own folder holds a file of settings, tokens too, for the whole installation.
        for modules in (folder, f"{folder}/node_modules"):
            if modules.endswith("/node_modules"):
                yield from filter(os.path.isfile, [f"{modules}/npm/npmrc"])

    def _in_environment(self, prefix: str, folder: str) -> Iterator[str]:
        """In a virtual environment, all but packages and libraries must be in some RECORD."""
        sites = [*self.sites(f"{prefix}/lib"), *self.sites(f"{prefix}/lib64")]
        pending = [folder]
        while pending:
            for entry in self.entries(pending.pop()):
                if entry.path in sites:
                    yield from self._in_site(entry.path)
                elif any(site.startswith(f"{entry.path}/") for site in sites):
                    pending.append(entry.path)
                elif not (_is_library(entry.name) or self._is_installed(prefix, entry)):
                    yield entry.path
                elif entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)

    def _in_site(self, site: str) -> Iterator[str]:
        for entry in self.entries(site):
            if entry.name.endswith(".dist-info"):
                # It has the URL that a package came from, with any password. Conda's has none.
                origin = f"{entry.path}/direct_url.json"
                if os.access(origin, os.F_OK) and not entry.is_symlink():
                    is_condas = _read(f"{entry.path}/INSTALLER", 64).strip() == b"conda"
                    yield from () if is_condas else [origin]
            elif entry.is_dir():
                yield from [entry.path] * (entry.name[0] == "." and is_private_in_package(entry))
            elif not (entry.name.endswith(_FOR_IMPORT) or _is_library(entry.name)):
                is_plain = entry.name.startswith(_NOTICES) or entry.name == ".lock"
                if is_private(entry) or not (is_plain or entry.path in self._recorded(site)):
                    yield entry.path

    def _is_installed(self, prefix: str, entry: os.DirEntry[str]) -> bool:
        """Whether a package put it in `prefix`, or put a file beneath it."""
        if entry.name.startswith(".") or entry.name == "CACHEDIR.TAG" or is_private(entry):
            return False
        if self._is_empty(entry):  # As `include` is in a new environment.
            return False
        sites = (*self.sites(f"{prefix}/lib"), *self.sites(f"{prefix}/lib64"))
        return any(entry.path in self._recorded(site) for site in sites)

    def _is_empty(self, entry: os.DirEntry[str], depth: int = 2) -> bool:
        if not (depth and entry.is_dir(follow_symlinks=False)):
            return False
        return all(self._is_empty(inner, depth - 1) for inner in self.entries(entry.path))

    def _recorded(self, site: str) -> set[str]:
        """What its packages installed directly in `site` or outside it, and the folders above."""
        if site not in self._records:
            found = self._records[site] = set()
            for entry in self.entries(site):
                if entry.name.endswith(".dist-info"):
                    record = b"\n" + _read(f"{entry.path}/RECORD", _MAX_RECORD)
                    for name in re.findall(rb'\n"?(\.\./[^,"\n]+|[^,"/\n]+(?=,))', record):
                        path = os.path.normpath(f"{site}/{os.fsdecode(name)}")
                        while path not in found:
                            found.add(path)
                            path = os.path.dirname(path)
        return self._records[site]


def _is_program(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() or (entry.is_file() and os.access(entry.path, os.X_OK))


def _is_part(name: str) -> bool:
    # A cross compiler's own tree, such as x86_64-conda-linux-gnu, and Volta's mark.
    is_target = "-linux-" in name or "-apple-" in name or "-none-" in name
    return name in _PARTS or (is_target and ".tar" not in name) or name.startswith("layout.v")


def _is_library(name: str) -> bool:
    return name.endswith((".so", ".dylib", ".a")) or ".so." in name


def _read(path: str, most: int) -> bytes:
    """The start of a regular file. A sandbox may have left a FIFO in its place."""
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        try:
            found = os.fstat(fd)
            return os.read(fd, min(most, found.st_size)) if stat.S_ISREG(found.st_mode) else b""
        finally:
            os.close(fd)
    return b""
