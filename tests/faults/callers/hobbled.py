"""Runs a program once for each step of confinement, with that step's system call failing."""

import errno
import gc
import json
import os
import sys
from pathlib import Path

import pyseccomp
from faults.callers import work
from pyseccomp import EQ, MASKED_EQ, Arg

import ringfence


def prctl(option):
    return "prctl", Arg(0, EQ, option)


def unshare(flag):
    return "unshare", Arg(0, MASKED_EQ, flag, flag)


def plain(names):
    return {name: (name,) for name in names.split()}


BOTH = {
    **plain("pidfd_open openat2 landlock_add_rule landlock_restrict_self"),
    "not dumpable": (*prctl(4), Arg(1, EQ, 0)),
    "no new privileges": prctl(38),
    "limit on cpu time": ("prlimit64", Arg(1, EQ, 0), Arg(2, pyseccomp.NE, 0)),
}
PRIVILEGE = {"bounding set": prctl(24), **plain("capset")}
UNSUPERVISED = prctl(22)
STEPS = {
    "native": {
        "pid namespace": unshare(0x20000000),
        "mount namespace": unshare(0x20000),
        "user namespace": unshare(0x10000000),
        "network namespace": unshare(0x40000000),
        **plain("setns mount open_tree move_mount mount_setattr pivot_root umount2 sethostname"),
        **PRIVILEGE,
        **BOTH,
        "seccomp": UNSUPERVISED,
        "seccomp with a listener": ("seccomp",),
    },
    "landlock": {"subreaper": prctl(36), **BOTH, **plain("seccomp")},
}
IDENTITY = plain("setgroups setresgid setresuid")
AS_ROOT = {**PRIVILEGE, **IDENTITY}


def attempt(rule):
    if rule:
        rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
        rules.add_rule(pyseccomp.ERRNO(errno.EIO), *rule)
        rules.load()
    fields = {"workspace": ".", "workspace_mode": "write"}
    if rule in IDENTITY.values():  # On landlock, root keeps its id if that takes its own files.
        fields = {"python": "/usr/bin/python3"}
    if rule is UNSUPERVISED:
        fields = {}
    try:
        return ringfence.run(
            "echo; echo > started",
            backend=backend,
            on_output=lambda *_: Path("started").touch(),
            **fields,
        ).reason
    except ringfence.RingfenceError as error:
        return f"{type(error).__name__}: {error}"


def report(step, rule):
    outcome = attempt(rule)
    work.holdings()
    print(json.dumps([step, Path("started").exists(), outcome]), flush=True)
    Path("started").unlink(missing_ok=True)


backend = sys.argv[1]
os.environ["RINGFENCE_POOL_SIZE"] = "0"
report("nothing", ())
gc.freeze()  # The forks then end sooner.
for step, rule in (STEPS[backend] | (AS_ROOT if os.geteuid() == 0 else {})).items():
    if not (pid := os.fork()):  # A filter is for good.
        report(step, rule)
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0, step
