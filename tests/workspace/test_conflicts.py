"""Edits on both sides, at any depth, by every way in which changes reach the host."""

import contextlib
import gzip
import json
import random
import tarfile

import pytest

from ringfence import Conflict
from ringfence.cli.changes import settle
from ringfence.cli.commit import command as commit_command
from ringfence.safefs import listing
from ringfence.workspace import archive, store

pytestmark = pytest.mark.usefixtures("backend")

MOD = "src/pkg/mod"
WAYS = ["live", "listed", "pending", "fork", "snapshot"]


@pytest.fixture
def wide(project):
    project.sh(
        f"mkdir $(seq -f top%g 70); mkdir -p {MOD}/sub mine/sub;"
        f"echo a | tee {MOD}/a.py {MOD}/b.py {MOD}/sub/c.py; echo own | tee mine/a.py mine/sub/c.py"
    )
    return project


@contextlib.contextmanager
def changed(project, line, way):
    """Run `line` in a sandbox, and yield the call that commits it in that `way`."""
    with project.open() as box:
        box.run(line).check()
        if way == "fork":
            with box.fork() as branch:
                yield branch.commit
        elif way == "snapshot":
            with project.open(snapshot=box.snapshot(project.path.parent / "saved")) as restored:
                yield restored.commit
        elif way == "pending":
            kept = settle(box, commit=False, quiet=True)["id"]
            box.close()
            try:
                yield lambda: kept and commit_command.main([kept], standalone_mode=False)
            finally:
                for summary in store.summaries(str(project.path)):
                    store.discard(summary)
        else:
            if way == "listed":
                box.changes()
            yield box.commit


@pytest.mark.parametrize(
    ("inside", "user", "named"),
    [
        (f"sed -i s/a/x/ {MOD}/a.py", f"mv {MOD} old; mv mine {MOD}; touch {MOD}/new", f"{MOD}/a.py"),
        (f"sed -i s/a/x/ {MOD}/sub/c.py", f"mv {MOD} old; mv mine {MOD}", f"{MOD}/sub/c.py"),
        (f"rm -r {MOD}", f"rm -r {MOD}; mv mine {MOD}; touch {MOD}/new", f"{MOD}/a.py"),
        (f"sed -i s/a/x/ {MOD}/a.py", f"rm {MOD}/a.py", f"{MOD}/a.py"),
        (f"sed -i s/a/x/ {MOD}/a.py", "mv src/pkg src/lib", f"{MOD}/a.py"),
        (f"sed -i s/a/x/ {MOD}/a.py", f"mv mine/a.py {MOD}/a.py", f"{MOD}/a.py"),
        (f"sed -i s/a/x/ {MOD}/a.py", f"rm {MOD}/a.py; mkdir {MOD}/a.py", f"{MOD}/a.py"),
        (f"sed -i s/a/x/ {MOD}/a.py", f"mv {MOD} old; ln -s ../../mine {MOD}", MOD),
    ],
    ids=["swap", "swap above", "swap of removed", "delete", "rename", "move over", "folder", "link"],
)  # fmt: skip
@pytest.mark.parametrize("way", ["live", "snapshot"])
def test_the_users_edit_deep_down_is_a_conflict(wide, way, inside, user, named):
    with changed(wide, inside, way) as commit:
        wide.sh(user)
        before = wide.tree()
        with pytest.raises(Conflict, match=f"'{named}'"):
            commit()
    assert wide.tree() == before


@pytest.mark.harmless
def test_the_users_moves_around_a_file_are_no_conflict(wide):
    with changed(wide, f"sed -i s/a/x/ {MOD}/a.py; mv {MOD}/b.py {MOD}/n.py", "live") as commit:
        wide.sh(
            f"mv src/pkg old; mkdir src/pkg; mv old/mod src/pkg; mv mine {MOD}; rm -r {MOD}/sub"
        )
        assert len(commit()) == 3
    assert wide.sh(f"cd {MOD}; ls; cat a.py") == "a.py\nmine\nn.py\nx\n"


def test_a_workspace_that_was_swapped_whole_is_not_overwritten(project):
    project.sh("mkdir ../other; echo own > ../other/b.txt")
    with changed(project, "echo x > b.txt", "live") as commit:
        project.sh("cd ..; mv project old; mv other project")
        with pytest.raises(Conflict, match=r"b\.txt"):
            commit()
    assert (project / "b.txt").read_text() == "own\n"


def test_past_the_listings_limit_only_what_cannot_be_verified_is_a_conflict(wide, monkeypatch):
    monkeypatch.setattr(listing, "MAX_FOLDERS", 1)
    with wide.open() as box:
        for name in ("one", "two"):  # The first commit moves the folder's ctime.
            box.run(f"echo x | tee {MOD}/a.py {MOD}/{name}; echo {name} >> {MOD}/b.py").check()
            box.commit()
        box.run(f"sed -i s/a/x/ {MOD}/sub/c.py").check()
        wide.sh(f"rm {MOD}/sub/c.py")
        with pytest.raises(Conflict, match=r"c\.py"):
            box.commit()
    assert wide.sh(f"cat {MOD}/b.py") == "a\none\ntwo\n"


def test_a_snapshot_knows_what_was_committed_before_it(wide, tmp_path):
    with wide.open() as box:
        box.run(f"echo x | tee {MOD}/a.py {MOD}/new; rm {MOD}/b.py").check()
        box.commit()
        path = box.snapshot(tmp_path / "saved")
    wide.sh(f"rm {MOD}/new")
    with wide.open(snapshot=path) as box:
        assert box.changes() == []
        box.run(f"echo y | tee {MOD}/a.py {MOD}/b.py {MOD}/new").check()
        with pytest.raises(Conflict, match=f"^'{MOD}/new' changed"):
            box.commit()
        assert len(box.commit([f"{MOD}/a.py", f"{MOD}/b.py"])) == 2


