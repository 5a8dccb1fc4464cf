"""Every later release opens what this one stores, and this one refuses what a later one stores.

Never edit or remake a file in samples/. A new version of a format adds a sample beside the old.
"""

import gzip
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import serving

import ringfence
from ringfence import Policy, PolicyError, Secret
from ringfence.server import keys

SAMPLES = Path(__file__).with_name("samples")
AFTER_THE_EDIT = {"edited.txt": "after\n", "link": "after\n", "new/tool": "echo hi\n"}
PAUSED, SNAPSHOT = "local-f5183281b9bb71977562", "local-fa5433c8d4cdd169e6fd"


@pytest.fixture
def samples(tmp_path, monkeypatch):
    """A copy, which is the current folder and the state folder."""
    top = shutil.copytree(SAMPLES, tmp_path.resolve() / "ringfence")
    for private in (top, *top.glob("*"), *top.glob("*/*"), *top.glob("images/v1/*")):
        private.chmod(0o700 if private.is_dir() else 0o600)
    monkeypatch.chdir(top)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv(keys.VARIABLE, raising=False)
    return top


def cli(*arguments, status=0):
    command = [sys.executable, "-m", "ringfence", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, input="")
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr * bool(status)


def postdate(path):
    text, count = re.subn(r'(version"? ?[:=] ?)1\b', r"\g<1>2", path.read_text())
    assert count, "it carries no version"
    path.write_text(text)


@pytest.mark.parametrize("name", ["policy.toml", "policy.json"])
def test_a_policy_file(samples, name):
    assert Policy.load(name) == Policy(
        isolation="container", backend="native", image="example.com/app:1", workspace=samples,
        workspace_mode="read", read=[samples / "images"], write=[samples / "changes"],
        hide=["**/.env"], noexec=True, devices=["/dev/null"],
        allow_hosts=["*.example.com", "example.com:8443"], deny_hosts=["admin.example.com"],
        pin_hosts={"db.example.com": "192.0.2.1"}, bandwidth=1 << 20,
        secrets={"API_TOKEN": Secret(["api.example.com"])},
        timeout=90, cpu_time=45, output=2 << 20, overflow="truncate", memory=512 << 20, disk=None,
        processes=32, open_files=256, stack=4 << 20, cpus=0.5, disk_rate=10 << 20, lifetime=3600,
        apparmor="example", env={"MODE": "test"}, pass_env=["CI"], preload=["decimal"],
        allow_commands=["ls", "python"], deny_patterns=[r"rm\s+-rf"],
        allow_imports=["decimal", "json"], restricted=True, tools="read_only",
        audit=samples / "audit.jsonl", redact=True, explain=True,
    )  # fmt: skip
    postdate(samples / name)
    with pytest.raises(PolicyError, match=r"version 2 is newer.*upgrade"):
        Policy.load(name)


def test_a_keys_file(samples):
    found = keys.load("keys", pytest.fail)
    holders = [keys.Key("zoë", 3, 2, 2 << 30, 3600, True)] * 2 + [keys.Key("ci")]
    assert [found.check("e2b_" + digit * 40) for digit in "123"] == holders
    postdate(samples / "keys")
    with pytest.raises(PolicyError, match=r"line 1: .*only version 1; upgrade"):
        keys.load("keys", pytest.fail)


def test_a_jobs_file_and_its_results(samples):
    def outcomes(path):
        results = map(json.loads, path.read_text().splitlines())
        return [[r[key] for key in "id job reason exit_code stdout files".split()] for r in results]

    summary = json.loads(cli("batch", "jobs.jsonl", "-o", "results.jsonl", "--json"))
    assert (summary["resumed"], summary["reasons"]) == (3, {"exited": 2, "invalid": 1})
    cli("batch", "jobs.jsonl", "-o", "again.jsonl", "--audit", "none")
    assert outcomes(samples / "again.jsonl") == outcomes(SAMPLES / "results.jsonl")
    postdate(samples / "results.jsonl")
    assert "not in format 1" in cli("batch", "jobs.jsonl", "-o", "results.jsonl", status=125)


