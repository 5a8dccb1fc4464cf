"""Finds the caller's development tools, for the "dev" preset."""

import os
from collections.abc import Iterator

from ringfence.paths import within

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

    found: set[str] = set()
    for entry in os.get_exec_path():
        # A relative entry means another folder in each working directory.
        if os.path.isabs(entry) and os.path.isdir(entry):
            found.update(filter(grantable, set(_needs(os.path.normpath(entry), home))))
    kept: list[str] = []
    for path in sorted(found, key=lambda path: path.split("/")):
        if not (kept and within(path, kept[-1])):
            kept.append(path)
    return kept


def _needs(folder: str, home: str) -> Iterator[str]:
    """The paths that the programs in one folder on PATH depend on."""
    if any(within(os.path.realpath(folder), system) for system in _SYSTEM):
        return
    yield from _installation(folder)
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for name in names:
        yield from _link_targets(os.path.join(folder, name))
    if "rustup" in names:
        yield os.path.abspath(os.environ.get("RUSTUP_HOME") or f"{home}/.rustup")
    if "uv" in names:
        data = os.environ.get("XDG_DATA_HOME") or f"{home}/.local/share"
        yield os.path.abspath(os.environ.get("UV_PYTHON_INSTALL_DIR") or f"{data}/uv/python")
    if folder == f"{home}/.local/bin":
        yield f"{home}/.local/lib"  # Where `pip install --user` puts what its scripts import.
    if (nvm := os.environ.get("NVM_DIR", "")).startswith("/") and within(folder, nvm):
        yield os.path.normpath(nvm)


def _installation(folder: str) -> Iterator[str]:
    """A folder of programs, the prefix above it, and the interpreter behind a venv."""
    yield folder
    prefix, name = os.path.split(folder)
    if name in ("bin", "sbin", "shims") and any(
        os.path.exists(os.path.join(prefix, part)) for part in _INSTALLED
    ):
        # A checkout with bin/ and lib/ is someone's work, unless it is a version manager's.
        if not os.path.exists(f"{prefix}/.git") or os.path.isdir(f"{prefix}/shims"):
            yield prefix
        else:
            yield from (os.path.join(prefix, part) for part in _INSTALLED)
    if os.path.exists(f"{prefix}/pyvenv.cfg"):
        # An earlier sandbox may have written this link, so it can lead only to another `bin`.
        base = os.path.dirname(os.path.realpath(f"{folder}/python"))
        above, name = os.path.split(base)
        if name == "bin" and not os.path.exists(f"{above}/pyvenv.cfg"):
            yield from _installation(base)


def _link_targets(program: str) -> Iterator[str]:
    """What a link to a program leads to, as pipx, uv and npm make them."""
    if not (os.path.islink(program) and os.path.isfile(program) and os.access(program, os.X_OK)):
        return
    folder = os.path.dirname(program)
    first = os.path.normpath(os.path.join(folder, os.readlink(program)))
    for target in {first, os.path.realpath(program)}:
        yield target
        modules, inside, _ = target.partition("/node_modules/")
        if inside:
            yield f"{modules}/node_modules"
        elif os.path.basename(os.path.dirname(target)) == "bin":
            yield from _installation(os.path.dirname(target))
