"""Run a command as an ordinary user who can't make user namespaces. Needs root.

Usage: locked.py HOME NEEDED-FOLDERS COMMAND...

The limit that is set belongs to a user namespace made here, so the machine's own is left alone.
"""

import os
import subprocess
import sys
from pathlib import Path

from ringfence.linux import calls

UID = 4321


def enter_namespaces():
    """Returns in a child, in which the usual ids mean what they do outside."""
    (entered, has_entered), (mapped, has_mapped) = os.pipe(), os.pipe()
    if pid := os.fork():
        os.close(has_entered)
        os.read(entered, 1)
        for kind in ("uid", "gid"):
            Path(f"/proc/{pid}/{kind}_map").write_text("0 0 65536")
        os.close(has_mapped)
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os.close(has_mapped)
    calls.unshare(calls.CLONE_NEWUSER | calls.CLONE_NEWNS)
    os.close(has_entered)
    os.read(mapped, 1)


def reveal(folders):
    """Let others reach folders that lie below a private one, such as root's home."""
    handles = {folder: os.open(folder, os.O_PATH) for folder in map(Path, folders)}
    for folder, fd in handles.items():
        for parent in reversed(folder.parents):
            if parent.exists() and not parent.stat().st_mode & 1:
                subprocess.run(["mount", "-t", "tmpfs", "-omode=755", "cover", parent], check=True)
        if not folder.exists():
            folder.mkdir(parents=True)
            bind = ["mount", "--no-canonicalize", "--bind", f"/proc/self/fd/{fd}", folder]
            subprocess.run(bind, pass_fds=[fd], check=True)


home, needed, *command = sys.argv[1:]
os.umask(0o022)
os.chown(home, UID, UID)
enter_namespaces()
Path("/proc/sys/user/max_user_namespaces").write_text("0")
reveal([home, *needed.split(":")])
os.setgroups([])
os.setresgid(UID, UID, UID)
os.setresuid(UID, UID, UID)
os.chdir(home)
engines = {name: os.environ[name] for name in ("DOCKER_HOST", "CONTAINER_HOST")}
env = {"HOME": home, "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "RINGFENCE_VM_ACCEL": "tcg"}
os.execve(command[0], command, env | engines)
