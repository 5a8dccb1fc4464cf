"""A back end as the rest of ringfence sees it: a `Driver`, which turns a policy into a `Blueprint`.

Boxes are started from a blueprint. Blueprints are cached: policies that need the same isolation
get the same one, and so share one pool of boxes, and a policy that names no host path is planned
only once.
"""

from __future__ import annotations

import operator
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ringfence.errors import Unavailable
from ringfence.plan import network_config
from ringfence.plan.network_config import NO_NEEDS, Needs
from ringfence.platform import portable
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.backends.box import Box
    from ringfence.git.shown import ShownFile
    from ringfence.plan.spec import JobSpec
    from ringfence.result import Denial


LEVELS = ("none", "process", "container", "vm")
"""The levels of isolation, from weakest to strongest."""


class Finding(NamedTuple):
    """One line of `ringfence doctor`."""

    name: str
    ok: bool
    detail: str
    fix: str = ""  # A sentence; any further lines are commands to paste.


class Driver(ABC):
    """One back end. Ours subclass this; `backends.selection` adapts a third party's to it."""

    name: str
    level: str
    applies: ClassVar[frozenset[str]] = frozenset()
    """Which of `image`, `apparmor` and `selinux` it knows. It is never given the others."""

    @abstractmethod
    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        """The blueprint for `policy`; the same object for as long as the host stays the same.

        Raises `Unavailable`, with the reason and the fix, if any of it can't be enforced. The
        message starts with "FIELD: " if one field is the cause. "auto" then takes a weaker back
        end, so the contents of a folder that sandboxes write must raise `PolicyError` instead.
        """

    def prepared(self, policy: Policy, needs: Needs) -> Blueprint | None:
        """What `prepare` would return, if that is known without blocking."""
        return None

    @abstractmethod
    def diagnose(self) -> list[Finding]:
        """What this host offers the back end, and the fix for what it lacks."""

    def assess(self, policy: Policy) -> dict[str, str]:
        """The mechanism of each restriction."""
        return dict(self.prepare(policy).enforced)

    def describe(self, policy: Policy) -> dict[str, list[str]]:
        return self.prepare(policy).describe()


REMEMBERED = 32  # blueprints in each cache
_SHAPING = (
    *("non_root", "drop_capabilities", "no_new_privileges"),
    *("read_only", "noexec", "memory", "disk", "processes", "open_files", "stack", "cpus"),
    *("disk_rate", "python", "preload", "explain", "image", "apparmor", "selinux", "_home"),
)
shape = operator.attrgetter(*_SHAPING)
"""The fields of a policy, other than paths and network, that are fixed when a box starts."""


class Blueprint(ABC):
    """All that a box's isolation depends on. Its boxes are alike, so they can be started early."""

    backend: str
    enforced: dict[str, str]
    """The mechanism of each restriction."""
    cwd: str
    """The workspace's real path on the host, if any; also its path inside, but for `Box.cwd`."""
    python: str
    """The interpreter's path inside."""

    has_host_paths: bool = False
    starts_slowly: bool = False
    """`start` may block for more than a few milliseconds, so it gets a thread of its own."""
    copies_files: bool = False
    """`start` copies the host's files: it may block, and a box made early would be out of date."""
    is_billed: bool = False
    """Each box costs money, so none is made early unless the operator asks for that."""
    ends_terminal_input: bool = True
    """Ctrl-D on a box's terminals reads as the end of a file. If not, shell lines get no input."""
    confines_programs: bool = False
    """The kernel lets a job execute only the `programs` in its spec."""
    written_folders: Sequence[str] = ()
    """The host's paths that a box writes directly."""
    watched: Sequence[str] = ()
    """The paths in `written_folders` from which the host may execute something."""
    mounted_over: Mapping[str, tuple[int, int]] = MappingProxyType({})
    """The host's files that only a mount hides or protects, each with its device and inode."""
    masked_endpoints: Collection[str] = ()
    """The sockets and FIFOs in `mounted_over`. That the host removes one exposes nothing."""
    holds_back: bool = False
    """Changes to the `watched` paths go to a private layer, so they needn't be watched."""
    held_checkout: str | None = None
    """The checkout around the workspace, if git's changes to its other files go there too."""
    git_folder: str | None = None
    """The real path of the workspace's git folder, if that is outside it and granted with it."""
    git_files: Sequence[ShownFile] = ()
    """What stands in for git's files in an overlay. A copy has them in its `Replica`."""
    protected_paths: Sequence[str] = ()
    """The existing paths that the host may execute, in all that a box can change."""

    @abstractmethod
    def start(self, expected: str) -> Box:
        """Begin to start a box, without waiting for it.

        `expected` is the kind of job that the box may warm up for, if there is time to spare.
        """

    @abstractmethod
    def start_beside(self, other: Box) -> Box:
        """Begin to start a second box, which shares the files of `other`.

        That is how `elevate` works. `other` must have been prepared with `Needs.lends`.
        """

    @abstractmethod
    def describe(self) -> dict[str, list[str]]:
        """The plan, as printable lines under headings."""

    def explain(self, note: bytes) -> Denial | None:
        """The denial that a guest's NOTE frame stands for, if the policy asks to be told."""
        return None

    def vet(self, spec: JobSpec) -> Callable[[], None] | None:
        """Raise `Unavailable` for a job that the boxes can't run.

        A function that is returned must be called before the job is sent. It may take long, and
        counts toward no run's limits.
        """
        return None

    def protected(self, path: str) -> bool:
        """Whether the host may later execute the workspace's `path`, which is relative."""
        return False

    def is_current(self) -> bool:
        """Whether the host is unchanged in all that the plan of a plain policy depends on."""
        return False

    def retain(self) -> None:  # noqa: B027
        """The pool is going to start boxes from this blueprint, until it calls `retire`."""

    def retire(self) -> None:  # noqa: B027
        """Release what was kept to make the next start quick."""


