"""What `auto` picks. Each test has a process of its own, in which the kernel refuses what it names."""

import subprocess
import sys
import textwrap

import pytest
from matrix import problem_with

import ringfence
from ringfence import Unavailable

PRELUDE = """
import errno, os, pyseccomp, ringfence, sys
from ringfence import Policy
from ringfence.backends import selection
from ringfence.backends import selection
from ringfence.plan.network_config import NO_NEEDS

MOUNTS = ("mount", "open_tree", "move_mount", "pivot_root")

def refuse(*calls, action=pyseccomp.ERRNO(errno.EPERM)):
    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    for call in calls:
        rules.add_rule(action, call)
    rules.load()

def refuse_namespaces(number=errno.EPERM):
    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    for flag in (0x20000, 0x10000000, 0x20000000):
        for call in ("unshare", "clone"):
            rules.add_rule(pyseccomp.ERRNO(number), call, pyseccomp.Arg(0, pyseccomp.MASKED_EQ, flag, flag))
    rules.load()

def pick(**fields):
    try:
        return ringfence.run(["true"], **fields).backend
    except ringfence.RingfenceError as error:
        return f"{type(error).__name__}: {error}"

def watch(name):
    backend, calls = selection.load(name), []
    prepare = backend.prepare
    backend.prepare = lambda *arguments: calls.append(arguments) or prepare(*arguments)
    return calls
"""
HOSTS = {
    "no namespaces": "refuse_namespaces()",
    "no mounts in them": "refuse(*MOUNTS)",
    "a mount is fatal": "refuse(*MOUNTS, action=pyseccomp.KILL_PROCESS)",
}
on_each_host = pytest.mark.parametrize("host", HOSTS.values(), ids=HOSTS)


def check(*parts):
    for name in ("native", "landlock"):
        if problem := problem_with(name):
            pytest.skip(problem)
    code = "\n".join([PRELUDE, *map(textwrap.dedent, parts)])
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


@on_each_host
def test_auto_falls_to_what_works_and_then_no_longer_pays_for_it(host):
    code = """
        assert (picked := pick()) == pick(timeout=5) == "landlock", picked
        calls = watch("native"), watch("bubblewrap"), watch("landlock")
        assert pick() == pick(timeout=6, env={"A": "b"}) == "landlock"
        assert calls == ([], [], []), calls
        assert selection.prepared(Policy(), NO_NEEDS).backend == "landlock"
        assert pick(isolation="container").startswith("Unavailable: isolation: ")
        assert pick(backend="native").startswith(("Unavailable: backend: ", "SandboxError: "))
    """
    check(host, code)


@on_each_host
def test_reports_name_the_back_end_that_a_run_would_get(host):
    check(host, "assert selection.choose(Policy()).name == 'landlock'")


def test_callers_that_start_together_all_fall_through():
    code = """
        import asyncio
        async def together():
            return await asyncio.gather(*(ringfence.aio.run(["true"]) for _ in range(6)))
        assert {result.backend for result in asyncio.run(together())} == {"landlock"}
    """
    check("refuse(*MOUNTS)", code)


def test_a_field_that_one_back_end_lacks_moves_only_that_policy():
    code = """
        native = selection.load("native")
        prepare = native.prepare
        def lacking(policy, *rest):
            if policy.cpus:
                raise ringfence.Unavailable("cpus: not here")
            return prepare(policy, *rest)
        native.prepare = lacking
        assert (second := pick(cpus=1)) in ("bubblewrap", "landlock"), second
        calls = watch("native")
        assert (pick(cpus=1), calls) == (second, [])
        assert pick() == "native"
        assert pick(cpus=1, backend="native") == "Unavailable: cpus: not here"
    """
    check(code)


def test_a_refusal_lapses():
    code = """
        import time, types
        assert pick() == "landlock"
        calls = watch("native")
        selection.time = types.SimpleNamespace(monotonic=lambda: time.monotonic() + selection.RETRY_AFTER)
        assert pick() == "landlock"
        assert calls
    """
    check("refuse_namespaces()", code)


@pytest.mark.parametrize(
    "host",
    [
        "refuse_namespaces(errno.ENOMEM)",
        "refuse(*MOUNTS, action=pyseccomp.ERRNO(errno.ENOMEM))",
        "refuse(*MOUNTS, action=pyseccomp.ERRNO(errno.ENOSPC))",
    ],
)
def test_a_shortage_is_an_error_and_no_ground_for_weaker_isolation(host):
    code = """
        assert (picked := pick()).startswith("SandboxError: native could not start"), picked
        assert picked == pick() and "try again" in picked
    """
    check(host, code)


def test_running_out_of_descriptors_passes():
    code = """
        import resource
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        selection.prepare(Policy(memory="99MiB"))  # All is imported, and no box is built.
        from ringfence import run
        seen = set()
        for most in range(3, 40):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, limits[1]))
            try:
                seen.add(pick().partition(":")[0])
            except OSError:
                seen.add("OSError")
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        failures = {"SandboxError", "Unavailable", "OSError"}
        assert seen & failures and seen <= {*failures, "native"}, seen
        assert pick() == "native"
    """
    check(code)


def test_a_sandbox_that_fails_for_the_policy_s_own_paths_is_an_error(tmp_path):
    # As a sandbox that writes there could: the folder is replaced between planning and building.
    code = f"""
        folder = {str(tmp_path / "given")!r}
        os.mkdir(folder)
        native = selection.load("native")
        prepare = native.prepare
        def sabotaged(policy, *rest):
            blueprint = prepare(policy, *rest)
            if policy.read:
                os.rename(folder, folder + "-old")
                os.symlink(folder + "-old", folder)
            return blueprint
        native.prepare = sabotaged
        assert (picked := pick(read=[folder])).startswith("Unavailable: backend: native could not"), picked
        assert pick() == "native"
    """
    check(code)


def test_a_back_end_that_has_worked_is_never_given_up():
    code = """
        assert pick() == "native"
        refuse_namespaces()
        assert (picked := pick(preload=["csv"])).startswith("Unavailable: backend: native"), picked
        assert pick() == "native"
    """
    check(code)


def test_with_nothing_that_confines_auto_runs_nothing():
    code = """
        refuse("landlock_create_ruleset", action=pyseccomp.ERRNO(errno.ENOSYS))
        for isolation in ("none", "process"):
            picked = pick(isolation=isolation)
            assert picked.startswith("Unavailable: backend: none here"), picked
            assert all(f"\\n{name}: " in picked for name in ("native", "bubblewrap", "landlock"))
        assert pick(backend="basic") == "basic"
    """
    check("refuse_namespaces()", code)


def test_none_waives_only_the_default_isolation():
    assert ringfence.run(["true"], backend="none").backend == "none"
    for backend, isolation in (("none", "process"), ("basic", "container"), ("native", "vm")):
        with pytest.raises(Unavailable, match=f"^isolation: {backend} gives"):
            ringfence.run(["true"], backend=backend, isolation=isolation)


@pytest.mark.parametrize("name", ["docker", "seatbelt" if sys.platform == "linux" else "landlock"])
def test_a_missing_back_end_is_named_with_its_field(name):
    with pytest.raises(Unavailable, match=f"^backend: .*{name}"):
        ringfence.run(["true"], backend=name)
