"""CPython's own tests pass inside wherever they pass outside, for an unprivileged user."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

import ringfence

MODULES = ["test_os", "test_subprocess", "test_threading", "test_signal", "test_shutil"]

# Each kind is in docs/reference/inside.md too.
CANNOT_PASS = {
    # Only one user and group are mapped, so the kernel refuses others with EINVAL, not EPERM.
    "naming another user or group": [
        "test_os.ChownFileTests.test_chown_without_permission",
        "test_subprocess.POSIXProcessTestCase.test_group",
        "test_subprocess.POSIXProcessTestCase.test_user",
    ],
    # The seccomp filter refuses the bit, and can't tell a folder from a file.
    "setting the setgid bit": ["test_os.MakedirTests.test_exist_ok_s_isgid_directory"],
}
# On landlock, Python always runs in a virtual environment of the sandbox's own.
SKIPPED_IN_A_VENV = [
    f"test_subprocess.{group}.test_executable_{how}_cwd"
    for group in ("ProcessTestCase", "ProcessTestCaseNoPoll")
    for how in ("with", "without")
]

RUNNER = Path(__file__).with_name("cpython_cases.py").read_text()
NOBODY = 65534
IS_ROOT = os.geteuid() == 0
# Root's own Python may lie where the unprivileged baseline can't read it.
PYTHON = "/usr/bin/python3" if IS_ROOT else sys.executable
SECONDS = 300

pytestmark = [
    pytest.mark.timeout(3 * SECONDS),
    pytest.mark.usefixtures("backend"),
    pytest.mark.only("native", "landlock"),
]


def outside(kind, names):
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if IS_ROOT else {}
    with tempfile.TemporaryDirectory() as folder:
        if IS_ROOT:
            os.chown(folder, NOBODY, NOBODY)
        subprocess.run(
            [PYTHON, "-c", RUNNER],
            input=" ".join([kind, *names]).encode(),
            cwd=folder,
            env={"PATH": os.defpath, "HOME": folder, "TMPDIR": folder, "LANG": "C.UTF-8"},
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            timeout=SECONDS,
            check=True,
            **user,
        )
        return json.loads(Path(folder, "outcomes.json").read_bytes())


def inside(backend, kind, names):
    # While a folder is unreadable, as some cases make one, landlock's monitor charges the sandbox
    # with all that the machine writes to the disk.
    room = {"disk": None} if backend == "landlock" else {}
    result = ringfence.run_code(
        RUNNER,
        stdin=" ".join([kind, *names]),
        collect=["outcomes.json"],
        python=PYTHON,
        timeout=SECONDS,
        cpu_time=SECONDS,
        memory="1GiB",
        processes=256,
        **room,
    )
    assert result.ok, f"{names}: {result.message}\n{result.stderr}"
    return json.loads(result.files["outcomes.json"])


# Many of CPython's own cases race against the clock. `is_timed` in cpython_cases.py tells which.
@pytest.mark.parametrize("kind", ["untimed", pytest.param("timed", marks=pytest.mark.timing)])
def test_what_passes_outside_passes_inside(kind, backend, tmp_path):
    probe = [PYTHON, "-I", "-c", "import test.test_os"]
    if (
        not shutil.which(PYTHON)
        or subprocess.run(probe, cwd=tmp_path, capture_output=True).returncode
    ):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{PYTHON} has no test suite")
    excused = {f"test.{case}" for cases in CANNOT_PASS.values() for case in cases}
    if backend == "landlock":
        excused |= {f"test.{case}" for case in SKIPPED_IN_A_VENV}

    def differences(module, baseline, sandboxed):
        expected, found = set(baseline.result()["passed"]), sandboxed.result()
        if kind == "untimed":  # A module may have no case of the other kind.
            assert len(expected) > 20, f"too little of {module} passes outside to compare with"
        missing = expected - set(found["passed"]) - excused
        if missing and kind == "timed":  # Ten suites shared the machine.
            found = inside(backend, kind, sorted(missing))
            missing -= set(found["passed"])
        return {case: found["others"].get(case, "did not pass") for case in missing}

    sides = outside, partial(inside, backend)
    # All at once, as they mostly sleep.
    with ThreadPoolExecutor(2 * len(MODULES)) as threads:
        runs = [
            (
                module,
                *(threads.submit(side, kind, [f"test.{module}"]) for side in sides),
            )
            for module in MODULES
        ]
        found = {case: why for run in runs for case, why in differences(*run).items()}
    compared = sum(len(baseline.result()["passed"]) for _, baseline, _ in runs)
    assert compared > 100, "too little passes outside to compare with"
    assert not found, "\n".join(f"{case}: {why}" for case, why in sorted(found.items()))
