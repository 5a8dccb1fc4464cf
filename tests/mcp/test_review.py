"""What the model and the user are shown of a sandbox's changes, and what becomes of them."""

import subprocess

import pytest
from mcp_clients import User, failed, ok, over_stdio

from ringfence import Sandbox
from ringfence.cli.changes import settle
from ringfence.workspace import quota, store

pytestmark = pytest.mark.anyio


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def leave(project, line):
    with Sandbox(workspace=project) as box:
        box.run(line).check()
        return settle(box, commit=False, quiet=True)["id"]


async def test_a_review_names_a_lost_branch_and_folds_ignored_files(project):
    start = (
        "git init -q; echo .venv > .gitignore; git add .;"
        "git -c user.name=A -c user.email=a@example.com commit -qm first; git branch x;"
        "git rev-parse x"
    )
    old = subprocess.check_output(["sh", "-ec", start], cwd=project, text=True).strip()
    line = "git branch -D x; mkdir .venv; echo dependency | tee .venv/{a,b,c}; echo fix > a.py"
    user = User()
    async with over_stdio(project, elicitation_callback=user) as client:
        await ok(client, "shell", command=line)
        shown = await ok(client, "show_changes")
        committed = await ok(client, "commit")
    for text in (shown, user.asked[0], committed):
        assert f"branch x was deleted; it was at {old}" in text
        assert ".venv/ (3 files, ignored by git)" in text and "dependency" not in text
    assert "+fix" in shown and "+fix" in user.asked[0]
    assert (project / ".venv/c").exists()


async def test_a_full_store_refuses_a_new_sandbox(project):
    ids = [leave(project, f"touch {number}") for number in range(quota.MAX_SETS)]
    async with over_stdio(project) as client:
        assert "ringfence discard" in await failed(client, "shell", command="true")
        store.discard(store.summaries()[0])
        await ok(client, "shell", command="true")
    assert [summary.id for summary in store.summaries()] == ids[-2::-1]