def is_plain(policy: Policy) -> bool:
    """Whether the policy names nothing on the host, so that it needn't be planned each time."""
    named = policy.workspace or policy.read or policy.write or policy.hide or policy.devices
    return not (named or policy.image or policy.git_settings) and policy.seccomp == "default"


class PlanCache:
    """The blueprints that one back end has made lately."""

    def __init__(self) -> None:
        self.forget()
        portable.after_fork(self.forget)

    def recall(self, policy: Policy, needs: Needs) -> Blueprint | None:
        """The blueprint of a plain policy, if it is known and current. Nothing is planned."""
        if not (self._plain and is_plain(policy)):
            return None
        known = self._plain.get(_plain_key(policy, needs))
        return known if known and known.is_current() else None

    def obtain(
        self, policy: Policy, needs: Needs, key: object, make: Callable[[], Blueprint]
    ) -> Blueprint:
        """The known blueprint for `key`, or else a new one. `key` is what `policy` planned to."""
        with self._guard:
            blueprint = self._by_plan.pop(key, None) or make()
            self._by_plan[key] = blueprint
            if is_plain(policy):
                self._plain[_plain_key(policy, needs)] = blueprint
            for table in (self._by_plan, self._plain):
                if len(table) > REMEMBERED:
                    del table[next(iter(table))]
        return blueprint

    def forget(self) -> None:
        self._guard = threading.Lock()
        self._by_plan: dict[object, Blueprint] = {}
        self._plain: dict[object, Blueprint] = {}


def _plain_key(policy: Policy, needs: Needs) -> object:
    user = os.geteuid(), os.environ.get("HOME"), "non_root" in policy.named
    return shape(policy), user, network_config.plan(policy, needs), needs


class LinuxBackend(Driver):
    """A back end that needs Linux.

    Its module is imported on every platform, so it imports its Linux-only modules inside the two
    methods below.
    """

    def __init__(self) -> None:
        self.plan_cache = PlanCache()

    @abstractmethod
    def prepare_on_linux(self, policy: Policy, needs: Needs) -> Blueprint:
        """`prepare`, once the platform is known to be Linux."""

    @abstractmethod
    def diagnose_on_linux(self) -> list[Finding]:
        """`diagnose`, once the platform is known to be Linux."""

    def prepare(self, policy: Policy, needs: Needs = NO_NEEDS) -> Blueprint:
        if sys.platform != "linux":
            raise Unavailable(f"it needs Linux, and this is {sys.platform}; use a Linux VM")
        return self.prepare_on_linux(policy, needs)

    def prepared(self, policy: Policy, needs: Needs) -> Blueprint | None:
        return self.plan_cache.recall(policy, needs)

    def diagnose(self) -> list[Finding]:
        if sys.platform != "linux":
            return [Finding("Linux", False, f"this is {sys.platform}", "Use a Linux VM.")]
        return self.diagnose_on_linux()
