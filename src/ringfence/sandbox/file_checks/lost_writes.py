"""Reports work that a program left in scratch space where it looks like the host's own folder.

With a project in `~`, `../feat` is in the sandbox's scratch home: the write succeeds, and is gone
when the sandbox ends. So after each run the host lists the scratch folders that are above a granted
path, and looks where git's records say that its worktrees are, and where the supervisor saw files
moved to. All of that is hostile: no link is followed, and the work is bounded.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ringfence import loop, safefs, waiting
from ringfence.errors import SandboxError
from ringfence.paths import nearest, within
from ringfence.plan.access import home_folder
from ringfence.policy import Policy
from ringfence.result import Denial
from ringfence.sandbox.connection import Connection

if TYPE_CHECKING:
    from ringfence.workspace.dependents import ScratchFile
    from ringfence.workspace.rescue import Rescue

MAX_REPORTED = 20  # paths, in a sandbox's life
MAX_LISTED = 1000  # names, of one folder
MAX_SEARCHED = 2000  # names beneath new folders, after one run
_MAX_POINTER, _MAX_MOVES = 8192, 4 << 20  # bytes of a worktree's record, and of the list of moves

_TEMP_FOLDERS = ("/tmp", "/dev/shm")
_CACHE = re.compile(r"__pycache__|(.*[-_.])?caches?", re.IGNORECASE)
# What tools make in a home folder by themselves, besides dot entries.
_TOOLS_OWN = frozenset({"go", "nltk_data", "scikit_learn_data", "seaborn-data", "snap"})
# Their dot entries, besides those that are named after a program on the PATH.
_TOOLS_DOT_ENTRY = re.compile(
    r"""\.(?:
      .*(?:history|hst|hsts|[a-z]{2}rc|conf|config|info|lock|pid|profile|_logout|_repl.*)
    | (?:zcompdump|sudo_as_admin|xsession|xauthority|bash_|zsh|git-|rdata|python|node|ansible).*
    | android|asdf|aspnet|astropy|aws|azure|bazel.*|bun|bundle|cabal|cargo|claude|clojure|cmake
    | cocoapods|codex|composer|conan2?|conda|continuum|corepack|cpanm?|cpcache|cursor|dart.*|dbus
    | deno|docker|dotnet|duckdb|electron.*|emacs\.d|expo|flutter.*|fonts|gem|gemini|ghc|ghcup
    | gitlibs|gnupg|gradle|groovy|gsutil|helm|hex|huggingface|imageio|ipython|ivy2|java|jdks|julia
    | jupyter|kaggle|keras|konan|kotlin|kube|lein|local|luarocks|m2|mamba|matplotlib|mix|mono
    | mozilla|netrc|npm|nuget|nv|nvm|ollama|opam|openjfx|pdm|pip|pixi|pki|platformio|pnpm.*|poetry
    | pulumi|pyenv|pylint\.d|rbenv|rnd|rustup|rvm|rye|sbt|sdkman|selected_editor|sonar|ssh|stack
    | streamlit|subversion|swiftpm|templateengine|terraform\.d|texlive\d*|torch|triton|vim
    | virtualenvs|volta|vscode.*|w3m|wine|yarn
    )(?:\.(?:json|toml|ya?ml|tmp|bak|backup|lock))*""",
    re.IGNORECASE | re.VERBOSE,
)
_TEMP_NAME = re.compile(
    r"\.|te?mp|(pytest-of|pip|npm|yarn|uv|tsx|go-build|hsperfdata|cargo-install|rustc)[-_\d]|jest"
    r"|.*([-_.](?=\w*([A-Z]|\d[a-z]))\w{6,}|\d{6})$"  # as mkdtemp ends one
)


class LostWrites:
    def __init__(self, connection: Connection, policy: Policy) -> None:
        self._connection, self._home = connection, os.path.realpath(home_folder())
        written = [*filter(None, [policy.workspace]), *policy.write]
        self._beside_work = {os.path.dirname(os.path.realpath(path)) for path in written}
        self._granted = {os.path.realpath(path) for path in (*written, *policy.read)}
        self._folders = {self._home} if written else set()
        for path in self._granted:
            while (path := os.path.dirname(path)) != os.path.dirname(path):
                if path in self._beside_work or not self._is_in_dot_folder(path):
                    self._folders.add(path)
        with _closing(self._open_scratch()) as tops:
            self._known = {path for path, _, _ in self._entries(tops)}  # mount points, mostly
        self._has_work = bool(written)
        self._work: set[str] = set()
        self._unreported: list[str] = []
        self._rescue: Rescue | None = None
        self._lock = waiting.Lock()
        self._reports_left = MAX_REPORTED
        self._names_left = 0

    async def after_run(self) -> list[Denial]:
        with loop.lock, _closing(self._open_scratch()) as tops:
            if not tops:
                return []
            self._find(tops)
            moved, found, self._unreported = self._moved(tops), self._unreported, []
        saved = (await self._save(moved))[:MAX_REPORTED] if moved else []
        named = [denial.target for denial in saved]
        denials: list[Denial] = []
        for path in found:
            if self._reports_left and not any(within(each, path) for each in named):
                self._reports_left -= 1
                named.append(path)
                denials.append(_denial(path))
        return saved + sorted(denials, key=lambda denial: denial.target)

    def scratch_files(self) -> Iterator[ScratchFile]:
        """The files that count as lost work, which a run may still be adding to. It may block."""
        with loop.lock, _closing(self._open_scratch()) as tops:
            if tops:
                self._find(tops)
            work = sorted(self._work)
        if work:
            from ringfence.workspace import rescue

            yield from rescue.scratch_files(self._open_scratch(), work)

    async def _save(self, moved: set[str]) -> list[Denial]:
        from ringfence.workspace.rescue import Rescue

        async with self._lock:
            rescue = self._rescue = self._rescue or Rescue()
            return await waiting.offload(
                lambda: rescue.save(self._open_scratch(), moved), finish=True
            )

    def _open_scratch(self) -> dict[str, int]:
        with loop.lock, contextlib.suppress(OSError):
            return {} if self._connection.closed else self._connection.box.open_scratch()
        return {}

    def _find(self, tops: dict[str, int]) -> None:
        """Record new paths in scratch space that look like the user's work, worktrees first."""
        self._names_left = MAX_SEARCHED
        found = [path for path in self._worktrees(tops) if path not in self._known]
        self._known.update(found)
        for path, folder, entry in self._entries(tops):
            is_new = path not in self._known and len(self._work) + len(found) < MAX_LISTED
            if is_new and self._is_work(path, folder, entry):
                found.append(path)
        self._known.update(found)
        self._work.update(found)
        self._unreported += found

    def _top_of(self, path: str, tops: dict[str, int]) -> str:
        """The scratch folder that has `path`, or "" if it isn't in scratch space."""
        top = nearest(path, tops)
        return "" if not top or within(nearest(path, self._granted) or "/", top) else top

    def _worktrees(self, tops: dict[str, int]) -> list[str]:
        """The linked worktrees in scratch space, of the repositories that the sandbox writes."""
        found = set()
        for real, fd, path in self._git_folders() if self._has_work else ():
            with contextlib.suppress(OSError), _opened(fd, f"{path}/worktrees") as records:
                for name in (entry.name for entry in _list(records)):
                    back = _read(records, f"{name}/gitdir", _MAX_POINTER).removesuffix("\n")
                    back = os.path.normpath(os.path.join(real, "worktrees", name, back))
                    place = os.path.dirname(back)
                    top = "" if "\0" in back else self._top_of(place, tops)
                    if top and _is_linked_worktree(tops[top], place[len(top) :]):
                        found.add(place)
        return sorted(found)[:MAX_REPORTED]

    def _git_folders(self) -> Iterator[tuple[str, int, str]]:
        """Where git's records may be: each real path, with a descriptor and a path beneath it."""
        box, blueprint = self._connection.box, self._connection.blueprint
        # A written folder is a git folder if the workspace is a worktree or a subfolder.
        direct = [f"{top}{end}" for top in blueprint.written_folders for end in ("/.git", "")]
        places = [
            (box.open_layer, {f"{blueprint.cwd}/.git": ".git"}),
            (box.open_git_layer, {blueprint.git_folder: ""} if blueprint.git_folder else {}),
            (box.open_private_layer, {p: f"files{p}" for p in direct if blueprint.holds_back}),
            (lambda: os.open("/", os.O_RDONLY), {path: path for path in direct}),
        ]
        for open_place, paths in places:
            with contextlib.suppress(OSError, SandboxError):
                if paths and (place := open_place()) is not None:
                    fd = place if isinstance(place, int) else place.fd
                    with safefs.Closing(fd):
                        yield from ((real, fd, path) for real, path in paths.items())

    def _moved(self, tops: dict[str, int]) -> set[str]:
        """Where in scratch space the files of directly written folders were moved to."""
        listed, connection = "", self._connection
        with contextlib.suppress(OSError):
            if (
                connection.blueprint.holds_back
                and (fd := connection.box.open_private_layer()) is not None
            ):
                with safefs.Closing(fd):
                    listed = _read(fd, "moved", _MAX_MOVES)
        found = {
            path
            for path in listed.split("\0")[:-1]
            if path == os.path.normpath(path) and (top := self._top_of(path, tops))
            if not any(map(_is_cache, path[len(top) :].split("/")[:-1]))
        }
        return {path for path in found if not nearest(os.path.dirname(path).rstrip("/"), found)}

    def _is_in_dot_folder(self, path: str) -> bool:
        return path.startswith(f"{self._home}/.")

    def _entries(self, tops: dict[str, int]) -> Iterator[tuple[str, int, os.DirEntry[str]]]:
        """Those of the watched folders, each with its path inside and its folder's descriptor."""
        for path in self._folders:
            if top := self._top_of(path, tops):
                with contextlib.suppress(OSError), _opened(tops[top], path[len(top) :]) as fd:
                    yield from ((f"{path}/{entry.name}", fd, entry) for entry in _list(fd))

    def _is_work(self, path: str, folder: int, entry: os.DirEntry[str]) -> bool:
        above, name = os.path.split(path)
        is_folder = entry.is_dir(follow_symlinks=False)
        if is_folder and name[0] != "." and _is_linked_worktree(folder, name):
            return True
        if _is_cache(name) or (is_folder and _has(folder, name, "CACHEDIR.TAG")):
            return False
        if above == self._home:
            counts = not _is_a_tools_own(name)
        elif above in _TEMP_FOLDERS or self._is_in_dot_folder(above):
            # Every tool writes in these, so only a named folder right beside the work counts.
            counts = is_folder and above in self._beside_work and not _TEMP_NAME.match(name)
        else:
            counts = True
        if counts and is_folder:
            return self._holds_a_file(folder, name)
        return counts and entry.is_file(follow_symlinks=False)

    def _holds_a_file(self, folder: int, name: str) -> bool:
        """Whether the folder `name` has a regular file beneath it, or that can't be told."""
        pending = [name]
        for path in pending:
            self._names_left -= path.count("/")  # Each level is opened again.
            if self._names_left <= 0:
                return True
            try:
                with _opened(folder, path) as fd:
                    for entry in _list(fd):
                        self._names_left -= 1
                        if entry.is_file(follow_symlinks=False):
                            return True
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(f"{path}/{entry.name}")
            except OSError as error:
                return not isinstance(error, FileNotFoundError)
        return False