def test_an_audit_log(samples):
    log = samples / "audit.jsonl"
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert len(records) == 4
    assert [*map(json.loads, cli("audit", "show", log, "--json").splitlines())] == records
    assert "hello world" in cli("audit", "replay", log, 1, "--yes")
    ringfence.run(["true"], audit=log)
    verdict = json.loads(cli("audit", "verify", log, "--head", records[-1]["hash"], "--json"))
    assert verdict["records"] > 4 and verdict["fault"] is None
    postdate(log)
    assert "upgrade" in cli("audit", "verify", log, status=1)


def test_a_snapshot(samples):
    with ringfence.Sandbox(snapshot="snapshot.tar.gz") as box:
        assert box.run("find . ! -type d | sort").stdout.split() == [
            f"./{n}" for n in AFTER_THE_EDIT
        ]
        assert {name: box.files.read_text(name) for name in AFTER_THE_EDIT} == AFTER_THE_EDIT
        assert box.run("readlink link; new/tool").stdout == "edited.txt\nhi\n"
    data = gzip.decompress(Path("snapshot.tar.gz").read_bytes())
    Path("later.tar.gz").write_bytes(gzip.compress(data.replace(b'1\n{"root"', b'2\n{"root"')))
    with pytest.raises(PolicyError, match=r"version 2, newer.*upgrade"):
        ringfence.Sandbox(snapshot="later.tar.gz")


@pytest.fixture
def project(samples):
    """The folder that the pending changes are for. They name it, and are shelved by its hash."""
    (project := samples.parent / "project").joinpath("old").mkdir(parents=True)
    for name in ("edited.txt", "old/deleted.txt"):
        (project / name).write_text("before\n")
        (project / name).chmod(0o644)
    shelf = samples / "changes" / hashlib.sha256(os.fsencode(project)).hexdigest()[:16]
    os.renames(samples / "changes/3f1f5bf0", shelf / "3f1f5bf0")
    manifest = shelf / "3f1f5bf0/manifest"
    manifest.write_text(manifest.read_text().replace("/srv/project", str(project)))
    return project


def test_pending_changes(project):
    assert "-before\n+after\n" in cli("diff", "--workspace", project)
    cli("commit", "--workspace", project, "--audit", "none")
    files = {str(p.relative_to(project)): p.read_text() for p in project.rglob("*") if p.is_file()}
    assert files == AFTER_THE_EDIT
    assert (project / "link").is_symlink() and os.access(project / "new/tool", os.X_OK)


def test_later_pending_changes_are_refused(samples, project):
    postdate(*samples.glob("changes/*/*/manifest"))
    assert re.search("format 2.*upgrade", cli("commit", "--workspace", project, status=125))


def test_an_image_store(samples):
    from ringfence import images

    later = shutil.copytree(samples / "images/v1", samples / "images/v2")
    [listed] = json.loads(cli("image", "list", "--json"))["images"]
    assert listed["names"] == ["example.com/app:1"]
    image = images.resolve(listed["digest"])
    assert (image.env, image.workdir) == ({"MODE": "test"}, "/app")
    assert Path(image.root, "app/motd").read_text() == "hello\n"
    # The version is the folder's name, so a later release's store is left alone.
    cli("image", "remove", "example.com/app:1")
    assert json.loads(cli("image", "list", "--json")) == {"images": []}
    assert len(list(later.glob("roots/*/root/app/motd"))) == 1


def test_a_servers_paused_sandbox_and_snapshot(samples):
    store = samples / "server/local.store"
    for suffix in (".json", ".tar.gz"):
        shutil.copy(store / f"{SNAPSHOT}{suffix}", store / f"local-later{suffix}")
    postdate(store / "local-later.json")
    with serving.serve(state=samples.parent, env=serving.NO_SPARES) as server:
        from e2b import Sandbox

        for sandbox, note in (
            (Sandbox.connect(PAUSED, **server.options), "at the pause\n"),
            (Sandbox.create(SNAPSHOT, **server.options), "in the snapshot\n"),
        ):
            assert sandbox.commands.run("cat note.txt; echo $WHO").stdout == f"{note}world\n"
            if sandbox.sandbox_id == PAUSED:
                assert sandbox.get_info().metadata == {"task": "7"}
            sandbox.kill()
        assert re.search(r"local-later\.json .*another version", server.log.read_text())
    assert len(list(store.glob("local-later.*"))) == 2


def test_no_sample_names_a_path_of_the_machine_that_made_it():
    for path in filter(Path.is_file, SAMPLES.rglob("*")):
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert not re.search(rb'"/(?!srv/|app"|dev/null")', data), path
