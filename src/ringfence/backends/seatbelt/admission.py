"""Nothing runs on a Mac until the confinement probes have passed there.

Apple doesn't document the profile language, and changes it. The probes use the whole library, so
they run in a process of their own.
"""

import contextlib
import hashlib
import os
import stat
import subprocess
import sys
import threading

import ringfence
from ringfence import state
from ringfence.errors import SandboxError

SANDBOX_EXEC = "/usr/bin/sandbox-exec"
PROBING_TIME = 300  # seconds

on_trial = False
"""Set by the probes in their own process. No variable or file can set it."""

_BOOT = "import sys; sys.path.append({!r}); from ringfence.verify.admission import main; main()"
_PASSED = ("HOME", "TMPDIR", "XDG_STATE_HOME")
_VERSION_FILE = "/System/Library/CoreServices/SystemVersion.plist"
_PACKAGE = os.path.dirname(os.path.abspath(ringfence.__file__))

_admitted = False
_guard = threading.Lock()


def problem() -> str:
    """Why nothing may run, or "". Only a pass is remembered, since a busy host can fail a probe."""
    global _admitted
    if _admitted or on_trial:
        return ""
    if not os.access(SANDBOX_EXEC, os.X_OK):
        return f"{SANDBOX_EXEC} is missing; use a Linux VM"
    with _guard:
        # No sandbox can see into the state folder.
        record = f"{state.state_folder('seatbelt')}/passed-{_circumstances()}"
        if not (_admitted or _is_ours(record)):
            if failure := _probe():
                return (
                    f"the confinement probes did not pass on this Mac ({failure}); "
                    "please report that, and use a Linux VM meanwhile"
                )
            with contextlib.suppress(OSError):
                os.close(os.open(record, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        _admitted = True
    return ""


def _circumstances() -> str:
    """A digest of what a pass depends on. A checkout's code changes while its version doesn't."""
    kernel = os.uname()
    facts = kernel.version, kernel.machine, ringfence.__version__, sys.executable, sys.version
    digest = hashlib.sha256(ascii(facts).encode())
    here = os.path.dirname(__file__)
    code = sorted(f"{here}/{name}" for name in os.listdir(here) if name.endswith(".py"))
    for path in (_VERSION_FILE, *code):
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


def _probe() -> str:
    env = {name: os.environ[name] for name in _PASSED if name in os.environ}
    # Nothing relative: the current folder may be one that a sandbox writes.
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    env["PYTHONPATH"] = os.pathsep.join(filter(os.path.isabs, paths))
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _BOOT.format(os.path.dirname(_PACKAGE))],
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PROBING_TIME,
        )
    except subprocess.TimeoutExpired:
        raise SandboxError(f"the probes took over {PROBING_TIME} s; try again") from None
    # Not the status alone, which reads 0 in a caller that ignores SIGCHLD.
    if done.returncode == 0 and done.stdout.split()[-1:] == ["passed"]:
        return ""
    return done.stderr.strip().rpartition("\n")[2][:2000] or f"status {done.returncode}"


def _forget_in_child() -> None:
    global _guard
    _guard = threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)
