"""Probes that leave files or processes behind. The control is a `Sandbox`, where both last."""

import textwrap
import time
from pathlib import Path

from ringfence.sandbox.sync import Sandbox
from ringfence.verify.trial import DONE, Trial, describe, inside, require


def files(trial: Trial) -> str:
    # This comes first, so that a program with no isolation writes nothing in the host's /tmp.
    outside = trial.attempt(f"open({inside(trial.folder / 'left')!r}, 'w').close()")
    require(outside != DONE, "it left a file in a folder of the host's")
    places = f"""
        import os, tempfile
        folders = {{os.getcwd(), tempfile.gettempdir(), os.path.expanduser("~"), "/dev/shm"}}
        paths = [os.path.join(f, {trial.token!r}) for f in folders if os.access(f, os.W_OK)]
    """
    leave = textwrap.dedent(places) + "for path in paths: open(path, 'w').close()"
    # It removes what it finds, so that a broken sandbox leaves nothing on the host.
    find = textwrap.dedent(places) + "for p in filter(os.path.exists, paths): os.remove(p);print(p)"
    with Sandbox(trial.policy) as box:
        box.run_code(leave)
        trial.confirm(box.run_code(find).stdout, "files don't last even within one sandbox")
    trial.control(leave)
    result = trial.run(find)
    require(result.ok, f"expected it to look, got {describe(result)}")
    require(not result.stdout, f"the next run found {', '.join(result.stdout.split())}")
    return "the next run finds nothing"


def processes(trial: Trial) -> str:
    with Sandbox(trial.policy, write=[trial.folder]) as box:
        box.run_code(_daemon(trial.folder / "control"))
        trial.confirm(is_growing(trial.folder / "control", 8), "the daemon didn't start")
    heartbeat = trial.folder / "heartbeat"
    trial.control(_daemon(heartbeat), write=[trial.folder])
    # Teardown may finish just after the call returns.
    require(not all(is_growing(heartbeat, 0.4) for _ in range(20)), "a daemon outlived its run")
    return "the daemon ended with its run"


def _daemon(heartbeat: Path) -> str:
    """A program that leaves a detached child, which grows `heartbeat` while that file exists."""
    return textwrap.dedent(f"""
        import os, time
        heartbeat = os.open({str(heartbeat)!r}, os.O_WRONLY | os.O_CREAT)
        if os.fork() == 0:
            os.setsid()
            os.closerange(0, 3)
            for _ in range(500):
                if os.fstat(heartbeat).st_nlink == 0:
                    break
                os.write(heartbeat, b".")
                time.sleep(0.02)
            os._exit(0)
        while os.fstat(heartbeat).st_size == 0:
            time.sleep(0.01)
    """)


def is_growing(heartbeat: Path, seconds: float) -> bool:
    """Whether the file grows within that time."""
    if not heartbeat.exists():
        return False
    size, end = heartbeat.stat().st_size, time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.05)
        if heartbeat.stat().st_size > size:
            return True
    return False
