"""Tests marked `offline` run in a second pytest, in a network namespace with only loopback.

However broken the proxy is, they can reach nothing but their own listeners, and no name server.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile

import leftovers
import matrix
import pytest
from servers import Authority, Web

CHANNEL = "OFFLINE_TEST_CHANNEL"  # Set in the second pytest: its socket to the first.
SECOND = pytest.StashKey()


def pytest_configure(config):
    config.addinivalue_line("markers", "offline: runs in a network namespace of its own")
    if CHANNEL in os.environ:
        config.pluginmanager.register(
            OnDemand(config, socket.socket(fileno=int(os.environ[CHANNEL])))
        )


class OnDemand:
    """Runs each test that the first pytest names, since an xdist worker learns them one by one."""

    def __init__(self, config, channel):
        channel.set_inheritable(False)
        self.config, self.channel = config, channel

    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        for line in self.channel.makefile():
            # With the session as what comes next, its fixtures last.
            self.config.hook.pytest_runtest_protocol(item=items[json.loads(line)], nextitem=session)
        return True

    def pytest_runtest_logreport(self, report):
        data = self.config.hook.pytest_report_to_serializable(config=self.config, report=report)
        self.channel.sendall(json.dumps(data).encode() + b"\n")


@contextlib.contextmanager
def second_pytest(config, files):
    """Yield a function that runs one test there, and yields its reports."""
    unshare, shed = ["unshare", "--net"], ""
    if os.getuid() != 0:  # An ordinary user stays one, but for the moment that the set-up takes.
        unshare += ["--map-current-user", "--keep-caps"]
        shed = "setpriv --inh-caps=-all --ambient-caps=-all"
    # The second address is for a server of ours that must not count as loopback.
    script = f'ip link set lo up && ip address add 198.51.100.7/32 dev lo && exec {shed} "$@"'
    argv = [*unshare, "sh", "-c", script, "sh", sys.executable, "-m", "pytest"]
    argv += ["-p", "no:cacheprovider", f"--tb={config.option.tbstyle}", *files]
    argv += [f"--backend={name}" for name in matrix.chosen(config)]
    ours, theirs = socket.socketpair()
    env = {**os.environ, CHANNEL: str(theirs.fileno()), "PATH": os.environ["PATH"] + ":/usr/sbin"}

    def run(test):
        with contextlib.suppress(ConnectionError):
            ours.sendall(json.dumps(test).encode() + b"\n")
            for line in answers:
                data = json.loads(line)
                if isinstance(data["longrepr"], list):  # A skip's, which has to be a tuple.
                    data["longrepr"] = tuple(data["longrepr"])
                yield config.hook.pytest_report_from_serializable(config=config, data=data)
                if data["when"] == "teardown":
                    return
        log.seek(0)
        pytest.exit(f"the offline tests ended early:\n{log.read()}", returncode=1)

    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            argv, cwd=config.rootpath, env=env, stdout=log, stderr=log, pass_fds=[theirs.fileno()]
        ),
        ours,
        ours.makefile() as answers,
    ):
        theirs.close()
        try:
            yield run
        finally:
            ours.shutdown(socket.SHUT_RDWR)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if CHANNEL in os.environ or not item.get_closest_marker("offline"):
        return None
    problem = leftovers.missing("unshare", "setpriv", "ip", "curl")
    if problem and not os.environ.get("CI"):
        item.add_marker(pytest.mark.skip(problem))
        return None
    config = item.config
    config.hook.pytest_timeout_cancel_timer(item=item)  # The second pytest keeps the time.
    if SECOND not in config.stash:
        files = {
            str(test.path) for test in item.session.items if test.get_closest_marker("offline")
        }
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        config.stash[SECOND] = stack.enter_context(second_pytest(config, files))
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in config.stash[SECOND](item.nodeid):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    # The test before this one left its folder's fixtures standing for it.
    item.session._setupstate.teardown_exact(nextitem)
    return True


@pytest.fixture
def authority(tmp_path_factory, monkeypatch):
    """The one authority that the caller trusts. The caller has no upstream proxy."""
    for name in list(os.environ):
        if any(part in name.upper() for part in ("_PROXY", "CERT", "CA_BUNDLE", "CAINFO", "SSL_")):
            monkeypatch.delenv(name)
    authority = Authority(tmp_path_factory.mktemp("authority"))
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))
    return authority


@pytest.fixture
def https(authority):
    with Web(tls=authority.context("*.example.com")) as server:
        yield server


@pytest.fixture
def http(authority):
    with Web() as server:
        yield server


@pytest.fixture(params=["http", "https"])
def web(request):
    return request.getfixturevalue(request.param)
