"""One long flow of everyday git gives the same repository inside a sandbox as outside."""

import os
import shutil
import subprocess

import pytest

from ringfence import Policy, Sandbox

pytestmark = pytest.mark.usefixtures("backend")

DATES = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2001-02-03T04:05:06Z")

START = """
git init -q --bare -b main origin.git
git init -q -b main library; cd library; git config user.name Ada; git config user.email a@example.com
echo one > lib.txt; git add -A; git commit -qm library; cd ..
git init -q -b main project; cd project; git config user.name Ada; git config user.email a@example.com
mkdir -p .vscode src/pkg docs web/.vscode; echo '{}' | tee .vscode/settings.json > web/.vscode/settings.json
echo 'use a' > .envrc; seq 9 > src/pkg/a.py; echo b > src/b.py; echo d > docs/d.md
git add -A; git commit -qm first
git switch -qc editor; echo '{"a": 1}' | tee .vscode/settings.json > web/.vscode/settings.json
git rm -q .envrc; echo '{}' > .mcp.json; git add -A; git commit -qm editor; git switch -q main
echo TOKEN=1 > .env; echo .env > .git/info/exclude
git remote add private https://me:hunter2hunter2@example.com/private.git
"""

FLOW = """
say() { echo "== $*"; git status --short --branch; git log --format='%h %s' -3; ls -A; }
git switch -q editor; say switch; cat .vscode/settings.json web/.vscode/settings.json
git switch -q main; say back; cat .envrc .vscode/settings.json
git switch -qc work; echo 10 >> src/pkg/a.py; echo '{"b": 2}' > .vscode/settings.json
git diff --stat; git stash -q; say stash; git stash pop -q; say pop
git checkout -q .vscode; git add -A; git commit -qm work
git rebase -q editor; say rebase
echo x > .mcp.json; rm -r .vscode docs; git reset -q --hard; say reset
git rebase -q --onto main editor; say onto
git branch -m feature; git remote add origin ../origin.git; git push -qu origin feature; say push
git config pull.rebase true; git config core.autocrlf input; git config --unset core.autocrlf
git remote rename private mirror
git mv src lib; git commit -qm move; mv docs manual; git add -A; git commit -qm manual; say move
git sparse-checkout set lib; say sparse; git sparse-checkout disable; say whole
git -c protocol.file.allow=always submodule add -q "$(dirname "$PWD")/library" vendor/library
git commit -qm submodule >/dev/null; git submodule deinit -q -f vendor/library; ls -A vendor/library
git -c protocol.file.allow=always submodule update -q --init; cat vendor/library/lib.txt
git clone -q . .copy; git -C .copy log --format=%s -1; rm -rf .copy
git worktree add -q .side -b side; git -C .side commit -q --allow-empty -m side
git worktree remove .side; git merge -q side; git tag v1; git gc -q; say end
"""

STATE = """
git fsck --no-dangling --no-progress; git status --short --branch; git for-each-ref; git stash list
git config --local --list | sort; git ls-files -st; git submodule status; git worktree list
git -C vendor/library config --local --list | sort; git -C ../origin.git for-each-ref
find . -name .git -prune -o -type f -print | sort | xargs sha1sum; cat vendor/library/.git
"""


def sh(folder, script):
    env = {**os.environ, **DATES, "GIT_CONFIG_GLOBAL": os.devnull, "LANG": "C.UTF-8"}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.mark.parametrize("preset", ["default", "dev"])
def test_the_flow_gives_what_it_gives_outside(tmp_path, preset):
    top, project = tmp_path / "top", tmp_path / "top/project"
    top.mkdir()
    sh(top, START)
    expected = sh(project, FLOW), sh(project, STATE)
    shutil.rmtree(top)
    top.mkdir()
    sh(top, START)
    policy = Policy.preset(preset).merge(write=[top / "origin.git"], read=[top / "library"])
    with Sandbox(policy, workspace=project, timeout=110) as box:
        result = box.run(["bash", "-ec", FLOW], env=DATES)
        assert (result.stderr, result.denials) == ("", [])
        if preset == "default":
            box.commit()
        assert box.changes() == []
    assert (result.stdout, sh(project, STATE)) == expected
