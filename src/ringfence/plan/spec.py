"""The types of what the host sends to a shim or a guest: a sandbox's plan, and each job's spec.

They travel through `marshal`, so they are TypedDicts of plain values. Import this module only
under TYPE_CHECKING: a guest doesn't have it, and a default run needn't load it.

A plan is named for the process that reads it. The host is trusted, so no reader validates one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from ringfence.guest.supervisor.spec import SupervisorPlan

Ids: TypeAlias = tuple[int, int]
"""A uid and a gid."""
Inode: TypeAlias = tuple[int, int]
"""A device number and an inode number."""
MountFields: TypeAlias = tuple[Any, ...]
"""`tuple(mount)` of a `linux.mounts.Mount`, since `marshal` refuses a NamedTuple."""
LandlockRules: TypeAlias = Sequence[tuple[str, int]]
"""Paths, each with the access that is allowed beneath it."""
Ports: TypeAlias = tuple[Sequence[int], Sequence[int]]
"""Where the proxy listens inside: at every address, and at localhost only."""
PathCalls: TypeAlias = dict[int, tuple[str, int, int]]
"""By call number: its kind, and the positions of its folder descriptor (or -1) and its path."""


# The fork server.


class ForkServerSettings(TypedDict):
    caller: int  # a pid; the fork server ends when that process does
    kind: str  # "native" or "landlock"
    privileged: bool  # it can make pid namespaces without a user namespace
    preload: list[str]
    stack: int  # RLIMIT_STACK, or -1 for none


# Guests on the caller's machine.


class GuestSpec(TypedDict):
    """What every guest is told."""

    env: dict[str, str]  # of every job
    cwd: str
    scripts: str  # the folder for the jobs' source files
    tools: str  # the path of the tool socket, or "" for none


class DirectSpec(GuestSpec):
    """For `guest.direct`, a plain subprocess: the basic, none and seatbelt back ends."""

    expected: str  # the kind of job to warm up for, or ""
    preload: list[str]
    stack: int | None
    mark: str  # identifies the sandbox's processes on macOS
    rlimits: list[tuple[int, int]]
    no_new_privileges: bool


class ConfinedSpec(GuestSpec):
    """What every guest is told that installs seccomp filters."""

    host_user: Ids | None  # the unprivileged user that a root caller's sandbox becomes
    landlock: int  # the ABI version to use, or 0 for no Landlock
    seccomp: Sequence[bytes]  # BPF programs for each job, in the order of installation
    rlimits: list[tuple[int, int]]  # for each job; -1 stands for the hard limit
    network: str  # "none", "proxy" or "host"
    ports: Ports


class LandlockSpec(ConfinedSpec):
    """For `confine.landlock_only`: a guest among the host's own files and processes."""

    supervisor: SupervisorPlan


class IsolatedSpec(ConfinedSpec):
    """What every guest is told that has a mount namespace of its own."""

    rules: LandlockRules
    drop_capabilities: bool
    no_new_privileges: bool
    observed: PathCalls | None  # for `explain`
    supervisor: SupervisorPlan | None
    seed: str  # where a read-only workspace can be filled, or ""
    python: tuple[str, ...]  # the command that runs Python code in an image, or ()


class NativeOptions(TypedDict, total=False):
    cgroups: int  # how many cgroup descriptors come with the plan; the box adds it
    shim: str  # a module whose `start` runs in place of the guest


class NativeSpec(IsolatedSpec, NativeOptions):
    """For `confine.native`."""

    template: bytes  # the mounts that all boxes of a blueprint share: marshalled `MountFields`
    mounts: list[MountFields]  # those that each box makes anew
    tmpfs: str  # the mount options of scratch space, or "" if that is on disk
    user: Ids  # inside the user namespace
    lends: bool  # a second box may share this one's files
    labels: Sequence[tuple[str, str]]  # "apparmor" or "selinux", and the label


class RunscLaunch(TypedDict):
    argv: list[str]
    config: bytes  # the OCI bundle's config.json
    read_only: bool  # the root
    seeds: bool  # the workspace is read-only, and has to be filled
    guest: bytes  # a marshalled `GvisorGuestSpec`


