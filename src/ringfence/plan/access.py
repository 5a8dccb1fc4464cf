"""Which of the host's paths a policy opens and hides, for any back end. Links are resolved here."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from ringfence import state
from ringfence.credential_names import IN_HOME, is_credential
from ringfence.errors import PolicyError
from ringfence.paths import nearest, within
from ringfence.plan.system import OWN_FOLDERS, tools_own
from ringfence.policy import Policy, source_file

if TYPE_CHECKING:
    from ringfence.git.shown import ShownFile

_MAX_LINKS = 40
# Not among the hidden dot entries, if the home folder is itself the workspace.
_OF_CHECKOUT = (".git", ".gitignore", ".gitattributes", ".gitmodules")


Mode = Literal["read", "write", "overlay"]
_MODES: dict[str, Mode] = {"read": "read", "write": "write", "overlay": "overlay"}


class Grant(NamedTuple):
    path: str
    mode: Mode


class Access(NamedTuple):
    """The host's real paths as a policy treats them. Every back end plans from this."""

    workspace: str | None
    grants: list[Grant]
    links: dict[str, str]  # those on the way from the paths as written to the real ones
    hidden: list[str]  # by the policy's `hide`
    withheld: list[str]  # hidden by default, unless the policy names them
    protected: list[str]  # read-only inside what is writable; some are links
    watched: list[str]  # where such files are, or could be made, in folders written directly
    credentials: tuple[str, ...] = ()  # those of `withheld` that are untracked, in the project
    shown_credentials: tuple[str, ...] = ()  # the project's other paths with such a name
    expected_credentials: tuple[str, ...] = ()  # where the user is likely to make one
    dot_entries_of: str | None = None  # the real home folder, if its dot entries need naming
    repository: str | None = None  # the top of the checkout, if it is opened above the workspace
    git_folder: str | None = None  # the (shared) git folder, if it is granted outside the workspace
    installed: tuple[str, ...] = ()  # those of `withheld` that lie in the tools that `dev` found
    git_files: tuple[ShownFile, ...] = ()  # what stands in for git's own, such as a masked config
    absent: tuple[str, ...] = ()  # protected paths yet to be made, such as git's `core.hooksPath`

    def with_tokens(self) -> list[str]:
        """Git's files that hold a credential, and are in no overlay."""
        from ringfence.git.shown import INDEX

        modes = dict[str, str](self.grants)
        paths = (file.path for file in self.git_files if file.kind != INDEX)
        return [path for path in paths if modes.get(nearest(path, modes)) != "overlay"]

    def is_new_credential(self, path: str) -> bool:
        """Whether the real `path` is named like a credential of the project's that isn't shown."""
        if not (root := self.repository or self.workspace) or not path.startswith(f"{root}/"):
            return False
        return is_credential(path[len(root) + 1 :]) and path not in self.shown_credentials

    def protects(self, path: str) -> bool:
        """Whether the workspace's relative `path` is hidden, or the host may later execute it."""
        from ringfence.plan import protected

        whole = f"{self.workspace}/{path}"
        if whole.startswith(hidden := tuple(self.hidden)) and nearest(whole, hidden):
            return True
        return protected.covers((*self.protected, *self.absent), self.workspace or "", path)


def home_folder() -> str:
    home = os.path.normpath(os.path.expanduser("~"))
    usable = os.path.isabs(home) and home.strip("/") and not within(home, "/dev")
    return home if usable else "/home/sandbox"


def trace(path: str) -> tuple[str, dict[str, str]]:
    """The real path, and each link that leads to it with its text."""
    real, rest = "/", path.split("/")[::-1]
    links: dict[str, str] = {}
    for _ in range(_MAX_LINKS):
        while rest:
            step = os.path.normpath(os.path.join(real, rest.pop()))
            if os.path.islink(step):
                break
            real = step
        else:
            return real, links
        links[step] = text = os.readlink(step)
        real = "/" if text.startswith("/") else real
        rest += text.split("/")[::-1]
    raise PolicyError(f"{path!r} leads through too many links; name the real path")


