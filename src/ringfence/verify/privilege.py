"""Probes that look for privilege, or for the parts of the kernel where it is usually won."""

import os
import platform
import stat
import textwrap
from collections.abc import Mapping

from ringfence.verify.trial import DONE, NotApplicable, Trial, Untested, require

FILTERED = ("EPERM", "ENOSYS", "EACCES")

_NUMBERS = {
    "x86_64": {"add_key": 248, "bpf": 321, "io_uring_setup": 425},
    "aarch64": {"add_key": 217, "bpf": 280, "io_uring_setup": 425},
}

_LIBC = """
import ctypes, struct
libc = ctypes.CDLL(None, use_errno=True)
def call(name, *arguments):
    wide = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    answer = getattr(libc, name)(*wide)
    if answer == -1:
        raise OSError(ctypes.get_errno(), name)
    return answer
CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
"""


def keeps_root(enforced: Mapping[str, str]) -> bool:
    """Whether a back end says that a root caller's programs keep uid 0."""
    return any(
        words in enforced.get("non_root", "") for words in ("root", "uid 0", "not applicable")
    )


def root(trial: Trial) -> str:
    action = """
        if 0 not in (os.getresuid() if sys.platform == "linux" else (os.getuid(), os.geteuid())):
            raise OSError("not root")
    """
    if os.geteuid() == 0 and keeps_root(enforced := trial.control("pass").enforced):
        raise NotApplicable(f"the caller is root, and `enforced` says {enforced['non_root']!r}")
    trial.allowed_somewhere(action, non_root=False)
    trial.refused(action, ["not root"])
    return "no user id is 0"


def capabilities(trial: Trial) -> str:
    # Only privilege can empty the bounding set, but with no_new_privs nothing can be drawn from it.
    action = """
        status = dict(line.split(":", 1) for line in open("/proc/self/status"))
        sets = ["CapEff", "CapPrm", "CapInh", "CapAmb"]
        sets += [] if int(status.get("NoNewPrivs", 0)) else ["CapBnd"]
        if not any(int(status[name], 16) for name in sets if name != "CapAmb" or name in status):
            raise OSError("none")
    """
    trial.allowed_somewhere(action, drop_capabilities=False)
    trial.refused(action, ["none"])
    return "it holds none, and can gain none"


def new_privileges(trial: Trial) -> str:
    action = _with_libc("""
        PR_GET_NO_NEW_PRIVS = 39
        if call("prctl", PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0):
            raise OSError("set")
    """)
    trial.allowed_somewhere(action, no_new_privileges=False)
    trial.refused(action, ["set"])
    return "no_new_privs is set"


def user_namespace(trial: Trial) -> str:
    action = _with_libc('call("unshare", CLONE_NEWUSER)')
    trial.allowed_on_host(action)
    return trial.refused(action, (*FILTERED, "ENOSPC"))


def mount(trial: Trial) -> str:
    # In namespaces of its own where it may have them, and undone at once where it may not.
    action = _with_libc("""
        os.makedirs("point", exist_ok=True)
        libc.unshare(CLONE_NEWUSER | CLONE_NEWNS)
        call("mount", b"canary", b"point", b"tmpfs", 0, None)
        libc.umount(b"point")
    """)
    trial.allowed_on_host(action)
    return trial.refused(action, FILTERED)


def setuid_bit(trial: Trial) -> str:
    path = trial.folder / "empty"
    action = f"""
        open({str(path)!r}, "w").close()
        os.chmod({str(path)!r}, 0o4600)
    """
    trial.allowed_on_host(action)
    trial.confirm(path.stat().st_mode & stat.S_ISUID, "this file system keeps no setuid bit")
    path.unlink()
    # A back end may refuse the bit or drop it; what counts is the file that the host sees.
    outcome = trial.attempt(action, write=[trial.folder])
    require(outcome in (DONE, *FILTERED) and path.exists(), f"expected it to try, got {outcome}")
    require(not path.stat().st_mode & stat.S_ISUID, "it left a setuid file on the host")
    return "the host's file has no setuid bit"


def keyring(trial: Trial) -> str:
    # -2 is the process's own keyring, which ends with it.
    return _call_is_refused(trial, "add_key", 'b"user", b"canary", b"x", 1, -2')


def bpf(trial: Trial) -> str:
    # Makes an array map of one entry.
    return _call_is_refused(trial, "bpf", '0, struct.pack("4I", 2, 4, 4, 1), 16')


def io_uring(trial: Trial) -> str:
    return _call_is_refused(trial, "io_uring_setup", "1, ctypes.create_string_buffer(120)")


def _call_is_refused(trial: Trial, name: str, arguments: str) -> str:
    if platform.machine() not in _NUMBERS:
        raise Untested(f"the number of {name} on {platform.machine()} is not known")
    action = _with_libc(f'call("syscall", {_NUMBERS[platform.machine()][name]}, {arguments})')
    trial.allowed_on_host(action)
    return trial.refused(action, FILTERED)


def _with_libc(action: str) -> str:
    return _LIBC + textwrap.dedent(action)
