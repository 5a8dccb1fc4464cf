"""Finds the caller's development tools, for the "dev" preset."""

import os
from collections.abc import Callable, Iterable, Iterator

from ringfence.paths import within
from ringfence.policy.installations import Survey, stamp, stays_within

PASSED_VARIABLES = (
    *("PATH", "TERM", "COLORTERM"),
    *("NVM_DIR", "NVM_BIN", "VOLTA_HOME", "PNPM_HOME", "BUN_INSTALL"),
    *("PYENV_ROOT", "PYENV_VERSION", "VIRTUAL_ENV", "CONDA_PREFIX", "UV_PYTHON_INSTALL_DIR"),
    *("CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "GOROOT", "JAVA_HOME"),
    *("RBENV_ROOT", "RBENV_VERSION", "ASDF_DIR", "ASDF_DATA_DIR", "MISE_DATA_DIR", "SDKMAN_DIR"),
    *("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL", "EMAIL"),
)

# Every sandbox has these already.
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc")
# Never an installation, whatever a link on PATH says.
_KERNEL = ("/dev", "/proc", "/sys", "/run")
# Folders that many unrelated things share: a `bin` in one doesn't make it an installation.
_SHARED = ("/tmp", "/var", "/var/tmp", "/var/lib", "/opt", "/srv", "/mnt", "/media", "/home")
_SHARED_IN_HOME = (".local", ".local/share", ".local/state", ".config", ".cache")
# What tells an installation from a project that happens to have a `bin`.
_INSTALLED = ("lib", "lib64", "libexec", "versions", "installs", "install", "tools", "pyvenv.cfg")
# Where a version manager keeps its installations, and how many folders down they may lie.
_VERSIONS = ("versions", "installs")
_MAX_DEPTH = 3


def tool_folders() -> list[str]:
    """The fewest paths that make the programs on the caller's PATH work."""
    home = os.path.expanduser("~")
    shared = {home, *_SHARED, *(os.path.join(home, name) for name in _SHARED_IN_HOME)}
    shared |= {os.path.realpath(folder) for folder in shared}

    def grantable(path: str) -> bool:
        real = os.path.realpath(path)
        return (
            os.path.exists(path)
            and not any(within(path, folder) for folder in _SYSTEM)
            and not any(within(real, folder) for folder in _SYSTEM + _KERNEL)
            and not any(within(folder, real) for folder in shared)
        )

    needs = _Needs(home, grantable)
    for entry in os.get_exec_path():
        # A relative entry means another folder in each working directory.
        if os.path.isabs(entry) and os.path.isdir(entry):
            needs.add_programs(os.path.normpath(entry))
    found = filter(grantable, needs.paths)
    kept: list[str] = []
    for path in sorted(found, key=lambda path: path.split("/")):
        if not (kept and within(path, kept[-1])):
            kept.append(path)
    return kept


def private_files(granted: Iterable[str]) -> list[str]:
    """The real paths of the user's own files within those of `tool_folders`."""
    folders = sorted(filter(os.path.isdir, map(os.path.realpath, granted)))
    known, stamps, found = _last_survey[0]
    if known != folders or any(stamp(folder) != each for folder, each in stamps.items()):
        survey, found = Survey(), []
        for folder in folders:
            parts = [folder]
            if os.path.basename(folder) in _VERSIONS:
                parts = [*map(os.path.realpath, _versions(survey, folder, folder, _MAX_DEPTH))]
                found += survey.others(folder, parts)
            for part in filter(os.path.isdir, dict.fromkeys(parts)):
                found += survey.private_files(part)
        _last_survey[0] = folders, survey.stamps, found
    return list(found)


_last_survey: list[tuple[list[str], dict[str, tuple[int, int] | None], list[str]]] = [([], {}, [])]


def _versions(survey: Survey, folder: str, top: str, depth: int) -> Iterator[str]:
    """The parts of each installation in a version manager's folder of them, within `top`."""
    for entry in survey.entries(folder) if depth else ():
        if entry.name.startswith(".") or not stays_within(entry.path, top):
            continue
        if os.path.isdir(f"{entry.path}/bin"):
            yield from survey.parts(entry.path)
        elif entry.is_dir():
            yield from _versions(survey, entry.path, top, depth - 1)
        elif os.access(entry.path, os.X_OK):  # A tool that is one file.
            yield entry.path


class _Needs:
    """Gathers the `paths` that programs depend on. Of a prefix, those are only its parts."""

    def __init__(self, home: str, grantable: Callable[[str], bool]) -> None:
        self.paths: set[str] = set()
        self._home, self._grantable, self._survey = home, grantable, Survey()
        self._folders: set[str] = set()

    def add_programs(self, folder: str) -> None:
        """Add one folder on PATH."""
        if any(within(os.path.realpath(folder), system) for system in _SYSTEM):
            return
        self._add_installation(folder)
        home, entries = self._home, self._survey.entries(folder)
        for entry in entries:
            self._add_link_targets(entry)
        names = {entry.name for entry in entries}
        if "rustup" in names:
            rustup = os.path.abspath(os.environ.get("RUSTUP_HOME") or f"{home}/.rustup")
            # Its stand-ins for cargo and rustc won't start unless `update-hashes` is there.
            parts = ("settings.toml", "toolchains", "update-hashes")
            self.paths |= {f"{rustup}/{part}" for part in parts}
        if "uv" in names:
            data = os.environ.get("XDG_DATA_HOME") or f"{home}/.local/share"
            pythons = os.environ.get("UV_PYTHON_INSTALL_DIR") or f"{data}/uv/python"
            self.paths.update(_versions(self._survey, top := os.path.abspath(pythons), top, 1))
        if folder == f"{home}/.local/bin":
            self.paths.add(f"{home}/.local/lib")  # What `pip install --user` gives its scripts.
        if (nvm := os.environ.get("NVM_DIR", "")).startswith("/") and within(folder, nvm):
            self._add_prefix(os.path.normpath(nvm))

    def _add_installation(self, folder: str) -> None:
        """A folder of programs, the prefix above it, and the interpreter behind a venv."""
        if folder in self._folders:
            return
        self._folders.add(folder)
        self.paths.add(folder)
        prefix, name = os.path.split(folder)
        if name in ("bin", "sbin", "shims", "condabin") and any(
            os.path.exists(os.path.join(prefix, part)) for part in _INSTALLED
        ):
            # A checkout with bin/ and lib/ is someone's work, unless it is a version manager's.
            if not os.path.exists(f"{prefix}/.git") or os.path.isdir(f"{prefix}/shims"):
                self._add_prefix(prefix)
            else:
                self.paths.update(f"{prefix}/{part}" for part in ("lib", "lib64", "libexec"))
        if os.path.exists(f"{prefix}/pyvenv.cfg"):
            # An earlier sandbox may have written this link, so it can lead only to another `bin`.
            base = os.path.dirname(os.path.realpath(f"{folder}/python"))
            above, name = os.path.split(base)
            if name == "bin" and not os.path.exists(f"{above}/pyvenv.cfg"):
                self._add_installation(base)

    def _add_prefix(self, prefix: str) -> None:
        if self._grantable(prefix):
            self.paths.update(self._survey.parts(prefix))
            for folder in (f"{prefix}/{name}" for name in _VERSIONS):
                parts = list(_versions(self._survey, folder, prefix, _MAX_DEPTH))
                # Each grant slows the start, so a folder that holds nothing else is one grant.
                is_clean = parts and not (
                    os.path.islink(folder) or self._survey.others(folder, parts)
                )
                self.paths.update([folder] if is_clean else parts)

    def _add_link_targets(self, program: os.DirEntry[str]) -> None:
        """What a link to a program leads to, as pipx, uv and npm make them."""
        path = program.path
        if not (program.is_symlink() and os.path.isfile(path) and os.access(path, os.X_OK)):
            return
        first = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
        for target in {first, os.path.realpath(path)}:
            self.paths.add(target)
            modules, inside, _ = target.partition("/node_modules/")
            if inside:
                self.paths.add(f"{modules}/node_modules")
            elif os.path.basename(os.path.dirname(target)) == "bin":
                self._add_installation(os.path.dirname(target))