def resolve_access(policy: Policy) -> Access:
    reals, modes, links = _named_paths(policy)
    workspace = reals[-1] if policy.workspace else None
    named, home, since = set(modes), os.path.realpath(home_folder()), time.time_ns()
    top, git_folder = _repository(policy, workspace, home) if workspace else (None, None)
    if top and not nearest(top, modes):
        modes[top] = "read"
    if workspace and git_folder:
        modes.setdefault(git_folder, modes[workspace])
    hidden = _outermost(match_hidden(policy, workspace, top))
    for path in hidden:
        if path == "/" or within(path, "/proc") or path == "/dev":
            raise PolicyError(f"hide: {path!r} can't be hidden; remove it from hide")
    if workspace and any(within(workspace, path) for path in hidden):
        raise PolicyError(f"hide: it covers the workspace {workspace!r}; hide paths inside it")
    masked = set(hidden)
    modes = {path: mode for path, mode in modes.items() if not nearest(path, masked)}
    grants = [Grant(path, mode) for path, mode in modes.items()]
    withheld = _withheld(policy, modes)
    # To name "/" is to ask for the whole machine, with the tools in the home folder.
    hides_dots = any(within(home, real) and real != "/" for real in reals)
    dot_links: list[str] = []
    if hides_dots:
        dot_entries, dot_links = _dot_entries(home, modes, workspace)
        withheld += dot_entries
    found, shown, expected = list[str](), list[str](), list[str]()
    if workspace:
        from ringfence.plan import credentials

        unseen = masked.union(path for path in withheld if not within(workspace, path))
        found, shown, expected = credentials.find(top or workspace, workspace, named, unseen, since)
    installed = _in_tools(policy, modes, withheld) if policy._found else []
    withheld = _not_yet_covered({*withheld, *found, *installed}, modes)
    kept, watched, absent = _protected(policy, grants, top, dot_links)
    bounds = {*withheld, *modes}
    access = Access(
        workspace,
        grants,
        links,
        hidden,
        withheld,
        [path for path in kept if nearest(path, bounds) in modes],
        watched,
        credentials=tuple(sorted(set(found).intersection(withheld))),
        shown_credentials=tuple(shown),
        expected_credentials=tuple(expected),
        dot_entries_of=home if hides_dots else None,
        repository=top,
        git_folder=git_folder if git_folder in modes else None,
        installed=tuple(installed),
        absent=tuple(absent),
    )
    if not grants:
        return access
    from ringfence.plan import gitview

    project = [*filter(None, (workspace, top))]
    git_files = gitview.find(modes, {*hidden, *withheld}, project, access.git_folder, since)
    return access._replace(git_files=git_files)


def named_grants(policy: Policy) -> list[tuple[str, str, Mode]]:
    """The field, the path as written and the mode of each grant, with the workspace last."""
    wanted: list[tuple[str, str, Mode]] = [("read", path, "read") for path in policy.read]
    wanted += [("write", path, "write") for path in policy.write]
    if policy.workspace:
        mode = _MODES[policy.workspace_mode]
        mode = "read" if policy.read_only and mode == "write" else mode
        wanted.append(("workspace", policy.workspace, mode))
    return wanted


def _named_paths(policy: Policy) -> tuple[list[str], dict[str, Mode], dict[str, str]]:
    """The named paths' real ones, workspace last; each grant's mode; and the links on the way."""
    traced = [(field, path, mode, *trace(path)) for field, path, mode in named_grants(policy)]
    changeable = [real for _, _, mode, real, _ in traced if mode != "read"]
    modes: dict[str, Mode] = {}
    links: dict[str, str] = {}
    for field, path, mode, real, on_the_way in traced:
        _check(field, path, real, on_the_way, changeable)
        if mode != "read" and _holds_compiled_code(real):
            raise PolicyError(
                f"{field}: {path!r} is where ringfence keeps compiled code, which the host runs; "
                "open it with `read`, or name another folder"
            )
        modes.update(dict.fromkeys(_spread(real, on_the_way), mode))
        links.update(on_the_way)
    return [real for _, _, _, real, _ in traced], modes, links


