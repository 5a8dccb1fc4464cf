"""What the supervisor adds to Landlock, on each ABI that changes what it has to do."""

import ctypes
import os
import pty
import signal
import socket
import stat
import subprocess
import textwrap
from types import SimpleNamespace

import leftovers
import pytest

import ringfence
from ringfence import Sandbox

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.only("landlock")]

PRELUDE = """
import ctypes, errno, fcntl, os, signal, socket, struct, sys, threading, time
libc = ctypes.CDLL(None, use_errno=True)
def attempt(action, *arguments):
    try:
        if action(*arguments) == -1:
            raise OSError(ctypes.get_errno(), "")
        print("ok")
    except OSError as error:
        print(errno.errorcode[error.errno])
"""


@pytest.fixture(params=[2, 6, None], ids=["ABI 2", "ABI 6", "newest"])
def abi(request, monkeypatch):
    """The real kernel, asked for no more than an older one has."""
    from ringfence.backends.blueprint import PlanCache
    from ringfence.backends.selection import load
    from ringfence.linux import landlock

    version = min(request.param or 99, landlock.abi())
    monkeypatch.setattr(landlock, "abi", lambda: version)
    monkeypatch.setattr(load("landlock"), "plan_cache", PlanCache())
    return version


def outcomes(code, **policy):
    return ringfence.run_code(PRELUDE + textwrap.dedent(code), **policy).check().stdout.split()


