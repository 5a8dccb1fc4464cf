"""A file that is moved from a directly written folder into scratch space is saved and named."""

import os
import shutil
import tarfile

import pytest

from ringfence import Sandbox, state
from ringfence.workspace import rescue

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.only("native", "landlock")]


@pytest.fixture
def box(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "notes").write_text("only")
    (project / "src").mkdir()
    (project / "src/a").write_text("a" * 100_000)
    with Sandbox(workspace=project, workspace_mode="write") as opened:
        yield opened
    shutil.rmtree(state.state_folder("moved"))


def saved(denial):
    with tarfile.open(denial.fix.rpartition(" is in ")[2]) as archive:
        return {f"/{each.name}": archive.extractfile(each).read() for each in archive}


@pytest.mark.parametrize(
    ("line", "place"),
    [
        ("mkdir ~/.archive; mv notes ~/.archive/", "~/.archive/notes"),
        ("mkdir -p ~/.config/x; mv notes ~/.config/x", "~/.config/x/notes"),
        ("touch /tmp/other; mv notes /tmp", "/tmp/notes"),
        ("mv notes /tmp/a; mv /tmp/a /tmp/b", "/tmp/b"),
        ("mkdir /tmp/d; mv notes /tmp/d; mv /tmp/d /tmp/e", "/tmp/e/notes"),
    ],
)
def test_the_denial_names_a_copy(box, line, place):
    (denial,) = box.run(line).check().denials
    assert (denial.kind, denial.target) == ("write", os.path.expanduser(place))
    assert saved(denial) == {denial.target: b"only"}
    assert box.run("true").denials == []


def test_a_move_that_comes_back_or_goes_to_a_cache_is_quiet(box):
    line = "mv notes /tmp/a; mv /tmp/a back; mkdir -p ~/.cache; mv src ~/.cache"
    assert box.run(line).check().denials == []


def test_only_regular_files_that_fit_are_saved(box, monkeypatch):
    monkeypatch.setattr(rescue, "MAX_BYTES", 50_000)
    line = "mv notes src; ln -s /etc/passwd src/link; mv src /tmp; mkfifo /tmp/src/pipe"
    (denial,) = box.run(line).check().denials
    assert "could not all be saved" in denial.fix
    assert saved(denial) == {"/tmp/src/notes": b"only"}


def test_a_full_store_is_reported_and_drops_nothing(box, monkeypatch):
    monkeypatch.setattr(rescue, "MAX_ARCHIVES", 1)
    (first,) = box.run("mv notes /tmp").check().denials
    (second,) = box.run("mv src /tmp").check().denials
    assert second.target == "/tmp/src" and "could not all be saved" in second.fix
    assert saved(first)
