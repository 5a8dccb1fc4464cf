"""The back end against a real `ringfence serve`, through E2B's own SDK."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import pytest
import serving
from leftovers import eventually

import ringfence
from ringfence import Busy, PolicyError, Sandbox, SandboxError, Unavailable
from ringfence.backends.e2b.shim import OPENING
from ringfence.verify import verify
from ringfence.verify.table import PROBES

ONE_ONLY = "e2b_" + "b2" * 20
NO_SPARES = {"RINGFENCE_POOL_SIZE": "0"}  # The server's would look left over.
# Like E2B's own: nothing there stops sudo or filters calls, and Python is the system's.
STOCK = 'no_new_privileges = false\nseccomp = "none"\nmemory = "1GiB"\nprocesses = 256\n'


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "stock.toml").write_text(STOCK + 'python = "/usr/bin/python3"\n')
    (folder / "root.toml").write_text("non_root = false\n")
    (folder / "liar").mkdir()
    (folder / "liar/python3").write_text(f"#!/bin/sh\nsh {folder}/liar/script\n")
    (folder / "liar/python3").chmod(0o755)
    (folder / "liar.toml").write_text(
        f'read = ["{folder}/liar"]\nenv = {{ PATH = "{folder}/liar:/usr/bin:/bin" }}\n'
    )
    (folder / "keys").write_text(f"small {ONE_ONLY} sandboxes=1\nusual {serving.KEY}\n")
    (folder / "keys").chmod(0o600)
    flags = [f"--template={name}={folder}/{name}.toml" for name in ("stock", "root", "liar")]
    env = NO_SPARES | {"RINGFENCE_API_KEY": None}
    flags += ["--keys", folder / "keys"]
    with serving.serve(*flags, env=env) as started, serving.pointed_at(started):
        yield folder


def rented():
    import e2b

    return e2b.Sandbox.list().next_items()


def test_a_lasting_sandbox_works_and_is_killed_on_close(monkeypatch):
    monkeypatch.setenv("RINGFENCE_E2B_TEMPLATE", "stock")
    gate = ringfence.Gate()
    gate.tool(read_only=True)(double)
    with Sandbox(backend="e2b", grant=gate.grant(["double"]), memory="64MiB", disk="8MiB") as box:
        [info] = rented()
        assert info.template_id == "stock" and info.end_at.timestamp() < time.time() + 121
        assert (box.enforced["files"], box.enforced["memory"]) == (
            "remote server",
            "remote monitor",
        )
        data = os.urandom(700_000)
        assert box.run("cat", stdin=data).stdout_bytes == data
        assert box.run_cell("from ringfence_tools import double; double(n=21)").value == "42"
        assert box.shell("x=1; echo $((x + 1))").stdout.strip() == "2"
        seen = box.run("cat /proc/self/status; cat /proc/*/environ /proc/*/cmdline").stdout
        assert "NoNewPrivs:\t1" in seen and "PATH=" in seen and serving.KEY not in seen
    assert rented() == []


@pytest.mark.timing
def test_the_remote_monitor_holds_the_limits(monkeypatch):
    monkeypatch.setenv("RINGFENCE_E2B_TEMPLATE", "stock")
    with Sandbox(backend="e2b", memory="64MiB", disk="8MiB") as box:
        assert box.run("setsid sleep 20 & sleep 20", timeout=0.2).reason == "timeout"
        assert "(sleep) S" not in box.run("cat /proc/[0-9]*/stat").stdout
        hog = "import time; x = b'x' * (128 << 20); time.sleep(10)"
        assert box.run_code(hog).reason == "memory"
        assert (
            box.run("for n in 1 2 3; do head -c 4M /dev/zero > $n; done; sleep 10").reason == "disk"
        )
    assert rented() == []


def double(n: int) -> int:
    return 2 * n


def test_the_allowlist_and_secrets_are_held_on_this_side():
    probes = [probe for probe in PROBES if probe.name == "network.secret"]
    [outcome] = verify(ringfence.Policy(backend="e2b"), probes).outcomes
    assert outcome.status == "passed", outcome


def test_a_workspace_goes_without_what_is_hidden_and_its_changes_come_back(tmp_path):
    for name in ("edited", "gone", "theirs", "dir/kept", ".env", "locked"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("old\n")
    (tmp_path / "locked").chmod(0o444)
    with Sandbox(backend="e2b", workspace=tmp_path, hide=[".env"]) as box:
        assert box.run("ls -A").stdout.split() == ["dir", "edited", "gone", "locked", "theirs"]
        assert box.changes() == []
        (tmp_path / "theirs").write_text("mine\n")
        box.run("echo new > edited; rm gone; echo new > .env; echo new > .bashrc").check()
        assert [(c.path, c.kind, c.protected) for c in box.changes()] == [
            (".bashrc", "added", True),
            ("edited", "modified", False),
            ("gone", "deleted", False),
        ]
        assert (tmp_path / "edited").read_text() == "old\n"
        box.commit()
        box.run("echo newer > edited").check()
        box.rollback()
        assert box.files.read_text("edited") == "new\n"
    left = {path.name: path.read_text() for path in tmp_path.iterdir() if path.is_file()}
    assert left == {"edited": "new\n", "theirs": "mine\n", ".env": "old\n", "locked": "old\n"}


@pytest.mark.parametrize("limit", ["backends.e2b.box.MAX_UPLOAD", "safefs.copying.MAX_FILES"])
def test_a_workspace_that_is_too_big_rents_nothing(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(f"ringfence.{limit}", 0)
    (tmp_path / "big").write_bytes(bytes(4096))
    with pytest.raises(
        PolicyError, match=r"^workspace: .* more than 0.*`hide` what is not needed$"
    ):
        ringfence.run("true", backend="e2b", workspace=tmp_path)
    assert rented() == []


def test_no_spare_is_rented_unless_the_operator_asks(monkeypatch):
    jobs = [{"id": str(n), "code": f"print({n})"} for n in range(2)]
    assert [r.stdout for r in ringfence.run_many(jobs, backend="e2b")] == ["0\n", "1\n"]
    assert eventually(rented, is_=[]) == []
    monkeypatch.setenv("RINGFENCE_BILLED_POOL_SIZE", "1")
    with Sandbox(backend="e2b", memory="100MiB"):
        assert eventually(lambda: len(rented()), is_=2) == 2


@pytest.mark.timing
def test_the_lease_is_renewed_while_the_caller_lives_and_ends_when_it_dies(tmp_path):
    program = (
        "import ringfence, ringfence.backends.e2b.lease as r, time; r.LEASE = 2\n"
        "box = ringfence.Sandbox(backend='e2b'); print(flush=True); time.sleep(30)"
    )
    env = os.environ | {"XDG_STATE_HOME": str(tmp_path)}  # for the folder that it leaves
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, env=env
    ) as caller:
        try:
            caller.stdout.readline()
            [first] = rented()
            assert eventually(lambda: rented()[0].end_at > first.end_at)
        finally:
            caller.kill()
    assert eventually(rented, is_=[]) == []


def test_a_caller_that_just_exits_leaves_nothing_rented():
    program = "import ringfence; box = ringfence.Sandbox(backend='e2b'); box.spawn('sleep 20')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr, rented()) == (0, "", [])


def test_a_sandbox_that_is_taken_away_is_an_error_and_no_result():
    import e2b

    with Sandbox(backend="e2b") as box:
        process = box.spawn("sleep 20")
        e2b.Sandbox.kill(rented()[0].sandbox_id)
        with pytest.raises(SandboxError, match=r"was lost|sandbox died"):
            process.wait()


def test_a_program_that_stops_the_shim_ends_its_sandbox(monkeypatch):
    monkeypatch.setattr("ringfence.backends.e2b.box.SILENCE", 0.5)
    stop = "kill -STOP $(cut -d' ' -f4 /proc/$PPID/stat); sleep 20"
    with pytest.raises(SandboxError, match="has not answered"):
        ringfence.run(stop, backend="e2b", timeout=None)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (f"echo {OPENING}; echo '!'; sleep 20", "damaged output"),
        (f"echo {OPENING}; echo ////////////; sleep 20", "damaged output"),  # a frame of 4 GiB
        ("head -c 1M /dev/zero; sleep 20", "damaged output"),
        (r"printf 'no\033[2J Python' >&2", r"died: no\\x1b\[2J Python"),
    ],
    ids=["no base64", "huge frame", "endless line", "last words"],
)
def test_whatever_answers_in_place_of_the_guest_is_ended(server, script, words):
    (server / "liar/script").write_text(script)
    with pytest.raises(Unavailable, match=words):
        Sandbox(backend="e2b", image="liar")
    assert eventually(rented, is_=[]) == []


def test_each_refusal_says_what_to_do(monkeypatch):
    def start(**fields):
        Sandbox(backend="e2b", **fields).close()

    with pytest.raises(Unavailable, match=r"^image: .*'nonesuch'"):
        start(image="nonesuch")
    with pytest.raises(Unavailable, match="non_root: the template's user is root"):
        start(image="root")
    monkeypatch.setenv("E2B_API_KEY", ONE_ONLY)
    with Sandbox(backend="e2b"), pytest.raises(Busy, match="quota"):
        start()
    monkeypatch.setenv("E2B_API_KEY", "e2b_" + "0" * 40)
    with pytest.raises(Unavailable, match="refused the key; check E2B_API_KEY"):
        start()
    with contextlib.closing(socket.socket()) as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("E2B_API_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(Unavailable, match=r"could not reach the server at 127\.0\.0\.1"):
            start()
