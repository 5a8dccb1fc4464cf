"""Run these of CPython's tests, and write what became of each case to outcomes.json.

The input is "timed" or "untimed", for the kind of case to run, and then the tests' names.
"""

import inspect
import json
import os
import re
import sys
import unittest

# SHORT_TIMEOUT and LONG_TIMEOUT are only ceilings, of 30 s and more.
# The last three words name cases that race other threads or processes.
CLOCK = re.compile(
    r"(?i)(?<!short_)(?<!long_)timeout|sleep|alarm|timer|monotonic|\btime\(|_wait\(|(wait|join)\(\d"
    r"|stress|interprocess|tight_loop"
)


class Outcomes(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.passed = []

    def addSuccess(self, test):
        self.passed.append(test.id())


def cases_of(suite):
    for test in suite:
        yield from cases_of(test) if isinstance(test, unittest.TestSuite) else [test]


def is_timed(case):
    """Whether the case, its set-up or a method that they call mentions the clock.

    The source decides, since a list of names would differ with each version of Python.
    """
    names = ["setUp", case._testMethodName]
    for name in names:  # The list grows.
        method = inspect.unwrap(getattr(type(case), name, None))
        is_own = inspect.isfunction(method) and method.__module__.startswith("test.")
        source = inspect.getsource(method) if is_own else ""
        if CLOCK.search(source):
            return True
        names += set(re.findall(r"self\.(\w+)", source)) - set(names)
    return False


def main(kind, *names):
    report = os.path.abspath("outcomes.json")  # Some cases change folder.
    outcomes = Outcomes()
    cases = cases_of(unittest.defaultTestLoader.loadTestsFromNames(names))
    unittest.TestSuite(case for case in cases if is_timed(case) == (kind == "timed")).run(outcomes)
    others = {
        getattr(test, "test_case", test).id(): why  # A subtest counts for its case.
        for test, why in outcomes.skipped + outcomes.failures + outcomes.errors
    }
    with open(report, "w") as file:
        json.dump({"passed": outcomes.passed, "others": others}, file)


if __name__ == "__main__":
    main(*sys.stdin.read().split())
