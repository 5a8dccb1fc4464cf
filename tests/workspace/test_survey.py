"""One awkward file costs only itself: the rest comes out, and nothing is taken for deleted."""

import os

import pytest

from ringfence.safefs.listing import listings
from ringfence.safefs.tree import Unreadable
from ringfence.workspace import layer
from ringfence.workspace.baseline import Baseline
from ringfence.workspace.compare import Comparison
from ringfence.workspace.layer import CopySurvey
from ringfence.workspace.tree import WorkspaceTree

WORK = "open('b.txt', 'w').write('x'); open('src/deep/zz', 'w').write('x'); os.remove('blob')"
KEPT = {"b.txt": "modified", "blob": "deleted", "src/deep/zz": "added"}
SPARSE = """
from resource import RLIMIT_FSIZE, getrlimit
most = getrlimit(RLIMIT_FSIZE)[0]
for name in ['a.txt', *(f'a{n}' for n in range(30))]:
    open(name, 'w').truncate(most if most > 0 else 1 << 40)
"""
LINKED = "open('a', 'wb').write(b'x' * (8 << 20)); [os.link('a', f'a{n}') for n in range(300)]"


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("disk", ["20MiB", None])
@pytest.mark.parametrize(
    ("code", "also"),
    [(SPARSE, {}), (LINKED, {"a": "added"}), ("os.makedirs('/'.join(['a'] * 130))", {})],
    ids=["sparse", "linked", "deep"],
)
def test_all_but_the_awkward_files_is_committed(project, listing, disk, code, also):
    before = (project / "a.txt").read_text()
    with project.open(disk=disk) as box:
        box.run_code(f"import os; {WORK}\n{code}").check()
        with pytest.warns(UserWarning, match="left out 'a"):
            assert listing(box.commit()) == KEPT | also
        assert box.changes() == []
    assert (project / "a.txt").read_text() == before


@pytest.fixture
def compare(project):
    """Run a line in a copy of the project, and return its edits' kinds and what was left out."""

    def run(line, limit=1 << 20):
        copy, root = project.copy(), str(project.path)
        manifest = {
            path: {
                name: ((found := os.lstat(copy / path / name)).st_ino, found.st_ctime_ns)
                for name in each.names
            }
            for path, each in listings(str(copy.path)).items()
        }
        baseline = Baseline(2**63, listings(root))
        copy.sh(f"sleep 0.02; {line}")  # past the clock's tick
        with (
            WorkspaceTree.of_workspace(str(copy.path)) as files,
            WorkspaceTree.of_workspace(root) as host,
        ):
            top = CopySurvey(files, manifest, layer.Allowance(limit, of_copy=True), baseline).top
            found = Comparison(top, files, host, baseline)
        return {edit.path: edit.kind for edit in found.edits if edit.kind}, found.left_out

    return run


def test_small_sparse_files_and_links_stay_beside_a_huge_one(compare):
    kept, left_out = compare("truncate -s 1T a; truncate -s 9M m; echo x > y; ln y z")
    assert list(kept) == ["m", "y", "z"]
    assert list(left_out) == ["a"] and "sparse file of 1TiB" in left_out["a"]


def test_a_folder_replaced_by_a_file_that_is_left_out_keeps_its_files(compare):
    kept, left_out = compare("rm -r src; truncate -s 1T src")
    assert (kept, list(left_out)) == ({}, ["src"])


def test_a_folder_that_holds_what_is_left_out_is_not_replaced(compare, monkeypatch):
    monkeypatch.setattr(layer, "MAX_DEPTH", 2)
    kept, left_out = compare("rm -r src; echo x > src")
    assert (kept, set(left_out)) == ({"src/c.txt": "deleted"}, {"src/deep/d.txt", "src"})


def test_a_path_too_long_costs_only_itself(compare):
    name = "n" * 250
    kept, left_out = compare(f"for n in $(seq 18); do mkdir {name}; cd {name}; echo > f; done")
    assert len(kept) == 16
    assert left_out == {"/".join([name] * 17): "its path is more than 4,095 bytes long"}


def test_a_tree_too_deep_on_the_host_is_deleted_down_to_the_limit(compare, monkeypatch):
    monkeypatch.setattr(layer, "MAX_DEPTH", 2)
    kept, left_out = compare("rm -r src")
    assert (kept, list(left_out)) == ({"src/c.txt": "deleted"}, ["src/deep/d.txt"])


@pytest.mark.parametrize(
    "flood",
    ["touch a{1..99}", "mkdir a; touch a/{1..99}", "mkdir -p a/{1..9}; touch a/{1..9}/{1..9}"],
)
def test_a_flood_of_files_crowds_out_no_other(compare, monkeypatch, flood):
    monkeypatch.setattr(layer, "MAX_ENTRIES", 40)
    kept, left_out = compare(f"{flood}; mkdir -p z/z/z; echo x | tee b.txt new z/z/z/z; rm blob")
    assert {path for path in kept if path[0] != "a"} == {"b.txt", "blob", "new", "z/z/z/z"}
    assert len(kept) <= 42 and "a.txt" not in kept
    assert set(left_out.values()) == {"it has files past the limit of 40 changes"}


@pytest.mark.parametrize("name", ["b.txt", "src"])
@pytest.mark.parametrize("side", ["project", "copy"])
def test_an_unreadable_path_costs_only_itself(project, compare, monkeypatch, side, name):
    def refuse(tree, path, flags):  # Nothing is unreadable to root.
        if path == name and os.path.samestat(os.fstat(tree.top), os.stat(project / f"../{side}")):
            raise Unreadable(path)
        return opened(tree, path, flags)

    opened = WorkspaceTree._opened
    monkeypatch.setattr(WorkspaceTree, "_opened", refuse)
    line = "echo x > b.txt" if name == "b.txt" else "rm -r src" if side == "project" else ":"
    assert compare(f"{line}; echo x > new") == ({"new": "added"}, {name: "it can't be read"})
