"""What is particular to Docker and Podman. Each test gets its engine from `--backend`."""

import gzip
import json
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
import sample_images
from hosts import engine as engines
from leftovers import count, eventually
from sample_images import entry, tar
from servers import Web

import ringfence
from ringfence import Gate, Policy, PolicyError, Sandbox, SandboxError, Unavailable
from ringfence.backends import scratch

ON_ENGINES = pytest.mark.only("docker", "podman")
VARIABLES = {"docker": "DOCKER_HOST", "podman": "CONTAINER_HOST"}
USER = 4321


@pytest.fixture
def engine(backend, monkeypatch):
    """Afterwards it has no container."""
    monkeypatch.setenv("RINGFENCE_POOL_SIZE", "0")
    host = os.environ[VARIABLES[backend]]
    found = engines.Engine(
        host,
        os.environ["RINGFENCE_CGROUP_PARENT"],
        Path(host.removeprefix("unix://")).parent,
        backend,
    )
    yield found
    assert eventually(found.containers, [], 30) == []


@pytest.fixture
def remote(engine, monkeypatch):
    monkeypatch.setenv("RINGFENCE_ENGINE", "remote")
    return Policy(image=sample_images.real("python"))


@pytest.mark.parametrize("name", VARIABLES)
def test_no_engine_is_found_out_before_the_sdk_is_imported(name):
    code = f"""
import sys, ringfence
try: ringfence.run("true", backend={name!r})
except ringfence.Unavailable as error: print(error, "docker" in sys.modules)"""
    env = {**os.environ, VARIABLES[name]: "unix:///nonexistent/socket"}
    said = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "no engine at unix:///nonexistent/socket" in said.stdout
    assert said.stdout.endswith(f"{VARIABLES[name]} to its address. False\n")


def test_a_socket_that_nothing_listens_on_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind("s")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/s")
    with pytest.raises(Unavailable, match="has stopped, or does not answer"):
        ringfence.run("true", backend="docker")


@ON_ENGINES
def test_the_engine_is_asked_for_the_limits_and_for_isolation(engine):
    with Sandbox(memory="64MiB", processes=9, cpus=0.5) as box:
        [found] = json.loads(engine.call("inspect", *engine.containers()).stdout)
        asked = found["HostConfig"]
        assert asked["Memory"] == asked["MemorySwap"] < 80 << 20
        assert (asked["PidsLimit"], asked["CpuQuota"]) == (10, 50_000)
        assert asked["ReadonlyRootfs"] and asked["NetworkMode"] == "none"
        assert os.environ["RINGFENCE_CGROUP_PARENT"] in box.run("cat /proc/self/cgroup").stdout


@ON_ENGINES
@pytest.mark.timing
def test_the_engine_holds_the_limits_and_a_timeout_ends_the_work(engine):
    with Sandbox(memory="64MiB", processes=9, cpus=0.5) as box:
        assert box.run("setsid sleep 25 & sleep 25", timeout=0.5).reason == "timeout"
        assert box.run("pgrep sleep").exit_code == 1
        # Each of these is smaller than the guest, which must outlive them.
        many = (
            "for i in 1 2 3 4 5 6 7; do dd if=/dev/zero of=/dev/null bs=13M count=500 & done; wait"
        )
        assert box.run(many).reason == "memory"
        assert box.run("true").ok


