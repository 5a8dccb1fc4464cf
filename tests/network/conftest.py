"""Tests marked `offline` run in a second pytest, in a network namespace with only loopback.

However broken the proxy is, they can reach nothing but their own listeners, and no name server.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile

import matrix
import pytest
from servers import Authority, Web

REPORTS = "OFFLINE_TEST_REPORTS"  # Set in the second pytest: the descriptor that it reports on.
SECOND = pytest.StashKey()


def pytest_configure(config):
    config.addinivalue_line("markers", "offline: runs in a network namespace of its own")
    if REPORTS in os.environ:
        config.pluginmanager.register(Reporter(config, int(os.environ[REPORTS])))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    # Last, or the second pytest's sandboxes would count as leftovers of the tests in between.
    items.sort(key=lambda item: bool(item.get_closest_marker("offline")))


class Reporter:
    def __init__(self, config, descriptor):
        self.config, self.descriptor = config, descriptor

    def pytest_runtest_logreport(self, report):
        data = self.config.hook.pytest_report_to_serializable(config=self.config, report=report)
        with open(self.descriptor, "w", closefd=False) as pipe:
            print(json.dumps(data), file=pipe)


@contextlib.contextmanager
def second_pytest(config, tests):
    """Yield its reports, as they come."""
    unshare, shed = ["unshare", "--net"], ""
    if os.getuid() != 0:  # An ordinary user stays one, but for the moment that the set-up takes.
        unshare += ["--map-current-user", "--keep-caps"]
        shed = "setpriv --inh-caps=-all --ambient-caps=-all"
    # The second address is for a server of ours that must not count as loopback.
    script = f'ip link set lo up && ip address add 198.51.100.7/32 dev lo && exec {shed} "$@"'
    argv = [*unshare, "sh", "-c", script, "sh", sys.executable, "-m", "pytest"]
    argv += ["-p", "no:cacheprovider", f"--tb={config.option.tbstyle}", *tests]
    argv += [f"--backend={name}" for name in matrix.chosen(config)]
    ours, theirs = os.pipe()
    env = {**os.environ, REPORTS: str(theirs), "PATH": os.environ["PATH"] + ":/usr/sbin"}

    def reports():
        for line in pipe:
            yield config.hook.pytest_report_from_serializable(config=config, data=json.loads(line))
        log.seek(0)
        pytest.exit(f"the offline tests ended early:\n{log.read()}", returncode=1)

    with (
        open(ours) as pipe,
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            argv, cwd=config.rootpath, env=env, stdout=log, stderr=log, pass_fds=[theirs]
        ) as process,
    ):
        os.close(theirs)
        try:
            yield reports()
        finally:
            process.send_signal(signal.SIGINT)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    if REPORTS in os.environ or not item.get_closest_marker("offline"):
        return None
    config = item.config
    config.hook.pytest_timeout_cancel_timer(item=item)  # The second pytest keeps the time.
    if SECOND not in config.stash:
        tests = [test.nodeid for test in item.session.items if test.get_closest_marker("offline")]
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        config.stash[SECOND] = stack.enter_context(second_pytest(config, tests))
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in config.stash[SECOND]:
        item.ihook.pytest_runtest_logreport(report=report)
        if report.when == "teardown":
            break
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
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
