"""The programs, really installed in child processes."""

import json
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
from errno import EACCES, ENOSYS, EPERM

import pytest

from ringfence.errors import PolicyError, Unavailable
from ringfence.linux import seccomp
from ringfence.linux.seccomp import ALLOWED, bpf, programs
from ringfence.linux.seccomp.bpf import MACHINES, numbers

MACHINE = os.uname().machine
NUMBERS = numbers(MACHINE)
HIGH = 1 << 32  # A bit that the kernel drops from an `int` argument.

CHILD = """
import ctypes, json, os, struct, sys
libc = ctypes.CDLL(None, use_errno=True)
filters, NUMBERS, code = json.load(sys.stdin)

def call(name, *arguments):
    words = [ctypes.c_long(a) if isinstance(a, int) else a for a in (*arguments, 0, 0, 0, 0, 0, 0)]
    result = libc.syscall(NUMBERS.get(name, name), *words[:6])
    if name == "clone" and result == 0:
        os._exit(0)
    return ctypes.get_errno() if result == -1 else 0

fd = os.open("old", os.O_CREAT | os.O_RDWR, 0o600)
limit = ctypes.create_string_buffer(struct.pack("QQ", 5, 5))
HERE, HIGH = -100, 1 << 32
assert call("prctl", 38, 1) == 0
for text in filters:
    program = ctypes.create_string_buffer(bytes.fromhex(text))
    header = struct.pack("HP", len(text) // 16, ctypes.addressof(program))
    assert call("seccomp", 1, 0, header) == 0
exec(code)
"""


@pytest.fixture
def child(tmp_path_factory):
    """Run code under some programs, in a folder of its own."""

    def child(filters, code):
        return subprocess.run(
            [sys.executable, "-IS", "-c", CHILD],
            input=json.dumps([[each.hex() for each in filters], NUMBERS, code]),
            cwd=tmp_path_factory.mktemp("child"),
            capture_output=True,
            text=True,
            timeout=100,
        )

    return child


@pytest.fixture
def errors(child):
    """The errno, or 0, of each system call, given as the arguments of `call`."""

    def errors(filters, *calls, before=""):
        calls = ", ".join(f"call({each})" for each in calls)
        done = child(filters, f"{before}\nprint([{calls}])")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return errors


@pytest.fixture
def profile(tmp_path):
    def profile(*syscalls, default="SCMP_ACT_ALLOW", **more):
        path = tmp_path / "profile.json"
        path.write_text(json.dumps({"defaultAction": default, "syscalls": syscalls, **more}))
        return str(path)

    return profile


@pytest.fixture(params=["default", "none", "docker"])
def any_profile(request, profile):
    return {"default": "default", "none": None, "docker": profile()}[request.param]


@pytest.fixture
def guarded(any_profile):
    return programs(any_profile, noexec=False)


def refuse(*names, **more):
    return {"names": names, "action": "SCMP_ACT_ERRNO", **more}


MODE_CALLS = {
    "chmod": "b'old', {}",
    "fchmod": "fd, {}",
    "fchmodat": "HERE, b'old', {}",
    "creat": "b'a', {}",
    "open": "b'b', os.O_CREAT, {}",
    "openat": "HERE, b'c', os.O_CREAT, {}",
    "mknod": "b'd', 0o100000 | {}",
    "mknodat": "HERE, b'e', 0o100000 | {}",
}


@pytest.mark.parametrize("bit", [0o4000, 0o2000, 0o4000 | HIGH])
def test_no_call_sets_a_setuid_or_setgid_bit(errors, guarded, bit):
    calls = [f"{name!r}, {rest}" for name, rest in MODE_CALLS.items() if name in NUMBERS]
    calls.append("'openat', HERE, b'.', os.O_TMPFILE | os.O_RDWR, {}")
    set_id = [each.format(bit | 0o755) for each in calls]
    assert set(errors((), *set_id)) == {0}
    assert set(errors(guarded, *set_id)) == {EPERM}
    assert set(errors(guarded, *(each.format(0o1755) for each in calls))) == {0}


def test_fchmodat2_is_guarded_too(errors, guarded):
    calls = "'fchmodat2', HERE, b'old', 0o755", "'fchmodat2', HERE, b'old', 0o4755"
    bare = errors((), *calls)
    assert bare in ([0, 0], [ENOSYS, ENOSYS])
    assert errors(guarded, *calls) == [bare[0], EPERM]


