"""Which of the host's paths a policy opens and hides, for any back end. Links are resolved here."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ringfence import state
from ringfence.backends import protected
from ringfence.backends.callers_python import tools_own
from ringfence.errors import PolicyError
from ringfence.guest import globs
from ringfence.paths import nearest, within
from ringfence.policy import Policy, source_file

CREDENTIALS = (
    ".ssh .gnupg .aws .azure .kube .docker .oci .netrc .git-credentials .npmrc .yarnrc.yml .pypirc "
    ".pgpass .my.cnf .s3cfg .boto .vault-token .password-store .terraformrc .terraform.d .pki "
    ".mozilla .thunderbird .Xauthority .bash_history .zsh_history .python_history .psql_history "
    ".cargo/credentials .cargo/credentials.toml .gem/credentials .m2/settings.xml "
    ".gradle/gradle.properties .config/gcloud .config/gh .config/glab-cli .config/hub .config/op "
    ".config/rclone .config/sops .config/doctl .config/git/credentials"
    " .config/containers/auth.json "
    ".config/google-chrome .config/chromium .config/BraveSoftware .local/share/keyrings "
    ".cache/huggingface/token .cache/huggingface/stored_tokens .claude .claude.json "
    ".codex .gemini Library/Keychains"
).split()

MAX_HIDDEN = 4096
MAX_SEARCHED = 2_000_000
_MAX_LINKS = 40
# The sandbox has its own of these.
_OWN = ("/proc", "/dev", "/.ringfence")


class Grant(NamedTuple):
    path: str
    mode: str  # read, write or overlay


class Access(NamedTuple):
    workspace: str | None
    grants: list[Grant]
    links: dict[str, str]  # those on the way from the paths as written to the real ones
    hidden: list[str]  # by `hide`
    withheld: list[str]  # by default, unless the policy names them
    protected: list[str]  # read-only inside what is writable; some are links
    watched: list[str]  # where such files are, or could be made, in folders written directly
    credentials: tuple[str, ...] = ()  # those of `withheld` that are untracked, in the project
    dot_entries_of: str | None = None  # the real home folder, if its dot entries need naming
    repository: str | None = None  # the top of the checkout, if it is opened above the workspace
    git_folder: str | None = None  # the (shared) git folder, if it is granted outside the workspace

    def protects(self, path: str) -> bool:
        """Whether the host may later execute the workspace's `path`, which is relative."""
        return protected.covers(self.protected, self.workspace or "", path)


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
    wanted = [("read", path, "read") for path in policy.read]
    wanted += [("write", path, "write") for path in policy.write]
    if policy.workspace:
        mode = policy.workspace_mode
        mode = "read" if policy.read_only and mode == "write" else mode
        wanted.append(("workspace", policy.workspace, mode))
    traced = [(field, path, mode, *trace(path)) for field, path, mode in wanted]
    changeable = [real for _, _, mode, real, _ in traced if mode != "read"]
    modes: dict[str, str] = {}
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
    workspace = traced[-1][3] if policy.workspace else None
    shared = protected.linked_git_folder(workspace) if workspace else None
    if workspace and shared:
        modes.setdefault(shared, modes[workspace])
    hidden = _outermost(match_hidden(policy, workspace))
    for path in hidden:
        if path == "/" or within(path, "/proc") or path == "/dev":
            raise PolicyError(f"hide: {path!r} can't be hidden; remove it from hide")
    if workspace and any(within(workspace, path) for path in hidden):
        raise PolicyError(f"hide: it covers the workspace {workspace!r}; hide paths inside it")
    grants = [Grant(path, mode) for path, mode in modes.items()]
    masked = set(hidden)
    grants = [grant for grant in grants if not nearest(grant.path, masked)]
    withheld, (kept, watched) = _withheld(policy, grants), _protected(policy, grants)
    return Access(workspace, grants, links, hidden, withheld, kept, watched, git_folder=shared)


def _protected(policy: Policy, grants: list[Grant]) -> tuple[list[str], list[str]]:
    modes = {grant.path: grant.mode for grant in grants}
    roots = [path for path, mode in modes.items() if mode != "read" and os.path.isdir(path)]
    if not roots or policy.read_only:
        return [], []

    def mode_around(path: str) -> str:
        while (path := os.path.dirname(path)) != "/" and path not in modes:
            pass
        return modes.get(path, "read")

    # The home folder's own may be links into a root, as with a repository of dot files.
    places = [path for top in {*roots, home_folder()} for path in protected.places(top)]
    places += filter(None, [source_file(policy)])
    watched = [path for path in places if path not in modes and mode_around(path) == "write"]
    found: set[str] = set()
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
    return _outermost(p for p in found if mode_around(p) != "read"), sorted(set(watched))


def _links_in(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return [entry.path for entry in os.scandir(folder) if entry.is_symlink()]
    return []


def _check(field: str, path: str, real: str, links: Iterable[str], changeable: list[str]) -> None:
    if not os.path.exists(real):
        raise PolicyError(f"{field}: {path!r} does not exist; create it, or remove it from {field}")
    if any(within(real, own) for own in _OWN) and not within(real, "/dev/shm"):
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
    """The root is opened entry by entry, since the sandbox has entries of its own there."""
    if path != "/":
        yield path
        return
    for entry in os.scandir("/"):
        if entry.is_symlink():
            links[entry.path] = os.readlink(entry.path)
        elif entry.path not in _OWN:
            yield entry.path


def _withheld(policy: Policy, grants: list[Grant]) -> list[str]:
    if not grants:
        return []
    home = os.path.realpath(home_folder())
    named = {grant.path for grant in grants}
    paths = [f"{home}/{name}" for name in CREDENTIALS]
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


def match_hidden(policy: Policy, workspace: str | None) -> set[str]:
    found: set[str] = set()
    budget = iter(range(MAX_SEARCHED))
    for pattern in policy.hide:
        if os.path.isabs(pattern):
            tops = ["/"]
        elif globs.has_wildcard(pattern):
            # A relative glob holds in all that the policy opens for work, at any depth if bare.
            tops = [workspace, *policy.write] if workspace else [*policy.write, *policy.read]
            pattern = pattern if "/" in pattern.rstrip("/") else f"**/{pattern}"
            if not pattern.startswith("**"):
                tops.append(os.getcwd())
        else:
            tops = [os.getcwd(), *([workspace] if workspace else [*policy.write, *policy.read])]
        # Hiding a folder hides all that is in it, now and later.
        whole = pattern.removesuffix("/**")
        try:
            matches = (path for top in tops for path in globs.expand(top, whole, budget, _OWN))
            found.update(os.path.realpath(path) for path in matches if os.path.exists(path))
        except OSError:
            raise PolicyError(
                f"hide: {pattern!r} searches more than {MAX_SEARCHED} files; narrow it"
            ) from None
        if len(found) > MAX_HIDDEN:
            raise PolicyError(f"hide: more than {MAX_HIDDEN} paths match; hide their folders")
    return found


def _outermost(paths: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for path in sorted(paths, key=lambda path: path.split("/")):
        if not kept or not within(path, kept[-1]):
            kept.append(path)
    return kept
