"""Run in a guest where AppArmor is active: print as JSON what comes of each use of a label."""

import json
import sys
import tempfile
from pathlib import Path

import ringfence

SHOWN = "/proc/self/attr/current"
LOOK = f"""
import os
def attempt(action):
    try:
        action()
        return "allowed"
    except PermissionError:
        return "refused"
def leave():
    os.write(os.open({SHOWN!r}, os.O_WRONLY), b"changeprofile unconfined")
print(open({SHOWN!r}).read().strip(), attempt(lambda: open("/proc/cmdline").read()), attempt(leave))
"""


def said(start, what, **fields):
    try:
        result = start(what, **fields)
    except ringfence.RingfenceError as error:
        return f"{type(error).__name__}: {error}"
    return [(result.stdout + result.stderr).strip(), result.enforced.get("apparmor")]


def lasting():
    with tempfile.TemporaryDirectory() as name:
        with ringfence.Sandbox(workspace=name, apparmor="ringfence") as box:
            box.files.write("given", "x")
            box.shell(f"cat {SHOWN} given > seen").check()
            ended = box.run("sleep 20 & sleep 20", timeout=1).reason
            box.run("sleep 20 & kill $!").check()
            box.commit()
        return [Path(name, "seen").read_text().split(), ended]


json.dump(
    {
        "without": said(ringfence.run_code, LOOK),
        "fork": said(ringfence.run_code, LOOK, apparmor="ringfence"),
        "exec": said(ringfence.run, ["cat", SHOWN, "/proc/cmdline"], apparmor="ringfence"),
        "lasting": lasting(),
        **{
            label: said(ringfence.run, ["true"], apparmor=label, backend="native")
            for label in ("absent", "lenient", "unconfined")
        },
        "selinux": said(ringfence.run, ["true"], selinux="u:r:t:s0", backend="native"),
    },
    sys.stdout,
)