def test_the_mode_of_an_open_that_creates_nothing_is_ignored(errors, guarded):
    assert errors(guarded, "'openat', HERE, b'.', os.O_DIRECTORY, 0o6777") == [0]


@pytest.mark.parametrize("attempt", ["'unshare', 0x10000000", "'clone', 0x10000000 | 17"])
def test_no_user_namespace_can_be_made(errors, guarded, attempt):
    assert errors((), attempt) == [0]
    assert errors(guarded, attempt, "'clone', 17", "'unshare', 0x400") == [EPERM, 0, 0]


def test_calls_that_a_filter_cannot_inspect_seem_absent(errors, guarded):
    opaque = "'clone3'", "'openat2'"
    assert ENOSYS not in errors((), *opaque)
    others = "'io_uring_setup'", "'io_uring_enter'", "'io_uring_register'", "470", "0x40000027"
    assert set(errors(guarded, *opaque, *others)) == {ENOSYS}


def test_the_limit_on_locks_can_be_read_but_not_set(errors, guarded):
    sets = [
        "'setrlimit', 10, limit",
        "'setrlimit', 10 | HIGH, limit",
        "'prlimit64', 0, 10, limit",
        "'prlimit64', os.getpid(), 10 | HIGH, limit",
        "'prlimit64', 0, 10, page",
    ]
    # A page whose address has a low half of zero.
    before = "page = 77 * HIGH; assert call('mmap', page, 4096, 3, 0x100022, -1) == 0"
    assert set(errors((), *sets, before=before)) == {0}
    assert set(errors(guarded, *sets, before=before)) == {EPERM}
    others = "'prlimit64', 0, 12, limit", "'setrlimit', 12, limit", "'prlimit64', 0, 10, 0, limit"
    assert set(errors(guarded, *others)) == {0}


def test_the_limits_of_pid_1_can_be_read_but_not_set(child, guarded):
    # The child is pid 1 of a namespace of its own, and installs the programs only then.
    code = """
assert call("unshare", 0x10000000 | 0x20000000) == 0
if os.fork() == 0:
    assert os.getpid() == 1
    for text in {}:
        program = ctypes.create_string_buffer(text)
        call("seccomp", 1, 0, struct.pack("HP", len(text) // 8, ctypes.addressof(program)))
    print(*(call("prlimit64", pid, 12, limit) for pid in (1, 1 | HIGH)), end=" ")
    print(call("prlimit64", 1, 12, 0, limit))
else:
    os.wait()
"""
    assert child((), code.format(())).stdout == "0 0 0\n"
    assert child((), code.format(guarded)).stdout == f"{EPERM} {EPERM} 0\n"


def test_noexec_takes_memfd_away(errors, any_profile):
    attempt = "'memfd_create', b'x'"
    assert errors(programs(any_profile, noexec=False), attempt) == [0]
    assert errors(programs(any_profile, noexec=True), attempt) == [ENOSYS]


@pytest.mark.skipif(MACHINE != "x86_64", reason="the machine code is x86's")
def test_a_32_bit_call_ends_the_process(child, guarded):
    code = """
import mmap
page = mmap.mmap(-1, 4096, prot=7)
page.write(bytes.fromhex("b814000000" "cd80" "c3"))  # mov eax, getpid; int 0x80; ret
address = ctypes.addressof(ctypes.c_char.from_buffer(page))
call("setrlimit", 4, bytes(16))  # No core dump.
print(ctypes.CFUNCTYPE(ctypes.c_int)(address)() == os.getpid())
"""
    if child((), code).stdout != "True\n":
        pytest.skip("this kernel runs no 32-bit code")
    assert child(guarded, code).returncode == -signal.SIGSYS


def test_the_default_refuses_what_is_not_listed(errors):
    calls = ["'keyctl', -1", "'add_key'", "'bpf', -1", "'setns', -1", "'personality', 0x400000"]
    assert EPERM not in errors(programs(None, noexec=False), *calls)
    assert set(errors(programs("default", noexec=False), *calls)) == {EPERM}


def test_the_default_allows_only_the_usual_socket_families(errors):
    usual = ["'socket', 1, 1", "'socket', 2, 1", "'socket', 10, 1", "'socket', 16, 3, 0"]
    unusual = ["'socket', 16, 3, 15", "'socket', 16 | HIGH, 3, 15", "'socketpair', 99, 1, 0, limit"]
    default = programs("default", noexec=False)
    assert EPERM not in errors((), *usual, *unusual)
    assert errors(default, *usual) == errors((), *usual)
    assert set(errors(default, *unusual)) == {EPERM}


