"""Run these of CPython's tests, and write what became of each case to outcomes.json."""

import json
import os
import sys
import unittest


class Outcomes(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.passed = []

    def addSuccess(self, test):
        self.passed.append(test.id())


def main(names):
    report = os.path.abspath("outcomes.json")  # Some cases change folder.
    outcomes = Outcomes()
    unittest.defaultTestLoader.loadTestsFromNames(names).run(outcomes)
    others = {
        getattr(test, "test_case", test).id(): why  # A subtest counts for its case.
        for test, why in outcomes.skipped + outcomes.failures + outcomes.errors
    }
    with open(report, "w") as file:
        json.dump({"passed": outcomes.passed, "others": others}, file)


if __name__ == "__main__":
    main(sys.stdin.read().split())
