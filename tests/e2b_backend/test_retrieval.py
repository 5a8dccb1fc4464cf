"""A remote workspace comes back as records, which may be anything."""

import contextlib
import os

import pytest

from ringfence.guest import wire
from ringfence.guest.files.records import FILE, FOLDER, LINK, UNSEEN, Record
from ringfence.sandbox.files.remote_sync import StandIn

TOP = Record(FOLDER, "")


@pytest.fixture
def receive(tmp_path):
    for name in ("copy/sub", "outside"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "canary").write_text("kept")

    def receive(*entries, limit=100):
        with contextlib.closing(StandIn(os.open(tmp_path / "copy", os.O_RDONLY), limit)) as copy:
            copy.feed(b"".join(entry.pack() + b"x" * entry.size for entry in entries))
            copy.finish()

    yield receive
    assert {p.name: p.read_text() for p in (tmp_path / "outside").iterdir()} == {"canary": "kept"}


def test_a_folder_that_becomes_a_link_is_not_swept_or_written_through(receive, tmp_path):
    link = Record(LINK, "sub", link="../outside")
    receive(TOP, Record(FOLDER, "sub"), link)
    assert (tmp_path / "copy/sub").is_symlink()
    receive(TOP, link, Record(FOLDER, "sub"), Record(FILE, "sub/canary", size=1))
    assert (tmp_path / "copy/sub/canary").read_text() == "x"


@pytest.mark.parametrize(
    "entries",
    [
        [TOP, Record(FILE, "../outside/canary")],
        [TOP, Record(LINK, "a", link="../outside"), Record(FILE, "a/canary")],
        [TOP, Record(LINK, "a", link="../outside"), Record(UNSEEN, "a"), Record(FILE, "a/canary")],
        [Record(FILE, "")],
        [],
    ],
)
def test_a_name_that_leads_elsewhere_is_refused(receive, entries):
    with pytest.raises(wire.ProtocolError):
        receive(*entries)


def test_too_much_is_refused(receive):
    receive(TOP, Record(FILE, "a", size=100))
    with pytest.raises(OSError, match="Too much"):
        receive(TOP, Record(FILE, "a", size=101))