class GvisorShimSpec(NativeSpec):
    """For `backends.gvisor.shim`, which builds the root as a native guest would."""

    program: str  # runsc's path on the host
    host_seccomp: bytes  # for runsc itself
    runsc: list[RunscLaunch]  # for a first box, and for one that shares another's files


class GvisorGuestSpec(IsolatedSpec):
    """For `backends.gvisor.guest`."""

    user: Ids
    preload: list[str]


class MountChecks(TypedDict):
    """What `guest.inspection` requires of the mounts that another program has made."""

    terms: dict[str, tuple[bool, bool]]  # beneath each path: may be writable, must be noexec
    points: list[str]  # must be mount points
    shown: dict[str, Inode]  # must be this inode
    covered: dict[str, Inode]  # must not be this inode
    patterns: dict[str, str]  # the glob that stood for each path must match nothing else


class WrappedSpec(IsolatedSpec, MountChecks):
    """For `backends.wrapped.shim` and `backends.wrapped.guest`: bubblewrap and firejail."""

    argv: list[str]  # the wrapper's
    boot_env: dict[str, str]  # the wrapper's, and so the guest's own
    files: list[bytes]  # given to the wrapper as descriptors
    stack: int  # RLIMIT_STACK, or -1 for none
    stage: list[MountFields]  # what a root caller hands to `host_user`
    privileged: bool  # the shim can enter the namespaces without joining their owner
    reaches_in: bool  # the shim enters the namespaces to finish the set-up
    needs_reach: str  # the policy's field that can't be honoured without that, or ""
    amendments: list[MountFields]  # what the shim mounts there
    outside: dict[str, int]  # the inode number of each namespace that must have been left
    tmpfs: list[str]  # the mounts that count towards `disk`
    makes_user_namespace: bool  # the guest does, so that RLIMIT_NPROC counts only the sandbox
    shield: bytes  # a seccomp program that protects a guest that isn't pid 1, or b""
    preload: list[str]
    expected: str


class EngineChecks(TypedDict):
    """What the guest of a container requires of the engine's work."""

    controllers: list[str]
    cgroup_limits: dict[str, tuple[str, int]]
    engine_labels: dict[str, str]


class DockerSpec(WrappedSpec, EngineChecks):
    """For `backends.docker.shim` and `backends.docker.guest`."""

    nested_user: Ids | None  # under a rootless engine, the ids in a further user namespace
    host_network: int | None  # the inode number of the network namespace that must be shared
    contents: bytes | None  # a tar archive with which to fill the workspace


# Virtual machines.


class MachineSpec(IsolatedSpec):
    """For `backends.vm.init` and `backends.vm.guest`, inside the machine."""

    filesystems: list[tuple[str, str, str, str]]  # source, target, type ("" binds) and options
    inner: list[MountFields]
    read_only_last: list[str]  # mounts that are made read-only once the rest are in place
    limits: tuple[int | None, int | None, float | None]  # memory, processes and CPUs
    user: Ids
    preload: list[str]
    expected: str
    entropy: bytes
    time: int  # nanoseconds since the epoch


class _SharedFolders(TypedDict, total=False):
    directories: str  # the host's folder that holds those in `own`


class MonitorSpec(_SharedFolders):
    """For `backends.vm.supervisor`, which confines QEMU or Firecracker on the host."""

    argv: list[str]
    passed: int  # how many descriptors for the monitor come with the plan
    opened: list[str]  # paths that are opened for the monitor once it is confined
    mounts: list[MountFields]  # the monitor's own files
    view: list[MountFields]  # what it serves to the machine
    own: dict[str, str]  # the sandbox's own folders in the view, by target
    rules: list[tuple[str, int]]
    seccomp: bytes
    privileged: bool
    host_user: Ids | None
    user: Ids
    file_size: int | None  # RLIMIT_FSIZE


class FirecrackerMachine(TypedDict):
    folder: str
    owner: Ids | None  # the jailer's user
    files: dict[str, str]  # hard links to make in `folder`, by name
    jailer: list[str] | None  # its command
    confinement: MonitorSpec | None  # how Firecracker is confined if there is no jailer
    requests: Sequence[tuple[str, object]]  # paths of its API, and the JSON to PUT there
    view: str  # the folder that is served over 9P


