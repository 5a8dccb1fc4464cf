"""Checks, in the caller, that this host can apply a policy's `apparmor` and `selinux` labels."""

import errno
import os
import shlex
import subprocess
import sys

from ringfence.errors import SandboxError, Unavailable
from ringfence.linux import labels
from ringfence.policy import Policy
from ringfence.policy.kinds import quote

PROFILE = os.path.join(os.path.dirname(labels.__file__), "ringfence.apparmor")
TRIAL_TIME = 60  # seconds

_SWITCHES = {
    "apparmor": ("/sys/module/apparmor/parameters/enabled", "Y", "AppArmor is not enabled"),
    "selinux": ("/sys/fs/selinux/enforce", "1", "SELinux is not enforcing"),
}


def plan(policy: Policy, as_root: bool) -> list[tuple[str, str]]:
    """Each field that is set, with its label. Raises `Unavailable` if a label can't be taken.

    Every job checks its label again, so one that is unloaded later stops jobs from starting.
    """
    wanted = [(field, label) for field in _SWITCHES if (label := getattr(policy, field))]
    for field, label in wanted:
        path, on, problem = _SWITCHES[field]
        if _read(path) != on:
            raise Unavailable(f"{field}: {problem} on this host; enable it, or remove {field}")
        if as_root:
            raise Unavailable(
                f"{field}: a label is changed through /proc, which is read-only in a sandbox of "
                "root's; keep non_root=True"
            )
        if problem := _attempt(field, label):
            raise Unavailable(problem)
    return wanted


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""


def _attempt(field: str, label: str) -> str:
    """Have a child process take the label. Returns the problem, or "".

    There is no simpler test: only root may list the profiles, and only taking one shows its mode.
    """
    command = [sys.executable, "-I", "-S", labels.__file__, field, label]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TRIAL_TIME
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SandboxError(f"{field}: {quote(label)} couldn't be tried: {error}") from None
    said = os.fsdecode(done.stdout)
    if said == labels.TAKEN:
        return ""
    number, _, problem = said.partition(" ")
    if (field, number) == ("apparmor", str(errno.ENOENT)):
        file = shlex.quote(PROFILE) if label == "ringfence" else "FILE"
        return (
            f"apparmor: the profile {quote(label)} is not loaded; load it with "
            f"`sudo apparmor_parser -r {file}`"
        )
    problem = problem or f"{field}: a process under {quote(label)} can't write to its output"
    return f"{problem}; correct the host's {field} policy, or remove {field}"
