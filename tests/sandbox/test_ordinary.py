"""Ordinary programs work unchanged."""

import tomllib
from pathlib import Path

import pytest
from leftovers import require
from matrix import time_for

import ringfence

pytestmark = pytest.mark.usefixtures("backend")

HAS_TMPFS = pytest.mark.only("native")
CASES = tomllib.loads((Path(__file__).parents[1] / "cases/ordinary.toml").read_text())["case"]


@pytest.mark.parametrize(
    "scratch",
    [pytest.param({}, id="usual"), pytest.param({"disk": "1GiB"}, id="on disk", marks=HAS_TMPFS)],
)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.harmless
def test_case(case, scratch, backend):
    require(*case.get("needs", ()))
    fields = time_for(backend) | scratch | case.get("policy", {})
    if "code" in case:
        result = ringfence.run_code(case["code"], **fields)
    else:
        result = ringfence.run(case["command"], **fields)
    assert (result.stdout, result.stderr) == (case["stdout"], case.get("stderr", ""))
    assert result.ok


@pytest.mark.harmless
def test_time_zones_certificates_and_terminals_are_there():
    code = """
import datetime, os, ssl, zoneinfo
print(datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo")).utcoffset())
print(ssl.create_default_context().cert_store_stats()["x509_ca"] > 0)
print(os.isatty(os.openpty()[1]))
"""
    assert ringfence.run_code(code).stdout == "9:00:00\nTrue\nTrue\n"


@pytest.mark.harmless
def test_no_signal_is_ignored_or_blocked_and_no_descriptor_is_inherited():
    status = ringfence.run(["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"]).stdout
    assert status.split()[1::2] == ["0" * 16] * 2
    code = "import os; print(sorted(os.listdir('/proc/self/fd')))"
    assert ringfence.run_code(code).stdout == "['0', '1', '2', '3']\n"  # 3 is the listing