def test_the_default_refuses_typing_into_a_terminal(errors):
    # On a plain file, so that ENOTTY shows that the call reached the kernel.
    calls = [f"'ioctl', fd, {request}, limit" for request in (0x5412, 0x541C, 0x5412 | HIGH)]
    default = programs("default", noexec=False)
    assert EPERM not in errors((), *calls)
    assert set(errors(default, *calls)) == {EPERM}
    assert errors(default, "'ioctl', fd, 0x541B, limit") == [0]


@pytest.mark.parametrize(
    "command",
    [
        "echo 42 > a; mkdir d; cp -a a d; tar cf t d; rm -r d; tar xf t; cat d/a",
        f"{sys.executable} -c 'import multiprocessing as m; print(*m.Pool(2).map(abs, [-42]))'",
        'node -e \'require("fs").readFile("old", () => console.log(42))\'',
        "java -version && echo 42",
        "gdb -batch -ex run /bin/true | grep -q 'exited normally' && echo 42",
    ],
    ids=["files", "python", "node", "java", "gdb"],
)
def test_ordinary_programs_run_under_the_default(child, command):
    if not shutil.which(command.split()[0]):
        pytest.skip("the program is not installed")
    done = child(programs("default", noexec=False), f"os.system({command!r})")
    assert done.stdout == "42\n", done.stderr


def decide(program, arch, number):
    """The action for a call, or None if it takes the arguments: the kernel's test for caching."""
    instructions, at, word = list(struct.iter_unpack("=HBBI", program)), 0, 0
    while True:
        code, yes, no, value = instructions[at]
        at += 1
        if code == bpf.RETURN:
            return value
        if code == bpf.LOAD:
            if value not in (bpf.NUMBER, bpf.ARCH):
                return None
            word = number if value == bpf.NUMBER else arch
        else:
            at += yes if {bpf.EQUALS: word == value, bpf.AT_LEAST: word >= value}[code] else no


@pytest.mark.parametrize("machine", MACHINES)
def test_the_default_decides_every_number_as_listed_and_stays_small(machine):
    program = seccomp.program(machine, allowlist=True, noexec=False)
    inspected = {*MODE_CALLS, "fchmodat2", "clone", "unshare", "setrlimit", "prlimit64", "ioctl"}
    inspected |= {"socket", "socketpair", "personality"}
    expected = dict.fromkeys(range(600), seccomp.ABSENT)
    for name, number in numbers(machine).items():
        if name not in seccomp.absent_calls(noexec=False):
            listed = bpf.ALLOW if name in ALLOWED else seccomp.REFUSE
            expected[number] = None if name in inspected else listed
    assert {n: decide(program, MACHINES[machine][0], n) for n in expected} == expected
    assert decide(program, 0x40000003, 0) == decide(program, 0x40000028, 0) == bpf.KILL_PROCESS
    assert len(program) // 8 < 120
    assert len(programs("default", noexec=True)) == 1


@pytest.mark.parametrize("machine", MACHINES)
def test_the_numbers_agree_with_libseccomp(machine):
    import pyseccomp

    ours = numbers(machine)
    theirs = {name: pyseccomp.resolve_syscall(MACHINES[machine][0], name) for name in ours}
    known = {name: number for name, number in theirs.items() if number >= 0}
    assert len(known) > 290
    assert known.items() <= ours.items()


def test_every_allowed_name_is_a_system_call():
    assert numbers("x86_64").keys() >= ALLOWED


def test_a_profile_refuses_with_the_error_that_it_names(errors, profile):
    path = profile(refuse("getppid", "of_another_arch"), refuse("getsid", errnoRet=EACCES))
    calls = "'getppid'", "'getsid'", "'getpgid'"
    assert errors((), *calls) == [0, 0, 0]
    assert errors(programs(path, noexec=False), *calls) == [EPERM, EACCES, 0]


