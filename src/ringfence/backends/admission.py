"""Runs the confinement probes at first use, for back ends that refuse to work until they pass.

The probes use the whole library, so they run in a process of their own.
"""

import contextlib
import hashlib
import os
import stat
import subprocess
import sys
import threading
from collections.abc import Iterable

import ringfence
from ringfence import imports, state
from ringfence.errors import SandboxError

on_trial = ""
"""The back end that the probes are trying, in their own process. No variable or file can set it."""

_BOOT = "import sys; sys.path.append({!r}); from ringfence.verify.admission import main; main({!r})"
_PASSED = ("HOME", "TMPDIR", "XDG_STATE_HOME")
_PACKAGE = os.path.dirname(os.path.abspath(ringfence.__file__))

_admitted: set[tuple[str, object]] = set()
_guard = threading.Lock()


def failure(backend: str, seconds: int, files: Iterable[str], facts: object = ()) -> str:
    """What the probes found, or "". Only a pass is remembered, since a busy host can fail a probe.

    It holds while the contents of `files`, and `facts`, stay the same. A folder stands for the
    Python files in it: a checkout's code changes while its version doesn't.
    """
    if (backend, facts) in _admitted or on_trial == backend:
        return ""
    with _guard:
        # No sandbox can see into the state folder.
        record = f"{state.state_folder(backend)}/passed-{_circumstances(files, facts)}"
        if not ((backend, facts) in _admitted or _is_ours(record)):
            if found := _probe(backend, seconds):
                return found
            with contextlib.suppress(OSError):
                os.close(os.open(record, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        _admitted.add((backend, facts))
    return ""


def _circumstances(files: Iterable[str], facts: object) -> str:
    kernel = os.uname()
    ours = kernel.version, kernel.machine, ringfence.__version__, sys.executable, sys.version
    digest = hashlib.sha256(ascii((ours, facts)).encode())
    for top in files:
        names = sorted(os.listdir(top)) if os.path.isdir(top) else None
        for path in [f"{top}/{n}" for n in names if n.endswith(".py")] if names else [top]:
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                digest.update(file.read())
    return digest.hexdigest()[:32]


def _is_ours(record: str) -> bool:
    try:
        file, folder = os.lstat(record), os.lstat(os.path.dirname(record))
    except OSError:
        return False
    private = all(
        each.st_uid == os.geteuid() and not each.st_mode & 0o022 for each in (file, folder)
    )
    return private and stat.S_ISREG(file.st_mode)


def _probe(backend: str, seconds: int) -> str:
    env = {k: v for k, v in os.environ.items() if k in _PASSED or k.startswith("RINGFENCE_")}
    # Nothing relative: the current folder may be one that a sandbox writes.
    programs = os.pathsep.join(filter(os.path.isabs, os.environ.get("PATH", "").split(os.pathsep)))
    searched = {"PATH": programs, "PYTHONPATH": imports.trusted_variable()}
    env |= {name: folders for name, folders in searched.items() if folders}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _BOOT.format(os.path.dirname(_PACKAGE), backend)],
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise SandboxError(f"the probes took over {seconds} s; try again") from None
    # Not the status alone, which reads 0 in a caller that ignores SIGCHLD.
    if done.returncode == 0 and done.stdout.split()[-1:] == ["passed"]:
        return ""
    return done.stderr.strip().rpartition("\n")[2][:2000] or f"status {done.returncode}"


def _forget_in_child() -> None:
    global _guard
    _guard = threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)
