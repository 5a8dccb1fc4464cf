import json
from pathlib import Path

import pytest

from ringfence.audit import Recorder
from ringfence.audit.place import generations
from ringfence.audit.verification import verify


class Log:
    def __init__(self, path):
        self.path = path

    def recorder(self, **given):
        return Recorder(str(self.path), **given)

    def fill(self, count):
        recorder = self.recorder()
        for index in range(count):
            recorder.event("tool", {"index": index})

    def files(self):
        return [Path(name) for name in generations(str(self.path)) if Path(name).exists()]

    def text(self):
        return "".join(file.read_text() for file in self.files())

    def records(self, kind=None):
        records = map(json.loads, self.text().splitlines())
        return [record for record in records if kind in (None, record["kind"])]

    def verify(self, head=None):
        return verify(str(self.path), head)


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "logs" / "audit.jsonl")


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setenv("RINGFENCE_AUDIT_SIZE", "8KiB")