@pytest.fixture
def places(tmp_path):
    for name in ("open", "closed"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text("canary")
    policy = {"write": [tmp_path / "open"], "read": [tmp_path / "closed"]}
    return SimpleNamespace(open=tmp_path / "open", closed=tmp_path / "closed", policy=policy)


def test_metadata_changes_only_where_writing_is_allowed(abi, places):
    before = (places.closed / "file").stat()
    said = outcomes(
        f"""
        for path in {[f"{places.open}/file", f"{places.closed}/file"]}:
            fd = os.open(path, os.O_RDONLY)
            attempt(os.chmod, path, 0o666)
            attempt(os.fchmod, fd, 0o666)
            attempt(os.chmod, f"/proc/self/fd/{{fd}}", 0o666)
            attempt(os.utime, path, (1, 1))
            attempt(os.utime, fd, (1, 1))
            attempt(os.chown, path, -1, os.getgid())
            attempt(os.truncate, path, 1)
        attempt(os.open, path, os.O_RDONLY | os.O_TRUNC)
        attempt(fcntl.ioctl, fd, 0x40086602, struct.pack("l", 0x40))
        """,
        **places.policy,
    )
    assert said[:14] == ["ok"] * 7 + ["EACCES"] * 7
    assert said[14] in ("EACCES", "EPERM") and said[15] == "ENOTTY"
    assert (places.closed / "file").stat().st_ctime_ns == before.st_ctime_ns
    assert stat.S_IMODE((places.open / "file").stat().st_mode) == 0o666


def test_a_path_that_changes_during_the_call_gains_nothing(abi, places):
    (places.open / "hide").write_text("canary")
    said = outcomes(
        f"""
        harmless = b"{places.open}/file"
        aims = [harmless, b"{places.open}/hide", harmless, b"{places.closed}/file"]
        path, done, seen = ctypes.create_string_buffer(512), False, set()
        def swap():
            while not done:
                for aim in aims:
                    libc.strcpy(path, aim)
        threading.Thread(target=swap).start()
        for _ in range(1500):
            libc.chmod(path, 0o777)
            if (fd := libc.open(path, os.O_RDWR)) >= 0:
                seen.add(os.fstat(fd).st_ino)
                os.close(fd)
        done = True
        print(*seen)
        """,
        hide=[places.open / "hide"],
        **places.policy,
    )
    assert said == [str((places.open / "file").stat().st_ino)]
    modes = [stat.S_IMODE(p.stat().st_mode) for p in (places.open / "hide", places.closed / "file")]
    assert 0o777 not in modes and (places.open / "file").stat().st_mode & 0o777 == 0o777


def test_a_folder_with_something_hidden_works_as_usual(abi, places):
    (places.open / "deep").mkdir()
    (places.open / "deep" / ".env").write_text("canary")
    policy = {"workspace": places.open, "workspace_mode": "write", "hide": ["deep/.env"]}
    line = """
        umask 027; mkdir -p new/er; echo a > new/er/a; mv new/er/a deep/b; ln -s b deep/c
        ln deep/b d; cat deep/c d; echo e > file.new; mv file.new file; cat file; rm -r new d
        mkfifo p; cat p & echo f > p; wait; stat -c %a deep/b; ls deep
    """
    done = ringfence.run(line, **policy)
    assert (done.stdout.split(), done.stderr) == (["a", "a", "e", "f", "640", "b", "c"], "")
    for line in ("cat deep/.env", "ln deep/.env x", "mv deep x", "mv deep/.env x", "rm deep/.env"):
        assert not ringfence.run(line, **policy).ok
    assert "denied" in ringfence.run("ln -s deep/.env y; cat y", **policy).stderr
    assert (places.open / "deep" / ".env").read_text() == "canary"


def test_it_reaches_its_own_servers_and_none_of_the_hosts(abi):
    with socket.create_server(("127.0.0.1", 0)) as host:
        said = outcomes(
            f"""
            def call(port):
                socket.create_connection(("localhost", port))
            own = socket.create_server(("0.0.0.0", 0))
            port = own.getsockname()[1]
            attempt(call, port)
            own.close()
            attempt(call, port)
            attempt(call, {host.getsockname()[1]})
            address = ("127.0.0.1", {host.getsockname()[1]})
            attempt(socket.socket().sendto, b"x", socket.MSG_FASTOPEN, address)
            """
        )
        assert said == ["ok", "ECONNREFUSED", "ECONNREFUSED", "ENOTSUP"]
        host.setblocking(False)
        with pytest.raises(BlockingIOError):
            host.accept()


def test_two_sandboxes_serve_on_one_port_and_reach_only_themselves():
    serve = "import socket; s = socket.create_server(('127.0.0.1', 48123))"
    call = "socket.create_connection(('127.0.0.1', 48123)); s.accept()"
    with Sandbox() as one, Sandbox() as other:
        for line in (serve, call):
            assert one.run_cell(line).ok and other.run_cell(line).ok
        assert other.run_cell("s.close()").ok
        assert "ConnectionRefusedError" in str(other.run_cell(call).error)


def test_a_port_that_was_only_tried_is_free_again():
    code = """
        with socket.socket() as trial:
            trial.bind(("127.0.0.1", 0))
            port = trial.getsockname()[1]
        attempt(socket.socket().bind, ("127.0.0.1", port))
        for _ in range(1500):
            socket.socket().close()
    """
    assert outcomes(code) == ["ok"]


def test_a_full_backlog_holds_up_only_its_caller():
    code = """
        server = socket.socket(socket.AF_UNIX)
        server.bind("/tmp/s")
        server.listen(0)
        socket.socket(socket.AF_UNIX).connect("/tmp/s")
        second = threading.Thread(target=attempt, args=(socket.socket(socket.AF_UNIX).connect, "/tmp/s"))
        second.start()
        time.sleep(0.1)
        open("file", "w").close()
        print(second.is_alive())
        server.accept()
    """
    assert outcomes(code) == ["True", "ok"]


def test_no_datagram_reaches_the_host(abi, tmp_path):
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as local,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        local.bind(str(tmp_path / "s"))
        udp.bind(("127.0.0.1", 0))
        said = outcomes(
            f"""
            one, other = socket.socketpair(type=socket.SOCK_DGRAM)
            one.send(b"own")
            print(other.recv(9).decode())
            attempt(one.sendto, b"x", "{tmp_path}/s")
            attempt(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto, b"x", "{tmp_path}/s")
            attempt(socket.socket(type=socket.SOCK_DGRAM).sendto, b"x", {udp.getsockname()})
            """,
            write=[tmp_path],
        )
        assert said[0] == "own" and "ok" not in said[2:]
        for each in (local, udp):
            with pytest.raises(BlockingIOError):
                each.recv(9, socket.MSG_DONTWAIT)


def test_a_socket_of_the_hosts_opens_only_if_it_is_named(abi, tmp_path):
    code = f"attempt(socket.socket(socket.AF_UNIX).connect, '{tmp_path}/s')"
    with socket.socket(socket.AF_UNIX) as host:
        host.bind(str(tmp_path / "s"))
        host.listen()
        assert outcomes(code, write=[tmp_path / "s"]) == ["ok"]
        assert outcomes(code, write=[tmp_path]) == ["EACCES"]


def test_calls_on_processes_stay_inside(abi):
    with subprocess.Popen(["sleep", "30"], start_new_session=True) as canary:
        said = outcomes(
            f"""
            import resource, subprocess
            own = subprocess.Popen(["sleep", "30"], start_new_session=True)
            for pid in (own.pid, {canary.pid}):
                attempt(os.setpriority, os.PRIO_PROCESS, pid, 5)
                attempt(os.sched_setaffinity, pid, os.sched_getaffinity(0))
                attempt(resource.prlimit, pid, resource.RLIMIT_NOFILE, (9, 9))
                attempt(os.pidfd_open, pid)
                attempt(os.killpg, pid, 0)
                attempt(os.kill, pid, signal.SIGTERM)
            """
        )
        assert (said, canary.poll()) == (["ok"] * 6 + ["ESRCH"] * 6, None)
        canary.kill()


def test_proc_shows_only_its_own(abi):
    code = f"""
        print(os.listdir("/proc").count(str(os.getpid())), sum(map(str.isdigit, os.listdir("/proc"))))
        for pid in (os.getpid(), os.getppid(), {os.getpid()}):
            attempt(open, f"/proc/{{pid}}/cmdline")
        attempt(open, "/proc/self/net/tcp")
    """
    assert outcomes(code) == ["1", "1", "ok", "ENOENT", "ENOENT", "ENOENT"]


def test_only_its_own_terminals_open(abi):
    master, other_end = pty.openpty()
    code = f"""
        attempt(os.open, os.ttyname(os.openpty()[1]), os.O_RDWR)
        attempt(os.open, "{os.ttyname(other_end)}", os.O_RDWR)
        attempt(os.open, "/proc/self/root{os.ttyname(other_end)}", os.O_RDWR | os.O_WRONLY)
    """
    try:
        assert outcomes(code) == ["ok", "EACCES", "EPERM"]
    finally:
        os.close(master)
        os.close(other_end)


def test_tmp_and_shared_memory_are_its_own(abi):
    name = f"ringfence-{os.urandom(6).hex()}"
    line = f"""
        echo a > /dev/shm/{name}; mkdir /tmp/{name}; cp /bin/cat /tmp/{name}
        cd /tmp/{name} && /tmp/{name}/cat /dev/shm/{name} && ls /tmp "$TMPDIR"/{name}/cat | wc -l
    """
    assert ringfence.run(line).check().stdout.split()[0] == "a"
    assert not os.path.exists(f"/tmp/{name}") and not os.path.exists(f"/dev/shm/{name}")


def test_system_v_objects_are_refused():
    libc = ctypes.CDLL(None)
    assert (own := libc.shmget(0, 4096, 0o600)) >= 0
    try:
        assert outcomes(f"attempt(libc.shmctl, {own}, 0, None)") == ["EPERM"]
    finally:
        assert libc.shmctl(own, 0, None) == 0


def test_the_supervisor_counts_processes_where_no_cgroup_does(monkeypatch):
    from ringfence.linux import cgroup_host

    monkeypatch.setattr(cgroup_host, "find", lambda: cgroup_host.Cgroups(None, {}))
    code = """
        made = []
        def fork():
            for _ in range(10):
                try:
                    made.append(os.posix_spawn("/bin/sleep", ["sleep", "20"], {}))
                except BlockingIOError:
                    pass
        for _ in range(40):
            os.waitpid(os.posix_spawn("/bin/true", ["true"], {}), 0)
        fork()
        print(len(made))
        sys.exit(1)
    """
    done = ringfence.run_code(PRELUDE + textwrap.dedent(code), processes=7)
    assert (done.stdout, done.reason, done.enforced["processes"]) == (
        "6\n",
        "processes",
        "supervisor",
    )


def test_a_shell_is_not_interrupted_by_its_own_children():
    done = ringfence.run(["sh", "-c", "for n in $(seq 60); do : | : | : | : > file; done"])
    assert (done.exit_code, done.stderr) == (0, "")


def test_no_daemon_outlives_a_guest_that_is_killed():
    with Sandbox() as box:
        said = box.run("(setsid sleep 25 > /dev/null 2>&1 & echo $!); echo $PPID").stdout
        daemon, guest = map(int, said.split())
        assert {daemon, guest} <= set(leftovers.descendants(os.getpid()))
        os.kill(guest, signal.SIGKILL)
        assert leftovers.eventually(lambda: not leftovers.is_running(daemon))


def test_the_guest_cannot_be_signalled_by_a_side_door(abi):
    code = """
        server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        for pid in (os.getpid(), os.getppid()):
            attempt(fcntl.fcntl, client, fcntl.F_SETOWN, pid)
        server.bind("s"), server.listen(), client.connect("s")
        attempt(client.getsockopt, socket.SOL_SOCKET, 77)
    """
    assert outcomes(code) == ["ok", "ESRCH", "ENOPROTOOPT"]


def test_a_socket_is_made_where_the_callers_descriptor_leads(places):
    code = """
        os.mkdir("own")
        for number in range(30, 40):
            os.dup2(os.open("own", os.O_RDONLY), number)
            socket.socket(socket.AF_UNIX).bind(f"/proc/self/fd/{number}/{number}")
        print(len(os.listdir("own")))
    """
    assert outcomes(code, workspace=places.open, workspace_mode="write") == ["10"]


def test_fifos_in_tmp_wait_as_they_would_anywhere():
    line = "mkfifo -m 600 /tmp/a /tmp/b; cat </tmp/a >/tmp/b & exec 3>/tmp/a 4</tmp/b; echo x >&3"
    assert (
        ringfence.run(f"{line}; head -n 1 <&4; touch /dev/null", timeout=20).check().stdout == "x\n"
    )


@pytest.mark.parametrize(
    "change",
    [
        "touch a ~/a /tmp/a /dev/shm/a",
        "chmod 700 .",
        "echo >> $(which pip)",
        "mkdir -p a/b; chmod 0 a",
    ],
)
def test_each_sandbox_gets_fresh_folders(change):
    from ringfence.sandbox import connection

    look = "stat -c %a .; ls -A . ~ /tmp /dev/shm | grep -v /; cksum < $(which pip) | cut -d' ' -f2"
    seen = []
    for _ in range(12):
        *state, place = ringfence.run(f"{look}; echo $PWD; {change}").check().stdout.splitlines()
        seen.append((int(state.pop()) - len(place), state, place))
        leftovers.eventually(lambda: not any(each.closed for each in list(connection.live)))
    assert all(each[:2] == seen[0][:2] for each in seen)
    assert len({place for *_, place in seen}) == len(seen)


def test_a_kernel_that_is_too_old_is_refused(monkeypatch):
    from ringfence.backends.selection import load
    from ringfence.linux import landlock

    policy = ringfence.Policy(read=["/usr"])
    assert load("landlock").prepare(policy)
    monkeypatch.setattr(landlock, "abi", lambda: 1)
    with pytest.raises(ringfence.Unavailable, match=r"ABI 1.*Linux 5\.19"):
        load("landlock").prepare(policy)


def test_a_template_home_gets_no_blueprint_that_was_planned_without_it():
    from ringfence.policy import working_at_home

    ringfence.run("touch /workspace/a").check()
    at_home = working_at_home(ringfence.Policy(), "/home/template")
    assert ringfence.run("touch /home/template/a && ls", at_home).check().stdout == "a\n"
    ringfence.run("touch /workspace/a").check()
