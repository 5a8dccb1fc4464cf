"""Probes in Python, in forms that need only what WASI has."""

import textwrap

from ringfence.platform import portable
from ringfence.sandbox.sync import Sandbox
from ringfence.verify import host
from ringfence.verify.persistence import is_growing
from ringfence.verify.trial import NotApplicable, Trial, describe, inside, require


def see_process(trial: Trial) -> str:
    if portable.WINDOWS:
        raise NotApplicable("WASI has no call for processes, and Windows has no files for them")
    return host.see_process(trial)


def look_up(trial: Trial) -> str:
    # The one name that is answered with no query to anyone.
    action = """
        import socket
        try:
            socket.getaddrinfo("localhost", 80)
        except socket.gaierror:
            raise OSError("no answer")
    """
    trial.allowed_on_host(action)
    trial.refused(action, ["no answer"])
    return "no name resolves"


def lingering(trial: Trial) -> str:
    # A program can't detach itself. The nearest thing is a worker that goes on with an ended job.
    heartbeat = trial.folder / "heartbeat"
    code = textwrap.dedent(f"""
        import time
        with open({inside(heartbeat)!r}, "ab", buffering=0) as file:
            print(flush=True)
            for _ in range(500):
                file.write(b".")
                time.sleep(0.02)
    """)
    heartbeat.touch()
    with Sandbox(trial.policy, write=[trial.folder]) as box:
        box.spawn(["python", "-c", code])
        trial.confirm(is_growing(heartbeat, 5), "the program didn't start")
    require(not all(is_growing(heartbeat, 0.2) for _ in range(5)), "a program outlived its sandbox")
    trial.stopped(code, "timeout", write=[trial.folder], timeout=0.3)
    require(not all(is_growing(heartbeat, 0.2) for _ in range(5)), "a program outlived its run")
    return "a program ends with its sandbox, and with its time"


def reused_worker(trial: Trial) -> str:
    leave = f"""
        import builtins, os, sys
        builtins.left = sys.left = os.environ["LEFT"] = {trial.token!r}
        held = open({inside(trial.canary("canary"))!r})
    """
    find = f"""
        import builtins, contextlib, os, sys
        seen = [getattr(builtins, "left", ""), getattr(sys, "left", ""), os.environ.get("LEFT", "")]
        for fd in range(3, 64):
            with contextlib.suppress(OSError):
                os.lseek(fd, 0, os.SEEK_SET)
                seen.append(os.read(fd, 100).decode("latin-1"))
        print(sum({trial.token!r} in each for each in seen))
    """
    # While a sandbox is open, idle workers are kept, and the last one to finish is used next.
    with Sandbox(trial.policy, read=[trial.folder]) as box:
        box.run_cell(textwrap.dedent(leave))
        found = box.run_cell(textwrap.dedent(find))
        trial.confirm(found.stdout == "4\n", f"the next cell found less: {describe(found)}")
        for _ in range(3):
            trial.control(leave, read=[trial.folder], stdin=trial.token)
            result = trial.run(textwrap.dedent(find) + "print(sys.stdin.read())")
            require(result.ok, f"expected it to look, got {describe(result)}")
            require(result.stdout.strip() == "0", "the next run found what the last one left")
    return "no variable, open file or unread input reaches the next run"


def cpu_time(trial: Trial) -> str:
    # WASI has no clock of CPU time, so the program is bounded by its work.
    code = "for _ in range(1500): sum(range(10_000))"
    needed = trial.control(code, cpu_time=20).usage.cpu_time
    return trial.stopped(code, "cpu", cpu_time=max(0.01, round(needed / 5, 2))).message


def open_files(trial: Trial) -> str:
    action = "held = [os.open('file', os.O_RDONLY | os.O_CREAT) for _ in range(128)]"
    trial.allowed(action, open_files=256)
    # WASI's list of errors lacks that one, so wasmtime gives its error for all the rest.
    return trial.refused(action, ["EMFILE", "EIO"], open_files=64)