class FirecrackerSpec(MonitorSpec):
    """For `backends.vm.firecracker.launcher`."""

    machine: FirecrackerMachine


# Guests on another machine.


class _AddedAtStart(TypedDict, total=False):
    contents: bytes | None  # a tar archive with which to fill the workspace


class RemoteSpec(GuestSpec, _AddedAtStart):
    """For `guest.remote`."""

    guest: str  # the module whose `main` is given this plan
    texts: dict[str, str]  # files to write, by path
    links: dict[str, str]  # symbolic links to make, by path
    ports: Ports
    limits: dict[str, int]  # rlimits by name, since the caller may be on macOS or Windows
    preload: list[str]
    expected: str


class RemoteDockerSpec(RemoteSpec, MountChecks, EngineChecks):
    """For `backends.docker.remote_guest`."""

    seccomp: Sequence[bytes]
    tmpfs: list[str]


class E2BSpec(RemoteSpec):
    """For `backends.e2b.guest`."""

    fixed: dict[str, str]  # the variables that win over those of E2B's template
    interpreter: str  # where to put a script that starts the guest's Python
    memory: int | None
    processes: int | None
    filters: dict[str, bytes]  # the seccomp program for each architecture


# Jobs.


class ProcessOptions(TypedDict, total=False):
    """What the host may add to the spec of any job that has a process."""

    env: dict[str, str]  # added to the sandbox's; only a "files" job may be sent without it
    cwd: str
    no_input: bool
    terminal: tuple[int, int]  # rows and columns
    side: bool  # it reads requests at `wire.SIDE_IN`, and answers at `wire.SIDE_OUT`
    notes: bool  # it has only `wire.SIDE_OUT`
    programs: list[str]  # Landlock lets it execute only these
    search: str  # the PATH on which `programs` are found, if not the sandbox's
    cpu: int  # RLIMIT_CPU
    last: bool  # no process may outlive it
    hurried: bool  # its success may be reported before it is reaped
    tell_pid: bool  # the guest sends `wire.STARTED`


class ArgvJob(ProcessOptions):
    kind: Literal["argv"]
    argv: list[str]


class _ScriptOptions(ProcessOptions, total=False):
    argv: list[str]  # the interpreter's command


class _Script(_ScriptOptions):
    name: str  # of its file in `GuestSpec.scripts`
    source: bytes


class ShellJob(_Script):
    kind: Literal["shell"]


class _PythonOptions(TypedDict, total=False):
    prelude: str  # code that runs first
    restricted: bool  # `source` has passed the restricted-Python compiler; only the host reads it


class PythonJob(_Script, _PythonOptions):
    kind: Literal["python"]


class DenoDetails(TypedDict, total=False):
    """What `guest.deno` needs. The host adds all of it before the job is sent."""

    permissions: dict[str, Any]  # JSON, in the form of Deno's configuration file
    imports: dict[str, str]
    preload: str  # JavaScript that runs first
    tools: bool
    writes_home: bool
    writes_workspace: bool


class DenoJob(_Script, DenoDetails):
    kind: Literal["deno"]


class _FilesOptions(ProcessOptions, total=False):
    seed: bool  # it fills the workspace, even a read-only one
    spared: dict[str, bool]  # for `safefs.folders.spared`


class FilesJob(_FilesOptions):
    """One of `guest.files.transfer.OPERATIONS`."""

    kind: Literal["files"]
    operation: str
    arguments: Sequence[Any]


class DialJob(TypedDict):
    """A job with no process: its streams are a connection to a port in the sandbox."""

    kind: Literal["dial"]
    port: int


ScriptJob: TypeAlias = ShellJob | PythonJob | DenoJob
ProgramJob: TypeAlias = ArgvJob | ScriptJob
"""A job that runs the user's code."""
ProcessJob: TypeAlias = ProgramJob | FilesJob
JobSpec: TypeAlias = ProcessJob | DialJob
