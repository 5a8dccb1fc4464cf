"""A worker: the guest's child for one job, from the fork to the job's first instruction.

`begin` is the second stage of confinement; see `confine`.
"""

from __future__ import annotations

import errno
import fcntl
import marshal
import os
import resource
import select
import termios
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, NoReturn, Protocol  # noqa: UP035

from ringfence.guest import deno, tree, wire
from ringfence.guest.descriptors import close_from
from ringfence.guest.files import transfer
from ringfence.guest.python import script
from ringfence.guest.signals import signal
from ringfence.guest.streams import write_all

if TYPE_CHECKING:
    from ringfence.guest.tunnel import GuestTunnel
    from ringfence.plan.spec import DenoJob, JobSpec, ProcessJob, ProgramJob, PythonJob

# With a message on the trouble pipe, this status means that the job never started.
SETUP_FAILED = 125
_AFTER_PRELUDE = """import runpy, sys
del sys.argv[0]
exec({!r}, {{"__name__": "ringfence_prelude"}})
runpy.run_path(sys.argv[0], run_name="__main__")"""
_MAX_ARGUMENT = 128 * 1024 - 1


class Observer(Protocol):
    """Answers seccomp notifications. A job waits for each, so it must be served without delay."""

    outbox: int

    @property
    def watched(self) -> Collection[int]: ...
    def attach(self, poll: select.poll) -> None: ...
    def serve(self, fd: int, events: int) -> bytes:
        """Handle what `poll` said of one of `watched`, and return any note of a refusal."""

    def forget(self) -> None: ...


class Setup(NamedTuple):
    """What a back end tells the guest about the box it is in."""

    env: dict[str, str]
    cwd: str
    scripts: str  # a folder for the jobs' source files
    workspace: int  # a descriptor through which the workspace can be filled, even if read-only
    io: int  # the guest's /proc/self/io, which includes the children that it has waited for
    cgroups: list[int]  # writing "0" to each of these joins the sandbox's limits
    rlimits: list[tuple[int, int]]
    restrict: Callable[[int], None]  # seccomp: one of the functions of stage 2 in `confine`
    observer: Observer | None  # `restrict` is given its outbox
    allow_only: Callable[[list[str], str], None] | None  # programs, and the PATH to find them on
    fork: Callable[[], int]
    # Enters the job's own Landlock domain, while the guest's descriptors are still open. It is
    # told whether the job fills the workspace.
    enter_landlock: Callable[[bool], None] | None = None
    # The job that fills the workspace needs wider rights, so it gets a new worker.
    seeds_apart: bool = False
    python: tuple[str, ...] = ()  # runs Python code, where this interpreter's files are absent
    tunnel: GuestTunnel | None = None  # for a channel that can't pass descriptors
    # Answers each REPORT frame. With nothing, it is also asked ahead of each job's usage.
    reporter: Callable[[bytes], bytes] | None = None
    # Connects a socket to a port inside and gives the errno, if servers aren't at localhost.
    connect_inside: Callable[[int, int], int] | None = None
    # The real path of `cwd`, if that is a copy. The supervisor can't redirect a traced job's chdir.
    real_cwd: bytes | None = None


class Pending(NamedTuple):
    """Stands for the spec of a spare worker's job, which will come through `pipe`."""

    pipe: int
    expected: str


class Become(BaseException):
    """Unwinds the guest's stack in a worker, so that the job starts on a nearly empty one."""

    def __init__(self, job: Callable[[], NoReturn]) -> None:
        self.job = job


def begin(
    setup: Setup, tag: int, fds: dict[int, int], trouble: int, spec: ProcessJob | Pending
) -> NoReturn:
    """Confine this fork of the guest, and start the job.

    `fds` maps the job's descriptor numbers to the guest's. `trouble` is a pipe for the reason, if
    the job can't be confined.
    """
    try:
        is_file_job = not isinstance(spec, Pending) and spec["kind"] == "files"
        if not is_file_job:
            for entry in setup.cgroups:
                os.write(entry, b"0")
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        if setup.enter_landlock:
            setup.enter_landlock(
                setup.seeds_apart and not isinstance(spec, Pending) and is_seed(spec)
            )
        kept = [trouble, setup.workspace, *([spec.pipe] if isinstance(spec, Pending) else [])]
        kept += [setup.observer.outbox] if setup.observer else []
        trouble, workspace, *others = _arrange(fds, kept)
        tree.table.mark(tag)
        for which, limit in setup.rlimits:
            _limit(which, limit)
        setup.restrict(others[-1] if setup.observer else -1)
        if isinstance(spec, Pending):
            # An observer may be busy sending the spec, and would leave a call unanswered.
            if spec.expected and not setup.observer:
                _rehearse(setup, spec.expected == "python")
            spec = _receive(others[0])
        if spec["kind"] != "files":
            os.close(workspace)
        if "programs" in spec and setup.allow_only:
            allowed = [*spec["programs"], *setup.python[:1]]
            setup.allow_only(allowed, spec["search"] or setup.env["PATH"])
        if spec.get("cpu"):
            # A backstop for when the host's monitor is held up.
            _limit(resource.RLIMIT_CPU, spec["cpu"])
        if spec.get("terminal") is not None:
            fcntl.ioctl(1, termios.TIOCSCTTY, 0)
        os.close(trouble)
    except BaseException as error:
        try:
            os.write(trouble, f"{error}".encode(errors="replace")[:1000])
        finally:
            os._exit(SETUP_FAILED)
    ready = spec
    if ready["kind"] == "files":
        raise Become(lambda: transfer.perform(ready, workspace, setup.cwd))
    try:
        raise Become(_prepare(setup, ready))
    except OSError as error:
        name = os.fsdecode(error.filename or "saving the script")
        os.write(2, os.fsencode(f"ringfence: {name}: {error.strerror}\n"))
        os._exit(126)