@ON_ENGINES
@pytest.mark.parametrize("moment", ["running", "made", "remote"])
def test_the_container_is_removed_when_its_caller_is_killed(engine, moment):
    image = sample_images.real("python") if moment == "remote" else None
    code = f"""
import docker, ringfence, time
def pause(*_): print(flush=True); time.sleep(25)
if {moment == "made"}: docker.APIClient.start = pause
ringfence.run("echo; sleep 25", backend={engine.name!r}, image={image!r}, on_output=pause)"""
    env = {**os.environ, "RINGFENCE_ENGINE": moment}
    with subprocess.Popen([sys.executable, "-c", code], env=env, stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline() and engine.containers()
        caller.kill()
    assert eventually(engine.containers, [], 20) == []
    assert count("sleep") == 0
    scratch.sweep()


@ON_ENGINES
def test_an_engine_that_dies_is_named(backend, monkeypatch):
    with engines.start(backend, image=False) as doomed:
        for name, value in doomed.variables().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RINGFENCE_POOL_SIZE", "0")
        with pytest.raises(SandboxError, match=f"the engine at {doomed.host} has stopped"):
            ringfence.run("echo; sleep 25", on_output=lambda *_: doomed.kill())
        with pytest.raises(Unavailable, match="has stopped"):
            ringfence.run("true")


@ON_ENGINES
def test_what_the_engine_lacks_is_refused_by_name(engine):
    for field, label in {"apparmor": "ringfence", "selinux": "a_u:a_r:a_t:s0"}.items():
        if field not in engine.call("info").stdout:
            with pytest.raises(Unavailable, match=f"^{field}: the engine has none"):
                ringfence.run("true", **{field: label})
    with pytest.raises(PolicyError, match=r"^image: the engine has no localhost:1/absent"):
        ringfence.run("true", image="localhost:1/absent")


@ON_ENGINES
@pytest.mark.parametrize("name", ["python", "busybox"])
def test_an_image_brings_its_files_variables_and_folder(engine, name):
    with Sandbox(image=sample_images.real(name)) as box:
        result = box.run("cat /etc/test-image; echo $GREETING $PWD; touch a; touch /a")
        assert result.stdout == f"{name}\nhello /app\n"
        assert result.stderr.count("\n") == 1 and "Read-only" in result.stderr
        assert box.run_code("import os; print(os.listdir())").stdout == "['a']\n"


@ON_ENGINES
def test_an_images_volume_cannot_cover_the_guest(engine, tmp_path):
    layer = tar(entry("data/note", b"the image's"))

    def image(volume):
        """Straight into the engine, since our own store drops volumes."""
        tag, path = f"localhost/volume:{len(volume)}", tmp_path / f"{len(volume)}.tar"
        sample_images.write_saved(path, layer, tags=[tag], settings={"Volumes": {volume: {}}})
        engine.call("load", "-i", str(path))
        return tag

    code = "import os; print(os.listdir('/data'), os.access('/data', os.W_OK))"
    assert ringfence.run_code(code, image=image("/data")).stdout == "[] False\n"
    for volume, why in [("/.ringfence/lib", "own files"), ("/x,src=y", "plain")]:
        with pytest.raises(PolicyError, match=why):
            ringfence.run_code("", image=image(volume))


@ON_ENGINES
def test_nothing_of_an_image_runs_before_it_is_confined(engine, tmp_path):
    settings = {"WorkingDir": "/app", "Env": ["LD_PRELOAD=/absent.so", "PYTHONHOME=/absent"]}
    layer = tar(entry("usr/bin/python3", b"broken", mode=0o755), entry("app/note", b"kept"))
    image = sample_images.write_oci(tmp_path / "image.tar", layer, settings=settings)
    with Sandbox(image=image) as box:
        assert box.files.read("note") == b"kept"


@ON_ENGINES
def test_a_remote_engine_refuses_what_needs_this_machine(remote, tmp_path):
    for field, value in {"workspace": tmp_path, "read": [tmp_path], "host_network": True}.items():
        with pytest.raises(Unavailable, match=f"^{field}: .* another machine"):
            ringfence.run("true", remote, **{field: value})
    with pytest.raises(Unavailable, match=r"^image: .* no Python 3\.9"):
        ringfence.run("true", image=sample_images.real("busybox"))


@ON_ENGINES
def test_a_remote_engine_gets_everything_in_frames(remote):
    gate = Gate()

    @gate.tool(read_only=True)
    def double(number: int) -> int:
        return 2 * number

    limits = {"memory": "64MiB", "disk": "8MiB", "processes": 8}
    with Web() as web:
        network = {"allow_hosts": [f"localhost:{web.port}"], "grant": gate.grant(["double"])}
        with Sandbox(remote, **limits, **network) as box:
            box.files.write("a", data := os.urandom(3 << 20))
            assert box.files.read("a") == data
            assert box.run_cell("from ringfence_tools import *; double(number=2)").value == "4"
            fetch = f"import urllib.request as u; u.urlopen('http://localhost:{web.port}').status"
            assert box.run_cell(fetch).value == "200"
            assert box.shell("echo $GREETING").stdout.strip() == "hello"


@ON_ENGINES
@pytest.mark.timing
def test_a_remote_engine_holds_the_limits(remote):
    with Sandbox(remote, memory="64MiB", disk="8MiB", processes=8) as box:
        assert box.run("sleep 25", timeout=0.3).reason == "timeout"
        assert box.run("while :; do :; done", cpu_time=0.2).reason == "cpu"
        assert box.run("head -c 20M /dev/zero > b").reason == "disk"
        assert box.run_code("b'x' * (200 << 20)").reason == "memory"


@ON_ENGINES
def test_an_ordinary_user_of_roots_engine(engine):
    code = """
with Sandbox(workspace=home, allow_hosts=["example.com"]) as box:
    print(box.run("id -u; touch a; getent hosts other.invalid").stdout, box.changes()[0].path)
with Sandbox(noexec=True) as box:
    print(box.run("cp /bin/true .; ./true").exit_code, box.changes()[0].path)"""
    modes = {path: path.stat().st_mode for path in (engine.folder, engine.folder / "socket")}
    try:
        for path in modes:
            os.chown(path, -1, USER)
            path.chmod(0o770)
        assert as_user(engine, code) == f"{USER}\n a\n126 true\n"
    finally:
        for path, mode in modes.items():
            os.chown(path, -1, 0)
            path.chmod(mode)


@pytest.mark.only("podman")
def test_a_rootless_engine(backend):
    code = """
with Sandbox(workspace=home, workspace_mode="write", memory="64MiB", processes=8) as box:
    print(box.run("id -u; grep CapEff /proc/self/status; touch a").stdout, os.stat("a").st_uid)
    print(box.run_code("import time; x = b'x' * (128 << 20); time.sleep(5)").reason)"""
    with engines.start(backend, image=False, user=USER) as rootless:
        assert as_user(rootless, code) == f"{USER}\nCapEff:\t{0:016}\n {USER}\nmemory\n"
        assert rootless.containers() == []


@ON_ENGINES
def test_humaneval_passes(engine):
    default = Path(__file__).parents[3] / "shared/data/HumanEval.jsonl.gz"
    if not (data := Path(os.environ.get("HUMANEVAL", default))).exists():
        pytest.skip("set HUMANEVAL to the path of HumanEval.jsonl.gz")
    with gzip.open(data) as lines:
        problems = list(map(json.loads, lines))[:: 1 if os.environ.get("EVERY_PROBLEM") else 41]
    form = "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})"
    jobs = [{"id": each["task_id"], "code": form.format(**each)} for each in problems]
    assert [result.id for result in ringfence.run_many(jobs) if not result.ok] == []


def as_user(engine, code):
    """Run `code` in a new home folder, on the system's Python, since ours may be in root's."""
    if not os.path.exists(python := f"/usr/bin/python3.{sys.version_info[1]}"):
        pytest.skip(f"there is no {python}")
    start = f"""
import functools, os, ringfence
Sandbox, home = functools.partial(ringfence.Sandbox, backend={engine.name!r}), os.getcwd()"""
    packages = f"{sysconfig.get_path('purelib')}:{Path(ringfence.__file__).parents[1]}"
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(home := f"{folder}/home")
        for path in (folder, home):
            os.chown(path, USER, USER)
        env = {"HOME": folder, "PYTHONPATH": packages, "RINGFENCE_POOL_SIZE": "0"}
        env |= {VARIABLES[engine.name]: engine.host}
        env |= {"RINGFENCE_CGROUP_PARENT": engine.cgroup_parent}
        ids = {"user": USER, "group": USER, "extra_groups": []}
        done = subprocess.run(
            [python, "-c", start + code], cwd=home, env=env, capture_output=True, text=True, **ids
        )
    return done.stdout + done.stderr
