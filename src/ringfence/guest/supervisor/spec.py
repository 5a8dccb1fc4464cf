"""The supervisor's plan, as types. The host makes it, and `marshal` carries it to the guest.

Import this module only under TYPE_CHECKING. Paths are bytes, as the supervisor reads them from a
program's memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypedDict


class CallNumbers(TypedDict):
    """Which system call has which number on this machine."""

    numbers: dict[str, int]
    """The calls that the supervisor makes by number, and those that fork."""
    names: dict[int, str]
    """The calls that seccomp hands to the supervisor."""
    usually_plain: dict[int, tuple[int, tuple[int, ...]]]
    """The calls that can often be left to the kernel: each one's kind, and its path arguments."""


class HidingPlan(TypedDict):
    """What keeps hidden paths in their places, and unchanged for git."""

    immovable: dict[bytes, tuple[bool, bool]]
    """The paths that can't be renamed: whether each is hidden, and whether it is in an overlay."""
    indexes: dict[bytes, tuple[tuple[bytes, ...], bool]]
    """For each of git's index files: the hidden paths in it, and whether it is in an overlay."""


class PrivateLayerPlan(TypedDict):
    """Where changes to protected files go, in folders that a sandbox writes directly."""

    folder: bytes
    grants: dict[bytes, bool]
    """Whether each granted path is written directly."""
    workspace: bytes
    checkout: bytes
    """The git checkout around a written workspace, in which git's changes are held back."""
    renames: list[int]
    removals: list[int]
    """The numbers of the calls that can rename or remove a folder."""
    known: list[bytes]
    """The protected paths that the host found, some of which `rule` doesn't match."""
    rule: bytes
    """A regular expression whose match ends where an outermost protected path does."""
    holder: bytes
    """A regular expression for the folders that would have a protected file in them."""
    configs: list[bytes]
    """Git's config files, in which tokens are masked."""
    skipped: dict[bytes, list[bytes]]
    """The hidden paths in each of git's index files."""
    masked: bool
    """Whether a config has a token in it already."""
    logs: list[bytes]
    """Git's logs that have a token in them."""


class SupervisorPlan(CallNumbers, HidingPlan):
    view: dict[str, object]
    """`vars` of the `View`, which says what is allowed at each path."""
    guards: bool
    """Whether the supervisor makes every change to a file itself."""
    opens_all: bool
    """Whether it makes every open itself, to keep the host's FIFOs shut."""
    grants: list[bytes]
    hidden: list[bytes]
    own: tuple[bytes, ...]
    """The sandbox's own directories on the host."""
    ownership: tuple[dict[bytes, bool], dict[bytes, bool]]
    """`Ownership`'s arguments, which tell the host's FIFOs and sockets from the sandbox's."""
    private: PrivateLayerPlan | None
    new_credentials: tuple[bytes, bytes | None, list[bytes]] | None
    """`NewCredentials`' arguments, if some of the project is used directly."""
    far_links: bool
    """Whether the kernel would follow some copied link to another place than the view does."""
    seed: dict[bytes, int]
    """More rights, for the one job that puts `files` into a read-only workspace."""
    texts: dict[bytes, bytes]
    """The content of made-up files, such as /etc/passwd."""
    listings: bytes
    """A folder in which the supervisor builds the folders that it shows in place of real ones."""
    scripts: str
    sockets: list[bytes]
    """The host's unix sockets that a program may connect to."""
    network: str
    """The mode. With "host", the supervisor leaves the network alone."""
    ports: tuple[Sequence[int], Sequence[int]]
    """The ports that lead to the proxy: for other hosts, and for the host's loopback."""
    processes: int | None
    """The limit on processes, if no cgroup holds it."""
    landlock: int
    """The version of the kernel's Landlock ABI."""
    explain: bool
    observed: Mapping[int, tuple[str, int, int]]
    """For `explain`: the calls that are only looked at."""