def is_seed(spec: JobSpec) -> bool:
    """Whether it is the job that fills the workspace with the caller's files."""
    return spec["kind"] == "files" and bool(spec.get("seed"))


def _rehearse(setup: Setup, python: bool) -> None:
    """Take now the page faults that the job would otherwise wait for."""
    marshal.loads(marshal.dumps({"kind": "", "env": {}}))
    if python:
        script.make_own(setup.env)
        script.rehearse()
        return
    try:  # noqa: SIM105
        os.execve("/", ["/"], {**setup.env})
    except OSError:
        pass


def _arrange(fds: dict[int, int], kept: list[int]) -> list[int]:
    """Give the job its descriptors and close all others, but for `kept`, which are renumbered."""
    first = max(wire.SIDE_OUT, *fds.values(), *kept) + 1
    moved = [os.dup2(fd, first + n, False) for n, fd in enumerate([*kept, *fds.values()])]
    os.closerange(3, first)
    for number, fd in zip(fds, moved[len(kept) :]):  # noqa: B905
        os.dup2(fd, number)
    close_from(first + len(kept))
    return moved[: len(kept)]


def _limit(which: int, limit: int) -> None:
    hard = resource.getrlimit(which)[1]
    if limit < 0 or 0 <= hard < limit:
        limit = hard
    try:
        resource.setrlimit(which, (limit, limit))
    except OSError as error:
        raise OSError(error.errno, error.strerror, f"resource limit {which}") from None


def _receive(pipe: int) -> ProcessJob:
    parts = []
    while part := os.read(pipe, 65536):
        parts.append(part)
    os.close(pipe)
    spec: ProcessJob = marshal.loads(b"".join(parts))
    return spec


def _prepare(setup: Setup, spec: ProgramJob) -> Callable[[], NoReturn]:
    """Replace this process with the job's program, or return the Python code's runner."""
    if spec.get("no_input"):
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, 0)
        os.close(null)
    os.chdir(setup.real_cwd or setup.cwd)
    if spec.get("cwd"):
        os.chdir(spec["cwd"])
    env = {**setup.env, **spec["env"]}
    if "PYTHONPATH" in setup.env and "PYTHONPATH" in spec["env"]:
        env["PYTHONPATH"] += os.pathsep + setup.env["PYTHONPATH"]
    if spec["kind"] == "argv":
        _execute(spec["argv"][0], spec["argv"], env)
    path = f"{setup.scripts}/{spec['name']}"
    if spec["kind"] == "shell":
        _execute_shell(spec["source"], path, env)
    if spec["kind"] == "deno":
        _execute_deno(setup, spec, path, env)
    return _prepare_python(setup, spec, path, env)


def _execute_shell(source: bytes, path: str, env: dict[str, str]) -> NoReturn:
    shell = "bash" if any(map(os.path.exists, ("/bin/bash", "/usr/bin/bash"))) else "sh"
    command: bytes | str = source
    if len(source) > _MAX_ARGUMENT:
        _save(path, source)
        command = f". {path}"
    _execute(f"/bin/{shell}", [shell, "-c", command], env)


def _execute_deno(setup: Setup, spec: DenoJob, path: str, env: dict[str, str]) -> NoReturn:
    if not os.path.exists(spec["argv"][0]):
        os.write(2, b"ringfence: this host's Deno is out of this back end's reach\n")
        os._exit(127)
    argv, more, files = deno.command(spec, path, setup.cwd, setup.env)
    for name, content in {**files, path: spec["source"]}.items():
        _save(name, content)
    _execute(argv[0], argv, {**env, **more})


def _prepare_python(
    setup: Setup, spec: PythonJob, path: str, env: dict[str, str]
) -> Callable[[], NoReturn]:
    """Use this warm interpreter if it is what a new one would be. If not, execute a new one."""
    if not setup.python and script.can_run_here(spec["env"]):
        try:  # noqa: SIM105
            _save(path, spec["source"])
        except OSError:
            pass  # On a full disk it runs all the same, and can make room.
        return script.prepare(path, spec["source"], env, spec.get("prelude", ""))
    argv = [*(setup.python or spec.get("argv", ()))]
    # A script imports from its own folder, and this one stands for a script in the cwd.
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), env.get("PYTHONPATH")]))
    if "prelude" in spec:
        argv += ["-c", _AFTER_PRELUDE.format(spec["prelude"])]
    _save(path, spec["source"])
    argv.append(path)
    _execute(argv[0], argv, env)


def _save(path: str, source: bytes) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
    try:
        write_all(fd, source)
    finally:
        os.close(fd)


def _execute(program: str, argv: list[Any], env: dict[str, str]) -> NoReturn:
    # Python ignores these two, and an ignored signal would stay so in the program.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    status, problem = 127, "command not found"
    folders = [""] if "/" in program else env.get("PATH", os.defpath).split(":")
    for folder in folders:
        path = f"{folder}/{program}" if folder else program
        if not os.access(path, os.F_OK):
            continue
        try:
            try:
                os.execve(path, argv, env)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                os.execve("/bin/sh", ["sh", path, *argv[1:]], env)
        except OSError as error:
            status, problem = 126, error.strerror or ""
    os.write(2, os.fsencode(f"ringfence: {program}: {problem}\n"))
    os._exit(status)
