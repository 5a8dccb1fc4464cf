"""A pytest plug-in: a failed test that is marked `timing` runs again, alone. No other test does.

The reruns come after all other tests have ended, each in a new pytest, and the summary names them.
A failure in a fixture, such as a leftover, is never rerun.

    RINGFENCE_TEST_RERUNS=0     rerun nothing
    RINGFENCE_TEST_LOCK=FILE    also wait for the other pytests that were given this file
"""

import contextlib
import os
import subprocess
import sys

import pytest

RERUNS = "RINGFENCE_TEST_RERUNS"
MAX_WORKERS = 8


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "timing: depends on getting the CPU in time; never for a denial or confinement"
    )
    reruns = int(os.environ.get(RERUNS, 2))
    os.environ[RERUNS] = "0"  # For xdist's workers, and each pytest that a test starts.
    if reruns:
        config.pluginmanager.register(Rerunner(config, reruns))


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers():
    """`-n auto` takes one worker more than there are cores, since tests spend much time waiting."""
    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores + 1, MAX_WORKERS)


class Rerunner:
    """Holds back the failures of `timing` tests until those have had their reruns."""

    def __init__(self, config, reruns):
        self.config, self.reruns = config, reruns
        self.lock = os.environ.pop("RINGFENCE_TEST_LOCK", None)
        self.held_back, self.passed_alone = [], []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report):
        if report.failed and report.when == "call" and "timing" in report.keywords:
            report.outcome = "rerun"
            self.held_back.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report):
        return ("rerun", "R", "RERUN") if report.outcome == "rerun" else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session):
        try:
            with self.locked(alone=False):
                result = yield
            if self.held_back:
                with self.locked(alone=True):
                    # After one has failed for good, more reruns would only delay the verdict.
                    while self.held_back and self.passes_alone(self.held_back[0]):
                        self.passed_alone.append(self.held_back.pop(0))
            return result
        finally:
            stats = self.config.pluginmanager.get_plugin("terminalreporter").stats
            for report in self.held_back:
                stats["rerun"].remove(report)
                report.outcome = "failed"
                stats.setdefault("failed", []).append(report)
                session.testsfailed += 1

    def pytest_terminal_summary(self, terminalreporter):
        if self.passed_alone:
            terminalreporter.section("timing tests that failed, and then passed alone")
        for report in self.passed_alone:
            crash = getattr(report.longrepr, "reprcrash", None)
            why = (crash.message if crash else report.longreprtext).partition("\n")[0]
            terminalreporter.line(f"RERUN {report.nodeid} - {why[:200]}")

    def passes_alone(self, report):
        argv = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", report.nodeid]
        argv += [f"--backend={name}" for name in self.config.getoption("backend")]
        argv.append(f"--share={self.config.getoption('share')}")
        if timeout := self.config.getoption("timeout", None):
            argv.append(f"--timeout={timeout}")
        for _ in range(self.reruns):
            done = subprocess.run(
                argv,
                cwd=self.config.rootpath,
                env=os.environ | {"PYTEST_ADDOPTS": ""},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
            if done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1]:
                return True
            lines = [f"  {line}\n" for line in done.stdout.splitlines()]
            report.sections.append(("Rerun alone", "".join(lines)))
        return False

    @contextlib.contextmanager
    def locked(self, alone):
        if not self.lock:
            yield
            return
        import fcntl  # Windows has none.

        with open(self.lock) as file:
            fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may still have the file open.
