"""The invariant that every test passes through: afterwards, nothing of a sandbox is left."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import leftovers
import pytest
from hypothesis import HealthCheck, settings

# Nothing that Hypothesis decides may depend on the clock, since the machine may be busy.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# A shell's background jobs ignore these, and the programs that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
leftovers.adopt_orphans()

# Tests reach only the engines that were started for them, and never the machine's KVM.
for name in ("DOCKER_HOST", "CONTAINER_HOST"):
    os.environ[name] = os.environ.get(f"RINGFENCE_TEST_{name}", "unix:///nonexistent/engine.sock")
os.environ["RINGFENCE_VM_ACCEL"] = "tcg"


@pytest.fixture(scope="session", autouse=True)
def state_home():
    folder = tempfile.mkdtemp(prefix="ringfence-tests-")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", folder)
        yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def removable_temp_folders(tmp_path_factory):
    """pytest can't remove a read-only folder that holds another, and would keep all of that run."""
    yield
    unlock = ["-type", "d", "!", "-perm", "-700", "-exec", "chmod", "u+rwx", "{}", ";"]
    subprocess.run(["find", tmp_path_factory.getbasetemp(), *unlock], capture_output=True)


@pytest.fixture(scope="session", autouse=True)
def engines(request):
    """`--backend docker` starts one, as our descendant, so that what it leaves is seen."""
    with contextlib.ExitStack() as stack:
        for name in {"docker", "podman"} & set(request.config.getoption("backend")):
            from hosts import engine

            stack.enter_context(engine.offered(name))
        if "e2b" in request.config.getoption("backend"):
            import serving

            # Roomy, so that the limits that bind are the policy's. Spares would look left over.
            flags = "--memory", "4GiB", "--disk", "1GiB", "--processes", 1024, "--open-files", 4096
            server = stack.enter_context(serving.serve(*flags, env={"RINGFENCE_POOL_SIZE": "0"}))
            stack.enter_context(serving.pointed_at(server))
        yield


@pytest.fixture
def unmasked_sockets(monkeypatch):
    """For a test that reads "/": other programs' sockets may be too many to mask, or be replaced."""
    monkeypatch.setattr("ringfence.plan.file_guard.MAX_SEARCHED", 0)


@pytest.fixture(autouse=True)
def nothing_is_left(state_home, engines):
    before = leftovers.snapshot(os.getpid(), state_home)
    yield
    if pool := sys.modules.get("ringfence.sandbox.pool"):
        pool.drain()
        assert not pool.connections.live, "a sandbox was left open"
        assert leftovers.settled(os.getpid(), state_home, before) == set()


@pytest.fixture(autouse=True)
def no_pending_changes(state_home, nothing_is_left):
    """The tests of one worker share a state folder, and come in any order."""
    yield
    if os.path.isdir(f"{state_home}/ringfence/changes"):
        from ringfence.workspace import store

        for summary in store.summaries(strict=False):
            store.discard(summary)
        store.sweep()
