"""`protections.py` takes minutes and needs root. This keeps its table in step with the source."""

import importlib.util
from pathlib import Path

from ringfence.verify.table import PROBES

HERE = Path(__file__).parent
_spec = importlib.util.spec_from_file_location("protections", HERE / "protections.py")
protections = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(protections)


def test_each_edit_still_applies():
    for protection in protections.table():
        for path, text in protection.applied(protections.PACKAGE).items():
            assert text != path.read_text(), protection.name
            compile(text, path, "exec")


def test_each_protection_names_a_test_or_a_probe_that_exists():
    for protection in protections.table():
        file, _, test = protection.seen_by.partition("::")
        if test:
            assert f"def {test}(" in (HERE.parent / file).read_text(), protection.name
        else:
            assert protection.seen_by in [probe.name for probe in PROBES]
