"""A Docker or Podman engine of the tests' own.

It has its own network, pid and mount namespaces, data folder and socket, and its containers'
cgroups lie below the caller's. `tests/hosts/conftest.py` offers it as the `docker` fixture.

    PYTHONPATH=tests python -m hosts.engine podman COMMAND...    run a command with one
"""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from leftovers import eventually

IMAGE = "ringfence-test"

_INSTALLED = Path(os.environ.get("RINGFENCE_TEST_DOCKER", "/var/cache/ringfence-test-docker"))
_CGROUPS = Path("/sys/fs/cgroup")
_CONTAINERD = """\
version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
"""
_PODMAN = """\
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
seccomp_profile = "{installed}/seccomp.json"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
conmon_path = ["{installed}/bin/conmon"]
tmp_dir = "{folder}/tmp"
[engine.runtimes]
runc = ["{installed}/bin/runc"]
[network]
network_backend = "cni"
network_config_dir = "{folder}/networks"
"""
# The shell becomes the engine. When that ends, so does pid 1, which takes all the rest with it.
_PRIVATE = "mount -t tmpfs run /run; mount -t tmpfs lib /var/lib\n"
_START = {
    "docker": """
containerd --config containerd.toml --root "$PWD/containerd" --address /run/containerd.sock &
until [ -S /run/containerd.sock ]; do sleep 0.05; done
exec dockerd --config-file daemon.json --containerd /run/containerd.sock
""",
    "podman": """
exec $AS podman --root "$PWD/data" --runroot "$PWD/run" --storage-driver "$DRIVER" \\
    system service --time 0 "unix://$PWD/socket"
""",
}
_VARIABLES = {"docker": "DOCKER_HOST", "podman": "CONTAINER_HOST"}
_serial = itertools.count()


@dataclass(frozen=True)
class Engine:
    host: str
    """Its address, as for DOCKER_HOST."""
    cgroup_parent: str
    folder: Path
    name: str = "docker"

    def variables(self) -> dict[str, str]:
        """What leads ringfence here, and the tests that it is given to."""
        variable = _VARIABLES[self.name]
        return {
            variable: self.host,
            f"RINGFENCE_TEST_{variable}": self.host,
            "RINGFENCE_CGROUP_PARENT": self.cgroup_parent,
        }

    def containers(self) -> list[str]:
        return self.call("ps", "--all", "--quiet").stdout.split()

    def kill(self) -> None:
        """End it as a crash would."""
        _end(int((self.folder / "pid").read_text()))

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
        start = ["run", "--rm", "--network=none", f"--cgroup-parent={self.cgroup_parent}"]
        start += [*mounts, *options, IMAGE]
        return self.call(*start, *command, timeout=timeout)


def missing() -> str | None:
    """What this machine lacks to run an engine, if anything."""
    if not all((_INSTALLED / name).exists() for name in ("image.tar", "bin/podman")):
        return f"there is no engine in {_INSTALLED}; run .ci/install-docker"
    if os.geteuid():
        return "only root can start an engine"
    if not _cgroup_parent():
        return "an engine can stay below our own cgroup only with cgroup v1"
    return None


@contextlib.contextmanager
def start(name: str = "docker", *, image: bool = True, user: int = 0) -> Iterator[Engine]:
    """With `image` it has `IMAGE`, Debian with Python. With `user`, Podman is rootless."""
    with contextlib.ExitStack() as undo:
        folder = Path(tempfile.mkdtemp(prefix="engine-"))  # A socket's path must be short.
        undo.callback(shutil.rmtree, folder)
        engine = Engine(
            f"unix://{folder}/socket", f"{_cgroup_parent()}-{next(_serial)}", folder, name
        )
        undo.callback(_remove_cgroups, _new_cgroups(engine.cgroup_parent))
        (folder / "containerd.toml").write_text(_CONTAINERD)
        (folder / "daemon.json").write_text(json.dumps(_settings(engine)))
        (folder / "containers.conf").write_text(_PODMAN.format(installed=_INSTALLED, folder=folder))
        os.chown(folder, user, user)
        env = {
            "PATH": f"{_INSTALLED}/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "CONTAINERS_CONF": f"{folder}/containers.conf",
            "DRIVER": "vfs" if user else "overlay",
            "AS": f"setpriv --reuid={user} --regid={user} --clear-groups" if user else "",
            **dict.fromkeys(("HOME", "XDG_RUNTIME_DIR"), str(folder)),
        }
        script = ["docker-init", "--", "sh", "-ec", _PRIVATE + _START[name]]
        apart = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        log = undo.enter_context(open(folder / "log", "wb"))
        daemon = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *apart, *script],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        undo.callback(daemon.wait, 30)
        undo.callback(lambda: daemon.poll() is None and _end(daemon.pid))
        (folder / "pid").write_text(str(daemon.pid))
        eventually(
            lambda: daemon.poll() is not None or not engine.call("version").returncode, True, 60
        )
        made = engine.call(*(["import", _INSTALLED / "image.tar", IMAGE] if image else ["version"]))
        assert made.returncode == 0, made.stderr + (folder / "log").read_text()[-4000:]
        yield engine


@contextlib.contextmanager
def offered(name: str) -> Iterator[None]:
    """Lead this process and its children to an engine, unless the tests were given one."""
    with contextlib.ExitStack() as stack:
        if not (missing() or f"RINGFENCE_TEST_{_VARIABLES[name]}" in os.environ):
            started = stack.enter_context(start(name, image=False))
            stack.enter_context(mock.patch.dict(os.environ, started.variables()))
        yield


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


def _end(parent: int) -> None:
    """The first process of a pid namespace is the last to go, so its parent's end tells of all."""
    with contextlib.suppress(OSError):
        for child in Path(f"/proc/{parent}/task/{parent}/children").read_text().split():
            os.kill(int(child), 9)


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


if __name__ == "__main__":
    with start(sys.argv[1], image=False) as started:
        nowhere = dict.fromkeys(_VARIABLES.values(), "unix:///nonexistent/engine.sock")
        status = subprocess.call(sys.argv[2:], env={**os.environ, **nowhere, **started.variables()})
    sys.exit(status)