def _is_cache(name: str) -> bool:
    return bool(_CACHE.fullmatch(name))


def _is_a_tools_own(name: str) -> bool:
    """Whether a tool makes this entry of the home folder by itself."""
    if name[0] != ".":
        return name in _TOOLS_OWN
    return bool(_TOOLS_DOT_ENTRY.fullmatch(name) or shutil.which(name[1:]))


@contextlib.contextmanager
def _closing(fds: dict[str, int]) -> Iterator[dict[str, int]]:
    try:
        yield fds
    finally:
        for fd in fds.values():
            os.close(fd)


def _read(folder: int, path: str, most: int) -> str:
    """Up to `most` bytes of a file, as text. Empty if it can't be read."""
    above, name = os.path.split(path)
    with (
        contextlib.suppress(OSError),
        _opened(folder, above) as fd,
        safefs.Closing(safefs.open_file(name, fd)) as file,
    ):
        return os.fsdecode(os.read(file, min(most, os.fstat(file).st_size)))
    return ""


def _opened(top: int, path: str) -> safefs.Closing:
    """The final "." opens the folder anew, so that it can be listed even if `path` is empty."""
    return safefs.folder_at(top, f"{path}/.")


def _list(fd: int) -> list[os.DirEntry[str]]:
    with os.scandir(fd) as scan:
        return list(itertools.islice(scan, MAX_LISTED))


def _has(folder: int, name: str, path: str) -> bool:
    above, last = os.path.split(f"{name}/{path}")
    with contextlib.suppress(OSError), _opened(folder, above) as fd:
        os.lstat(last, dir_fd=fd)
        return True
    return False


def _is_linked_worktree(folder: int, name: str) -> bool:
    """A clone, which tools make in temp folders, has a folder at `.git`."""
    return _has(folder, name, ".git") and not _has(folder, name, ".git/HEAD")


def _denial(path: str) -> Denial:
    flag = f"--write {shlex.quote(path) if path.isprintable() else '…'}"
    fix = (
        "it is in the sandbox's scratch space, and is lost when the sandbox ends; write it inside "
        f"the workspace, or make it on the host first and add it to write ({flag})"
    )
    return Denial("write", path, fix)