@pytest.mark.harmless
def test_the_users_edits_before_a_fork_are_no_changes_of_the_fork(project):
    with project.open() as box:
        box.run("echo x | tee b.txt blob").check()
        project.sh("echo y | tee a.txt blob mine; mv src lib")
        with box.fork() as branch:
            for _ in range(2):
                assert [change.path for change in branch.changes()] == ["b.txt", "blob"]
                branch.rollback()
            branch.run("echo z > a.txt").check()
            with pytest.raises(Conflict, match=r"^'a\.txt', 'blob' changed"):
                branch.commit()
            branch.commit("b.txt")
    assert project.sh("cat a.txt b.txt mine lib/c.txt") == "y\nx\ny\nc\n"


def as_first_released(path):
    """Cut a snapshot's origin down to the listing of the top, as the first release wrote it."""
    data = gzip.decompress(path.read_bytes())
    mark = tarfile.TarInfo.frombuf(data[:512], "utf-8", "strict")
    whole, rest = (
        json.loads(data[514 : 512 + mark.size]),
        data[512 + mark.size + -mark.size % 512 :],
    )
    old = {"root": whole["root"], "since_ns": whole["since_ns"]}
    text = b"1\n" + json.dumps(old | {"listings": {"": whole["listings"][""]}}).encode()
    mark.size = len(text)
    path.write_bytes(gzip.compress(mark.tobuf() + text + bytes(-len(text) % 512) + rest))


@pytest.mark.parametrize("record", ["first release", "too large"])
def test_a_snapshot_with_few_listings_undoes_no_deletion(wide, tmp_path, monkeypatch, record):
    if record == "too large":
        monkeypatch.setattr(archive, "MAX_ORIGIN", 10)
    with wide.open() as box:
        box.run(f"sed -i s/a/x/ {MOD}/a.py {MOD}/sub/c.py").check()
        path = box.snapshot(tmp_path / "saved")
    if record == "first release":
        as_first_released(path)
    wide.sh(f"rm {MOD}/sub/c.py")
    with wide.open(snapshot=path) as box:
        with pytest.raises(Conflict, match=f"^'{MOD}/sub/c.py' changed"):
            box.commit()
        assert box.commit(f"{MOD}/a.py")


def random_edit(dice, paths, text):
    """A shell line, and the paths at and beneath which it may change something."""
    one, other = dice.choice(paths), dice.choice(paths)
    fresh = f"{dice.choice(paths).rpartition('/')[0]}/{dice.choice('xyz')}"
    return dice.choice(
        [
            (f"[ -f {one} ] && sed -i s/$/{text}/ {one}", [one]),
            (f"[ -f {one} ] && echo {text} >> {one}", [one]),
            (f"[ -f {one} ] && chmod +x {one}", [one]),
            (f"rm -rf {fresh}; echo {text} > {fresh}", [fresh]),
            (f"rm -rf {fresh}; mkdir {fresh}; echo {text} > {fresh}/f", [fresh]),
            (f"rm -rf {one}", [one]),
            (f"rm -rf {one}; echo {text} > {one}", [one]),
            (f"rm -rf {one}; ln -s {text} {one}", [one]),
            (f"rm -rf {one}; mkdir {one}; echo {text} > {one}/f", [one]),
            (f"mv -T {one} {fresh}", [one, fresh]),
            (f"rm -rf {one}; mv -T {other} {one} && echo {text} > {one}/n", [one, other]),
        ]
    )


def files(project):
    return {path: value for path, value in project.tree().items() if value is not None}


def merge(base, ours, theirs):
    """The files of both sides' edits together, or None if the edits clash."""
    merged = {}
    for path in {*base, *ours, *theirs}:
        sides = [side.get(path) for side in (ours, theirs) if side.get(path) != base.get(path)]
        if len(sides) == 2 and sides[0] != sides[1]:
            return None
        if value := sides[0] if sides else base[path]:
            merged[path] = value
    return None if any(a.startswith(f"{b}/") for a in merged for b in merged) else merged


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(8))
def test_random_edits_on_both_sides_merge_or_conflict_as_a_plain_model_says(project, way, seed):
    dice = random.Random(f"{way} {seed}")
    project.sh(
        "mkdir -p w/{a,b}/{a,b}; for f in w/{,a/,b/,{a,b}/{a,b}/}{f,g}; do echo $f > $f; done"
    )
    paths = sorted(path for path in project.tree() if path.startswith("w/"))
    shared, inside, user = (
        [random_edit(dice, paths, f"{side}{number}") for number in range(dice.randint(*count))]
        for side, count in (("both", (0, 1)), ("inside", (1, 3)), ("user", (1, 3)))
    )
    inside_line, user_line = (
        "; ".join(["umask 022", *(line for line, _ in shared + edits), "true"])
        for edits in (inside, user)
    )
    base, model = files(project), project.copy()
    model.sh(f"set +e; {inside_line}")
    with changed(project, inside_line, way) as commit:
        project.sh(f"set +e; {user_line}")
        before, expected = project.tree(), merge(base, files(model), files(project))
        try:
            commit()
        except Conflict:
            assert project.tree() == before
            pairs = [(inside, user), (shared, inside + user)]
            assert any(overlap(*pair) for pair in pairs), (inside_line, user_line)
        else:
            assert files(project) == expected, (inside_line, user_line)


def overlap(edits, others):
    ones, twos = ([f"{path}/" for _, paths in side for path in paths] for side in (edits, others))
    return any(one.startswith(two) or two.startswith(one) for one in ones for two in twos)
