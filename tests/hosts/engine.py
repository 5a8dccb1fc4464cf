"""A Docker engine of the tests' own, with one image: Debian with Python.

It has its own network, pid and mount namespaces, data folder and socket, and its containers'
cgroups lie below the caller's. `tests/hosts/conftest.py` offers it as the `docker` fixture.
"""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from leftovers import eventually

IMAGE = "ringfence-test"

_INSTALLED = Path(os.environ.get("RINGFENCE_TEST_DOCKER", "/var/cache/ringfence-test-docker"))
_CGROUPS = Path("/sys/fs/cgroup")
_CONTAINERD = """\
version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
"""
# The shell becomes dockerd, which as pid 1 takes all the rest with it.
_START = """
mount -t tmpfs run /run
containerd --config containerd.toml --root "$PWD/containerd" --address /run/containerd.sock &
until [ -S /run/containerd.sock ]; do sleep 0.05; done
exec dockerd --config-file daemon.json --containerd /run/containerd.sock
"""


@dataclass(frozen=True)
class Engine:
    host: str
    """Its address, as for DOCKER_HOST."""
    cgroup_parent: str
    folder: Path

    def call(self, *arguments, timeout: float = 60) -> subprocess.CompletedProcess[str]:
        """Run the Docker client."""
        client = [_INSTALLED / "bin/docker", "--config", self.folder, "--host", self.host]
        return subprocess.run(
            [*client, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    def run(self, command, *options, shared=(), timeout: float = 60):
        """Run `command` in a new container, which can read the host's `shared` folders."""
        mounts = [f"--volume={path}:{path}:ro" for path in shared]
        start = ["run", "--rm", "--network=none", *mounts, *options, IMAGE]
        return self.call(*start, *command, timeout=timeout)


def missing() -> str | None:
    """What this machine lacks to run an engine, if anything."""
    if not (_INSTALLED / "image.tar").exists():
        return f"there is no image in {_INSTALLED}; run .ci/install-docker"
    if os.geteuid():
        return "only root can start an engine"
    if not _cgroup_parent():
        return "an engine can stay below our own cgroup only with cgroup v1"
    return None


@contextlib.contextmanager
def start() -> Iterator[Engine]:
    with contextlib.ExitStack() as undo:
        folder = Path(tempfile.mkdtemp(prefix="engine-"))  # A socket's path must be short.
        undo.callback(shutil.rmtree, folder)
        engine = Engine(f"unix://{folder}/socket", _cgroup_parent(), folder)
        undo.callback(_remove_cgroups, _new_cgroups(engine.cgroup_parent))
        (folder / "containerd.toml").write_text(_CONTAINERD)
        (folder / "daemon.json").write_text(json.dumps(_settings(engine)))
        apart = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        log = undo.enter_context(open(folder / "log", "wb"))
        daemon = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *apart, "sh", "-ec", _START],
            cwd=folder,
            env={"PATH": f"{_INSTALLED}/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        undo.callback(_stop, daemon)
        eventually(
            lambda: daemon.poll() is not None or not engine.call("info").returncode, True, 60
        )
        made = engine.call("import", _INSTALLED / "image.tar", IMAGE)
        assert made.returncode == 0, made.stderr + (folder / "log").read_text()[-4000:]
        yield engine


def _settings(engine: Engine) -> dict[str, object]:
    return {
        "hosts": [engine.host],
        "data-root": f"{engine.folder}/data",
        "deprecated-key-path": f"{engine.folder}/key.json",
        "cgroup-parent": engine.cgroup_parent,
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        "bridge": "none",
        **dict.fromkeys(("iptables", "ip6tables", "ip-forward", "ip-masq"), False),
    }


def _stop(daemon: subprocess.Popen[bytes]) -> None:
    """The first process of a pid namespace is the last to go, so its parent's end tells of all."""
    with contextlib.suppress(OSError):
        for child in Path(f"/proc/{daemon.pid}/task/{daemon.pid}/children").read_text().split():
            os.kill(int(child), 9)
    daemon.wait(30)


def _cgroup_parent() -> str:
    """One path that is below our own group in every hierarchy, or "" if there is none."""
    own = [Path(line.split(":", 2)[2]) for line in Path("/proc/self/cgroup").read_text().split()]
    deepest = max(own, key=lambda path: len(path.parts))
    if len(own) == 1 or not all(deepest.is_relative_to(path) for path in own):
        return ""
    return str(deepest / f"ringfence-engine-{os.getpid()}")


def _new_cgroups(parent: str) -> list[Path]:
    """The folders that the engine will have to make, each before its parent."""
    leaves = {root.resolve() / parent[1:] for root in _CGROUPS.iterdir()}
    return [path for leaf in leaves for path in (leaf, *leaf.parents) if not path.exists()]


def _remove_cgroups(folders: list[Path]) -> None:
    for folder in folders:
        ours = folder.name.startswith("ringfence-engine-")
        for path in [name for name, *_ in os.walk(folder, topdown=False)] if ours else [folder]:
            with contextlib.suppress(OSError):  # Never made, or shared with another engine.
                os.rmdir(path)
