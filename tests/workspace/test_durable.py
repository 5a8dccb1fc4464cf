"""The order in which commits and pending sets reach the disk."""

import os

import pytest

from ringfence.safefs import durable
from ringfence.waiting import block
from ringfence.workspace import store

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.once]

EDIT = "echo x > a.txt; rm src/deep/d.txt; mkdir -p new/deep; echo y > new/deep/y; ln -s a.txt l"


@pytest.fixture
def record(monkeypatch):
    """Call it to note, from then on, each sync, rename and unlink with its real paths."""
    calls = []

    def real(name, fd=None):
        return os.path.join(os.readlink(f"/proc/self/fd/{fd}"), name) if fd is not None else name

    def spy(module, name, describe):
        original = getattr(module, name)

        def call(*args, **keywords):
            described = describe(*args, **keywords)
            original(*args, **keywords)
            calls.append(described)

        monkeypatch.setattr(module, name, call)

    def moved(old, new, src_dir_fd=None, dst_dir_fd=None):
        return "rename", real(new, dst_dir_fd), real(old, src_dir_fd)

    def start():
        spy(os, "fsync", lambda fd: ("sync", real("", fd).rstrip("/")))
        spy(durable, "_syncfs", lambda fd: ("syncfs", real("", fd).rstrip("/")))
        spy(os, "unlink", lambda name, dir_fd=None: ("unlink", real(name, dir_fd)))
        spy(os, "rename", moved)
        spy(os, "replace", moved)
        return calls

    yield start
    for summary in store.summaries():
        store.discard(summary)


def places(calls, kind, wanted):
    return [at for at, call in enumerate(calls) if call[0] == kind and wanted(call[1])]


def synced(calls):
    return {call[1] for call in calls if call[0] == "sync"}


def test_a_kept_set_is_on_disk_before_its_manifest_names_it(project, record):
    with project.open() as box:
        box.run(EDIT).check()
        calls = record()
        kept, _ = block(box._wrapped._keep_changes())
    (published,) = places(calls, "rename", lambda path: path.endswith("/manifest"))
    sets_folder = os.path.dirname(kept.folder)
    assert synced(calls[:published]) >= {
        *(kept.blob(path) for path in ("a.txt", "new/deep/y")),
        *(calls[published][2], kept.folder, sets_folder, os.path.dirname(sets_folder)),
    }
    assert kept.folder in synced(calls[published:])


def test_each_step_of_a_commit_is_on_disk_before_the_next(project, record):
    root = str(project.path.resolve())
    with project.open() as box:
        box.run(EDIT).check()
        calls = record()
        box.commit()
    (journal,) = places(calls, "rename", lambda path: path.endswith("/manifest"))
    (closed,) = places(calls, "unlink", lambda path: path.endswith("/manifest"))
    folder = os.path.dirname(calls[journal][1])
    renames = places(calls, "rename", lambda path: path.startswith(root))
    changes = sorted(renames + places(calls, "unlink", lambda path: path.startswith(root)))
    assert len(changes) == 6 and journal < changes[0] and changes[-1] < closed
    assert len([path for path in synced(calls[:journal]) if os.path.dirname(path) == folder]) == 3
    files = {calls[at][2] for at in renames if not calls[at][1].endswith("/l")}
    assert synced(calls[journal : changes[0]]) >= {folder, *files}
    below = {f"{root}/{path}" for path in ("src/deep", "new", "new/deep")}
    assert synced(calls[changes[-1] : closed]) == {root, *below}
    assert folder in synced(calls[closed:])


def test_many_files_are_synced_together(project, record):
    root = str(project.path.resolve())
    with project.open() as box:
        box.run(f"for n in $(seq {2 * durable.MAX_FSYNCS}); do echo $n > f$n; done").check()
        calls = record()
        box.commit()
    (journal,) = places(calls, "rename", lambda path: path.endswith("/manifest"))
    (copies,) = places(calls, "syncfs", lambda path: not path.startswith(root))
    (files,) = places(calls, "syncfs", lambda path: path.startswith(root))
    assert copies < journal < files < places(calls, "rename", lambda p: p.startswith(root))[0]
    assert len(synced(calls)) < 10
