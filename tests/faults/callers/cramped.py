"""Works while the disk under PLACE is full, with ever more room until there is enough.

Run it in a mount namespace of its own, with a small tmpfs on the folder `small`. Prints each error.
"""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from faults.callers import work

import ringfence
from ringfence import Sandbox

SMALL = Path("small").absolute()
BIG = "x" * 10_000


@contextlib.contextmanager
def full(of, spare):
    """All but `spare` pages, or `spare` inodes, are taken."""
    (ballast := SMALL / "ballast").mkdir()
    space = os.statvfs(SMALL)
    assert space.f_blocks * space.f_frsize <= 8 << 20, "this is not the test's own disk"
    if of == "pages":
        (ballast / "a").write_bytes(bytes(max(0, space.f_bavail - spare) * space.f_frsize))
    else:
        for number in range(space.f_favail - spare):
            (ballast / str(number)).touch()
    try:
        yield
    finally:
        shutil.rmtree(ballast)


def attempt(call, of, spare):
    try:
        with full(of, spare):
            call()
    except ringfence.RingfenceError as error:
        print(f"{of} {spare}: {type(error).__name__}: {error}", flush=True)
        return False
    return True


def command(*arguments):
    argv = [sys.executable, "-m", "ringfence", *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True)


def commits(project):
    """A commit that fails changes nothing, and the same sandbox can commit once there is room."""
    for of in ("pages", "inodes"):
        for spare in itertools.count(0, 2):
            project.mkdir()
            (project / "old").write_text("old")
            with Sandbox(backend=backend, workspace=project) as box:
                box.run("rm old; mkdir in; tee a > in/b", stdin=BIG).check()
                if not (fitted := attempt(box.commit, of, spare)):
                    assert os.listdir(project) == ["old"], os.listdir(project)
                    box.commit()
            assert work.contents(project) == {"a": BIG, "in/b": BIG}
            shutil.rmtree(project)
            if fitted:
                break


def workspace():
    commits(SMALL / "project")


def state():
    os.environ["XDG_STATE_HOME"] = str(SMALL)
    # With no limit, a sandbox's files are in the state folder.
    fields = {"backend": backend, "disk": None}
    for spare in itertools.count(0, 5):
        before = work.holdings()[0]
        fitted = attempt(lambda: ringfence.run(["true"], **fields).check(), "inodes", spare)
        work.code(**fields)
        assert work.holdings()[0] <= before
        if fitted:
            break
    commits(Path("project"))


def audit():
    """What the log has no room to record doesn't run."""
    log, ran = SMALL / "audit.jsonl", Path("project/ran")
    ran.parent.mkdir()
    fields = {"backend": backend, "audit": log, "workspace": "project", "workspace_mode": "write"}

    def call():
        ringfence.run("echo >> ran", **fields).check()

    for spare in (0, 1, 8, 32, 128):
        attempt(call, "pages", spare)
        call()
    kinds = [json.loads(line)["kind"] for line in log.read_text().splitlines()]
    assert kinds.count("run") == len(ran.read_text()), kinds
    assert (verified := command("audit", "verify", log)).returncode == 0, verified


def results():
    jobs = [{"id": str(number), "command": ["echo", BIG[:1000]]} for number in range(12)]
    Path("jobs").write_text("".join(f"{json.dumps(job)}\n" for job in jobs))
    batch = "batch", "jobs", "-o", SMALL / "results", "--backend", backend
    with full("pages", 2):
        stopped = command(*batch)
    print(f"status {stopped.returncode}: {stopped.stderr}", end="")
    assert command(*batch).returncode == 0
    found = map(json.loads, (SMALL / "results").read_text().splitlines())
    assert [(each["id"], each["ok"]) for each in found] == [(job["id"], True) for job in jobs]


backend, *places = sys.argv[1:]
os.environ["RINGFENCE_POOL_SIZE"] = "0"
for place in places:
    {each.__name__: each for each in (state, workspace, audit, results)}[place]()
