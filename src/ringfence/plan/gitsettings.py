"""Git's settings inside a sandbox: generated files, which git reads at its lowest level.

They stand where the system's file would, so `~/.gitconfig` inside, a repository's own settings,
`-c` and variables all win over them.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterator

from ringfence import safefs
from ringfence.errors import PolicyError
from ringfence.paths import nearest, within
from ringfence.plan import system
from ringfence.plan.access import Access, home_folder, trace
from ringfence.policy import Policy

MAX_PATTERNS = 1 << 20  # bytes in the caller's ignore file, or attributes file
_LISTING_TIME = 5  # seconds

# The sandbox's own /etc/gitconfig, such as an image's, still counts. Git skips it if it is absent.
_DEFAULTS = "[user]\n\tname = sandbox\n[include]\n\tpath = /etc/gitconfig\n"
# Git reads EMAIL only if no setting has an address, and the policy's `env` can replace it.
_EMAIL = "sandbox@ringfence.invalid"
# By key, the name of the file beneath $XDG_CONFIG_HOME/git that git reads if the key is unset.
_PATTERN_FILES = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}
# What `git lfs install` sets. Without it, `git add` would commit a large file's whole contents.
_LFS = r"filter\.lfs\.\w+=(true|git-lfs (clean|smudge|filter-process)( --skip)?( -- %f)?)"


def defaults(folder: str) -> tuple[dict[str, str], dict[str, str]]:
    """The text of each file in `folder`, and the variables, for a sandbox with no host paths."""
    path = f"{folder}/gitconfig"
    return {path: _DEFAULTS}, {"GIT_CONFIG_SYSTEM": path, "EMAIL": _EMAIL}


def plan(
    folder: str, policy: Policy, access: Access, inside: Callable[[str], str] = str
) -> tuple[dict[str, str], dict[str, str]]:
    """As `defaults`, for any sandbox. `inside` maps a real path to that of its copy."""
    texts, env = defaults(folder)
    if not (access.grants or policy.git_settings):
        return texts, env
    if access.repository:  # The workspace in it is a mount of its own.
        env["GIT_DISCOVERY_ACROSS_FILESYSTEM"] = "1"
    settings = [("safe.directory", path) for path in _trusted(policy, access, inside)]
    if access.grants and not os.geteuid():
        # Root's files show as another user's, so git would take each of them for changed.
        settings.append(("core.checkstat", "minimal"))
    patterns = dict.fromkeys(_PATTERN_FILES, "")
    hidden = "".join(f"{line}\n" for line in dict.fromkeys(_ignore_lines(access)))
    if policy.git_settings:
        callers: dict[str, str | None] = dict.fromkeys(_PATTERN_FILES)
        for key, value, origin in _callers_settings(access):
            if _can_change(origin, access):
                continue  # A sandbox may have written it, to be shown a file of its choice.
            if key in _PATTERN_FILES:
                callers[key] = value
            elif _is_carried(key, value):
                settings.append((key, value))
        patterns = {key: _patterns(key, path, access) for key, path in callers.items()}
    elif hidden and _is_shown(_default_file("ignore"), access):
        # Git would have read it inside, but for the file that we name in its place.
        patterns["core.excludesfile"] = _patterns("core.excludesfile", None, access)
    patterns["core.excludesfile"] += hidden
    for key, text in patterns.items():
        if text:
            texts[path := f"{folder}/git{_PATTERN_FILES[key]}"] = text
            settings.append((key, path))
    texts[env["GIT_CONFIG_SYSTEM"]] += "".join(_written(*setting) for setting in settings)
    return texts, env


def _trusted(policy: Policy, access: Access, inside: Callable[[str], str]) -> Iterator[str]:
    """The repositories that the policy names. Inside, their owner may show as another user."""
    is_all = "/" in (*policy.read, *policy.write)  # That has /tmp, where anyone can make one.
    for path, _ in access.grants:
        if path == access.workspace or (not is_all and os.path.lexists(f"{path}/.git")):
            for each in dict.fromkeys((path, inside(path))):
                yield from (each, f"{each}/*")


def _ignore_lines(access: Access) -> Iterator[str]:
    """Git can't read a hidden file, so `add -A` and `stash -u` must pass it by.

    Ignore rules don't apply to the files that git tracks.
    """
    grants = {grant.path for grant in access.grants}
    for path in (*access.hidden, *access.withheld):
        top = os.path.dirname(path)
        while nearest(top, grants) and not os.path.lexists(f"{top}/.git") and top != "/":
            top = os.path.dirname(top)
        if not nearest(top, grants):
            top = access.workspace or ""  # `git init` may yet be run there.
        if top and within(path, top):
            name = re.sub(r"([\\*?\[ ])", r"\\\1", os.path.relpath(path, top))
            yield "/" + re.sub(r"[\r\n]", "?", name)


def _callers_settings(access: Access) -> Iterator[tuple[str, str, str]]:
    """Each system-wide and global key, with its value and file, as they hold in the workspace."""
    import subprocess  # Only `git_settings` needs it.

    if not (git := _hosts_git(access)):
        return
    # Listing runs nothing that a repository chose. A broken repository makes it fail, though.
    command = [git, "config", "--list", "--null", "--includes", "--show-scope", "--show-origin"]
    env = {name: value for name, value in os.environ.items() if name != "GIT_CONFIG"}
    for folder in filter(None, (access.workspace, "/")):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            fields = iter(
                os.fsdecode(
                    subprocess.check_output(
                        command,
                        cwd=folder,
                        env=env,
                        stdin=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        timeout=_LISTING_TIME,
                    )
                ).split("\0")
            )
            for scope, origin, entry in zip(fields, fields, fields, strict=False):
                key, has_value, value = entry.partition("\n")
                if scope in ("system", "global"):
                    path = os.path.join(folder, origin.removeprefix("file:"))
                    yield key, value if has_value else "true", path
            return


def _hosts_git(access: Access) -> str:
    """The first on the caller's PATH that the sandbox couldn't have put there."""
    for folder in filter(os.path.isabs, (*os.get_exec_path(), *system.PATH)):
        path = f"{folder}/git"
        if os.path.isfile(path) and os.access(path, os.X_OK) and not _can_change(path, access):
            return path
    return ""


def _can_change(path: str, access: Access) -> bool:
    """Whether a sandbox with this access could change the file, or a link on the way to it."""
    real, links = trace(path)
    return any(_is_writable(each, access) for each in (real, *links))


def _is_writable(path: str, access: Access) -> bool:
    modes = dict(access.grants)
    kept = {*access.protected, *access.withheld, *access.hidden}
    is_open = modes.get(nearest(path, modes), "read") != "read"
    return is_open and not nearest(path, kept) and not system.is_system(path)


def _is_shown(path: str, access: Access) -> bool:
    real, closed = os.path.realpath(path), {*access.hidden, *access.withheld}
    return bool(nearest(real, dict(access.grants))) and not nearest(real, closed)


def _is_carried(key: str, value: str) -> bool:
    from ringfence.git.settings import is_harmless, takes_url

    if key == "safe.directory" or re.fullmatch(_LFS, f"{key}={value}"):
        return True
    # A URL may hold a password, and the sandbox has no key to sign with.
    is_private = (takes_url(os.fsencode(key)) and ":" in value) or key == "user.signingkey"
    return not is_private and is_harmless(os.fsencode(key), os.fsencode(value))


def _default_file(name: str) -> str:
    return f"{os.environ.get('XDG_CONFIG_HOME') or f'{home_folder()}/.config'}/git/{name}"


def _patterns(key: str, named: str | None, access: Access) -> str:
    """The text of the caller's file that `key` names, or else of git's default one."""
    path = _default_file(_PATTERN_FILES[key]) if named is None else os.path.expanduser(named)
    real, links = trace(os.path.join(access.workspace or "/", path))
    # A link that a sandbox made could lead to any of the user's files.
    is_planted = any(_is_writable(link, access) for link in links) and not _is_shown(real, access)
    if is_planted or nearest(real, set(access.hidden)):
        return ""
    try:
        with open(safefs.open_file(real), "rb") as file:
            is_file = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            data = file.read(MAX_PATTERNS + 1) if is_file else b""
    except OSError:
        return ""  # Git goes on without it, too.
    if len(data) > MAX_PATTERNS:
        raise PolicyError(
            f"git_settings: {real!r} is over 1 MiB; shorten it, or set git_settings=False"
        )
    return os.fsdecode(data and data.removesuffix(b"\n") + b"\n")


def _written(key: str, value: str) -> str:
    """One setting in the syntax of git's files."""
    section, _, rest = key.partition(".")
    subsection, has_subsection, name = rest.rpartition(".")
    header = f"{section} {_quoted(subsection)}" if has_subsection else section
    return f"[{header}]\n\t{name} = {_quoted(value)}\n"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
