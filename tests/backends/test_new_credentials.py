"""Credentials that the user makes or moves while a sandbox is open are hidden too."""

import subprocess

import pytest

from ringfence import Conflict, Sandbox
from ringfence.backends.replica import Copier

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.only("native", "landlock", "bubblewrap"),
]

LOOK = "grep -rh canary . /tmp/web"


def sh(folder, line):
    subprocess.run(["bash", "-ec", line], cwd=folder, check=True)


@pytest.fixture
def project(tmp_path):
    sh(tmp_path, "mkdir -p project/{backend,web,.vscode}; cd project; touch web/.env.example")
    return tmp_path / "project"


@pytest.fixture
def box(project):
    with Sandbox(workspace=project, workspace_mode="write") as opened:
        yield opened


@pytest.mark.parametrize("mode", ["write", "read"])
def test_new_and_moved_ones_are_hidden_and_other_files_show(project, mode):
    sh(project, "echo canary moved > backend/.env")
    with Sandbox(workspace=project, workspace_mode=mode) as box:
        box.run("true")
        sh(project, "mv backend api; mkdir .aws .docker; echo canary plain > api/notes")
        sh(project, "echo canary | tee .env web/prod.env .aws/config > .docker/config.json")
        assert box.run("grep -rh canary .").stdout == "canary plain\n"
        [denial] = box.run("cat api/.env").denials
        assert denial.allow == ("read", f"{project}/api/.env")


def test_an_overlay_hides_those_at_the_likely_paths(project):
    with Sandbox(workspace=project) as box:
        box.run("true")
        sh(project, "echo canary | tee .env .env.local > web/.env")
        assert box.run("cat .env .env.local web/.env; grep -rh canary .").stdout == ""
        assert box.changes() == []
        assert box.run("echo own > .env; cat .env").stdout == "own\n"
        with pytest.raises(Conflict):
            box.commit()
    assert (project / ".env").read_text() == "canary\n"


def test_a_sandboxs_own_stay_in_its_overlay_after_a_commit(project):
    with Sandbox(workspace=project) as box:
        box.run("echo one > .env; cp web/.env.example web/.env").check()
        assert {change.path for change in box.commit()} == {".env", "web/.env"}
        assert box.run("cat .env web/.env").check().stdout == "one\n"


@pytest.mark.parametrize(
    "attempt",
    [
        "mv web/.env x",
        "ln web/.env x",
        "echo own > web/.env",
        "echo own > x; mv x web/.env",
        "rm web/.env",
        "mkdir -p node_modules; mv web node_modules/pkg",
        "mv web /tmp/web",
        "mv .docker other",
        "touch .vscode/x",
    ],
)
def test_a_program_can_neither_reach_nor_replace_one(box, project, attempt):
    names = ["web/.env", ".docker/config.json", ".vscode/.env"]
    sh(project, f"mkdir .docker; echo canary | tee {' '.join(names)} > /dev/null")
    box.run(attempt)
    assert box.run(LOOK).stdout == ""
    assert [(project / name).read_text() for name in names] == ["canary\n"] * 3


@pytest.mark.parametrize(
    "making",
    [
        "echo canary > .env; sed -i s/x/y/ .env",
        "echo canary > x; mv x .npmrc",
        "echo canary > x; ln x .env; rm x",
        "mkdir .aws; echo canary > .aws/config",
        "echo canary > web/.env; mv web site",
        "mkdir /tmp/app; echo canary > /tmp/app/.env; mv /tmp/app .",
        "mkdir x; echo canary > x/config.json; mv x .docker",
        "mkdir .env; echo canary > .env/pyvenv.cfg",
    ],
)
def test_a_program_can_use_its_own(box, making):
    assert box.run(f"set -e; {making}; grep -rh canary .").check().stdout == "canary\n"


def test_a_tracked_one_stays_in_view_when_the_user_saves_it(project):
    sh(project, "echo canary old > web/.npmrc; git init -q; git add -A")
    with Sandbox(workspace=project, workspace_mode="write") as box:
        sh(project, "sed -i s/old/new/ web/.npmrc")
        assert box.run("mv web site; cat site/.npmrc").stdout == "canary new\n"


def test_a_hidden_folder_that_the_user_makes_again_shows_nothing(project):
    with Sandbox(workspace=project, workspace_mode="write", hide=["backend"]) as box:
        box.run("true")
        sh(project, "rmdir backend; mkdir backend; ln -s canary backend/link; ln -s plain web/link")
        line = "readlink web/link backend/link; stat -c %s backend/link; cd backend && ls"
        assert box.run(line).stdout == "plain\n"


def test_a_config_that_gains_a_token_can_be_copied_at_once(project):
    sh(project, "git init -q")
    with Sandbox(workspace=project, workspace_mode="write") as box:
        box.run("true")
        sh(project, "git remote add origin https://me:canary@example.com/r.git")
        box.run("cp .git/config /tmp/copy").check()
        assert "https://***@example.com" in box.run("cat /tmp/copy").stdout


@pytest.mark.parametrize("ending", ["rm web/.env; rmdir .aws", "mv web site; mv .aws other"])
def test_a_name_that_the_program_has_given_up_is_hidden_again(box, project, ending):
    box.run(f"set -e; touch web/.env; mkdir .aws; {ending}").check()
    sh(project, "mkdir -p web .aws; echo canary | tee web/.env > .aws/config")
    assert box.run(LOOK).stdout == ""


def test_the_likely_paths_are_the_workspaces_own_in_a_subfolder(project):
    sh(project, "git init -q")
    with Sandbox(workspace=project / "backend", whole_repository=True) as box:
        box.run("true")
        sh(project, "echo canary | tee .env > backend/.env")
        assert box.run("cat .env ../.env").stdout == ""


@pytest.mark.only("landlock", "bubblewrap")
def test_one_that_is_made_just_before_the_copy_is_not_in_it(project, monkeypatch):
    copy = Copier.copy

    def late(*arguments):
        sh(project, "echo canary > backend/.env; echo canary plain > backend/notes")
        return copy(*arguments)

    monkeypatch.setattr(Copier, "copy", late)
    with Sandbox(workspace=project) as box:
        assert box.run("grep -rh canary .").stdout == "canary plain\n"
        assert box.changes() == []