def _repository(policy: Policy, workspace: str, home: str) -> tuple[str | None, str | None]:
    """The checkout's top and its git folder, each only if it is to be opened with `workspace`."""
    from ringfence.plan import protected

    whole = policy.whole_repository
    found = protected.around(workspace, home) if whole else protected.at(workspace)
    if not found or within(found.git_folder, workspace):
        return None, None
    stores = [f"{home}/{name}" for name in IN_HOME] + [state.state_root()]
    if found.top == workspace:
        return None, found.git_folder
    if any(within(found.top, os.path.realpath(store)) for store in stores):
        return None, None
    return found.top, found.git_folder


def _dot_entries(
    home: str, modes: dict[str, Mode], workspace: str | None
) -> tuple[list[str], list[str]]:
    """The real paths behind the home folder's dot entries, and the links that lead to them."""
    if not (homes_grant := nearest(home, modes)):
        return [], []
    try:
        names = [name for name in os.listdir(home) if name.startswith(".")]
    except FileNotFoundError:
        return [], []
    except OSError as error:
        raise PolicyError(
            f"{home!r} can't be searched for dot entries to hide ({error.strerror}); make it "
            "readable, or name folders inside it"
        ) from None
    spared = _OF_CHECKOUT if workspace == home else ()
    entries = [f"{home}/{name}" for name in names if name not in spared]
    if os.path.realpath(f"{home}/.config") not in modes:
        entries += _links_in(f"{home}/.config")  # Where managers of dot files put most of theirs.
    found, links = [], list[str]()
    for entry in entries:
        with contextlib.suppress(PolicyError):  # A loop of links leads nowhere.
            real, on_the_way = trace(entry)
            links += on_the_way
            # What a link leads to in a folder that is named apart stays as that folder is.
            is_part = nearest(real, modes) == homes_grant and not within(home, real)
            if is_part and os.path.exists(real):
                found.append(real)
    return found, links


def _in_tools(policy: Policy, modes: dict[str, Mode], withheld: list[str]) -> list[str]:
    """The user's own files in the tools that a preset found, unless another grant opens them."""
    from ringfence.policy.toolchains import private_files

    tools = {os.path.realpath(path) for path in policy._found.intersection(policy.read)}
    others = modes.keys() - tools
    bounds = {*others, *withheld}
    return [path for path in private_files(tools) if nearest(path, bounds) not in others]


def _not_yet_covered(withheld: set[str], modes: dict[str, Mode]) -> list[str]:
    """The withheld paths that no other one covers, unless a grant in between opens them again."""
    bounds = {*withheld, *modes}
    return sorted(p for p in withheld if nearest(os.path.dirname(p), bounds) not in withheld)


def _protected(
    policy: Policy, grants: list[Grant], checkout: str | None, links: list[str]
) -> tuple[list[str], list[str], list[str]]:
    """The protected paths, those to watch, and missing ones that no pattern would protect."""
    modes = {grant.path: grant.mode for grant in grants}
    roots = [path for path, mode in modes.items() if mode != "read" and os.path.isdir(path)]
    if not roots or policy.read_only:
        return [], [], []
    from ringfence.plan import protected

    def mode_around(path: str) -> str:
        while (path := os.path.dirname(path)) != "/" and path not in modes:
            pass
        return modes.get(path, "read")

    # Protected files in the home folder may be links into a writable grant, as with a repository of
    # dot files.
    tops = {*roots, home_folder(), *filter(None, [checkout])}
    places = [path for top in tops for path in protected.places(top)]
    places += filter(None, [source_file(policy)])
    odd = (p for p in places if not protected.is_protected(p[1:]) and not os.path.exists(p))
    absent = sorted({p for p in map(os.path.realpath, odd) if mode_around(p) != "read"})
    watched = [p for p in (*places, *absent) if p not in modes and mode_around(p) == "write"]
    found = set(links)
    for path in places:
        if os.access(path, os.F_OK, follow_symlinks=False):
            for each in (path, *_links_in(path)):
                with contextlib.suppress(PolicyError):  # A loop of links leads nowhere.
                    real, on_the_way = trace(each)
                    if real not in modes:
                        found.update(on_the_way, [real] if os.path.exists(real) else [])
    # A link on the way to the state folder could be aimed at compiled code of a sandbox's making.
    found.update(trace(state.state_root())[1])
    for real, on_the_way in map(trace, tools_own()):
        found.update(on_the_way, [real] if real not in modes else [])
    return _outermost(p for p in found if mode_around(p) != "read"), sorted(set(watched)), absent