@pytest.mark.parametrize(
    ("tests", "refused"),
    [
        ([(0, "EQ", 2, 0)], [2]),
        ([(0, "GT", 2, 0)], [3, 4]),
        ([(0, "MASKED_EQ", 1, 1)], [1, 3]),
        ([(0, "EQ", 1, 0), (0, "EQ", 4, 0)], [1, 4]),
        ([(0, "EQ", 1, 0), (1, "NE", 0, 0)], []),
    ],
)
def test_a_profile_can_test_arguments(errors, profile, tests, refused):
    args = [{"index": i, "op": f"SCMP_CMP_{o}", "value": a, "valueTwo": b} for i, o, a, b in tests]
    filters = programs(profile(refuse("umask", args=args)), noexec=False)
    found = errors(filters, *(f"'umask', {n}" for n in range(5)))
    assert [n for n, error in enumerate(found) if error] == refused


@pytest.mark.parametrize(
    ("condition", "applies"),
    [
        ({"includes": {"caps": ["CAP_SYS_ADMIN"]}}, False),
        ({"excludes": {"caps": ["CAP_SYS_ADMIN"]}}, True),
        ({"includes": {"arches": ["amd64", "arm64"], "minKernel": "4.8"}}, True),
        ({"includes": {"arches": ["s390x"]}}, False),
        ({"excludes": {"arches": ["amd64", "arm64"]}}, False),
        ({"includes": {"minKernel": "99.0"}}, False),
        ({"includes": {}, "excludes": None, "args": None, "comment": ""}, True),
    ],
)
def test_a_rule_applies_as_in_a_container_with_no_capabilities(errors, profile, condition, applies):
    filters = programs(profile(refuse("getppid", **condition)), noexec=False)
    assert errors(filters, "'getppid'") == [EPERM if applies else 0]


def test_an_allowlist_older_than_clone3_still_runs_threads(errors, profile):
    old = [name for name, n in NUMBERS.items() if n < 424 and name not in ("getppid", "seccomp")]
    path = profile({"names": old, "action": "SCMP_ACT_ALLOW"}, default="SCMP_ACT_ERRNO")
    before = "import threading; threading.Thread().start()"
    calls = "'getppid'", "'clone3'", "'faccessat2'"
    assert errors(programs(path, noexec=False), *calls, before=before) == [EPERM, ENOSYS, ENOSYS]


def test_a_profile_may_be_harsher_than_the_guards(child, profile):
    path = profile({"name": "openat2", "action": "SCMP_ACT_KILL_PROCESS"})
    code = "call('setrlimit', 4, bytes(16)); call('openat2')"
    assert child(programs(None, noexec=False), code).returncode == 0
    assert child(programs(path, noexec=False), code).returncode == -signal.SIGSYS


def test_an_edited_profile_is_read_again(errors, profile):
    assert errors(programs(profile(), noexec=False), "'getppid'") == [0]
    assert errors(programs(profile(refuse("getppid")), noexec=False), "'getppid'") == [EPERM]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({"names": ["read"], "action": "SCMP_ACT_NOTIFY"}, "SCMP_ACT_NOTIFY"),
        ({"action": "SCMP_ACT_LOG"}, '"names"'),
        ({"names": "read", "action": "SCMP_ACT_LOG"}, "syscalls[0].names"),
        (refuse("read", errnoRet=70000), "errnoRet"),
        (refuse("read", args=[{"index": 6, "op": "SCMP_CMP_EQ"}]), "index"),
        (refuse("read", args=[{"index": 0, "op": "EQUALS"}]), "EQUALS"),
        (refuse("read", args=[{"index": 0, "op": "SCMP_CMP_EQ", "value": 2**64}]), "value"),
        (refuse("read", includes={"minKernel": "new"}), "minKernel"),
    ],
)
def test_a_bad_rule_is_named(profile, rule, cause):
    with pytest.raises(PolicyError, match=rf"profile\.json.*{re.escape(cause)}"):
        programs(profile(rule), noexec=False)


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "No such file"), ("{,", "malformed"), ("{}", "defaultAction")]
)
def test_a_file_that_is_no_profile_is_named(tmp_path, text, cause):
    path = tmp_path / "profile.json"
    if text is not None:
        path.write_text(text)
    with pytest.raises(PolicyError, match=rf"profile\.json.*{cause}"):
        programs(str(path), noexec=False)


def test_only_a_profile_of_ones_own_needs_libseccomp(profile, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyseccomp", None)
    assert seccomp.program(MACHINE, allowlist=True, noexec=False)
    with pytest.raises(Unavailable, match=r"install.*libseccomp"):
        programs(profile(), noexec=False)