def _links_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return [entry.path for entry in os.scandir(folder) if entry.is_symlink()]
    return []


def _check(field: str, path: str, real: str, links: Iterable[str], changeable: list[str]) -> None:
    if not os.path.exists(real):
        raise PolicyError(f"{field}: {path!r} does not exist; create it, or remove it from {field}")
    if any(within(real, own) for own in OWN_FOLDERS) and not within(real, "/dev/shm"):
        raise PolicyError(f"{field}: a sandbox has its own {real}; name devices in `devices`")
    if field == "workspace" and real == "/":
        raise PolicyError('workspace: "/" can\'t be a workspace; use read=["/"] or write=["/"]')
    for link in links:
        # An earlier sandbox, or the author of a cloned repository, could have aimed it anywhere.
        folder = next((folder for folder in changeable if within(link, folder)), None)
        if folder and not within(real, folder):
            raise PolicyError(
                f"{field}: {link!r} is a link, in a folder that sandboxes can change, that leads "
                f"out of it; if you mean to open {real!r}, name that"
            )


def _holds_compiled_code(real: str) -> bool:
    """Whether naming this path would lift the mask from the cache of `wasm`."""
    roots = [os.path.realpath(root) for root in (state.state_root(), state.fallback_root())]
    return any(real == root or within(real, f"{root}/wasm") for root in roots)


def _spread(path: str, links: dict[str, str]) -> Iterator[str]:
    """The paths to grant for `path`. "/" is granted by entry, as the sandbox has its own there."""
    if path != "/":
        yield path
        return
    for entry in os.scandir("/"):
        if entry.is_symlink():
            links[entry.path] = os.readlink(entry.path)
        elif entry.path not in OWN_FOLDERS:
            yield entry.path


def _withheld(policy: Policy, named: Collection[str]) -> list[str]:
    if not named:
        return []
    home = os.path.realpath(home_folder())
    paths = [f"{home}/{name}" for name in IN_HOME]
    if policy.audit not in (None, "default"):  # That one is in the state folder.
        from ringfence.audit.place import generations

        # Read-only isn't enough: whoever can open the log can lock it, and so stop the record.
        paths += generations(policy.audit)
    found = [os.path.realpath(path) for path in paths if os.path.exists(path)]
    ours = [state.state_root(), state.fallback_root()]
    if any(within(os.path.realpath(root), path) for root in ours for path in named):
        state.state_folder("scratch")  # It has to exist to be masked.
    found += [os.path.realpath(root) for root in ours if os.path.exists(root)]
    return [path for path in found if path not in named]


def match_hidden(policy: Policy, workspace: str | None, checkout: str | None = None) -> set[str]:
    """The real paths that `hide` matches. `checkout` is opened too, above the workspace."""
    if not policy.hide:
        return set()
    from ringfence.plan import hide_patterns

    return hide_patterns.match(policy, workspace, checkout)


def _outermost(paths: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for path in sorted(paths, key=lambda path: path.split("/")):
        if not kept or not within(path, kept[-1]):
            kept.append(path)
    return kept
