"""What git is told inside: an identity to fall back on, and under `dev` the caller's settings."""

import os
import shutil
import subprocess

import pytest

import ringfence
from ringfence import Policy, PolicyError, Sandbox
from ringfence.plan import gitsettings
from ringfence.plan.access import resolve_access

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")

WHO = "commit -q --allow-empty -m x && git log -1 --format='%an <%ae>'"
ADA = "[user]\nname = Ada L\nemail = ada@example.com\n"


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_CONFIG", "EMAIL"))]:
        monkeypatch.delenv(name)
    (home := tmp_path.resolve() / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", os.path.dirname(shutil.which("git")) + ":/usr/bin:/bin")
    return home


@pytest.fixture
def repository(home):
    subprocess.run(["git", "init", "-q", path := home / "work/app"], check=True)
    (path / "a.txt").write_text("a\n")
    return path


def dev(repository, **fields):
    return Policy.preset("dev").replace(workspace=repository, **fields)


def generated(policy):
    return "".join(gitsettings.plan("/ours", policy, resolve_access(policy))[0].values())


@pytest.mark.harmless
def test_any_identity_that_is_given_wins_over_the_fallback(backend):
    script = f"""
        git init -q . && git {WHO}
        echo a > a && git stash -qu && git stash pop -q >&2
        EMAIL=env@example.com git {WHO}
        git config --global user.name Global && git {WHO}
        git -c user.email=c@example.com {WHO}
        GIT_AUTHOR_NAME=Variable git {WHO}
    """
    assert ringfence.run(["sh", "-ec", script]).check().stdout.splitlines() == [
        "sandbox <sandbox@ringfence.invalid>",
        "sandbox <env@example.com>",
        "Global <sandbox@ringfence.invalid>",
        "Global <c@example.com>",
        "Variable <sandbox@ringfence.invalid>",
    ]


def test_only_dev_commits_as_the_user_and_a_repository_still_decides(backend, home, repository):
    (home / ".gitconfig").write_text(ADA)
    assert ringfence.run(f"git {WHO}", workspace=repository).stdout.startswith("sandbox <")
    with Sandbox(policy=dev(repository)) as box:
        assert box.run(f"git {WHO}").stdout == "Ada L <ada@example.com>\n"
        assert box.run(f"git -c user.name=C {WHO}").stdout == "C <ada@example.com>\n"
    subprocess.run(["git", "-C", repository, "config", "user.name", "Local"], check=True)
    with Sandbox(policy=dev(repository)) as box:
        assert box.run(f"git {WHO}").stdout == "Local <ada@example.com>\n"


@pytest.mark.parametrize("place", [".config/git/ignore", "named"])
def test_dev_leaves_out_what_the_host_ignores(backend, home, repository, place):
    (home / place).parent.mkdir(parents=True, exist_ok=True)
    (home / place).write_text("*.swp")
    (home / "work.inc").write_text("[core]\nexcludesFile = ~/named\n" * (place == "named"))
    (home / ".gitconfig").write_text('[includeIf "gitdir:~/work/"]\npath = work.inc\n')
    (repository / "a.swp").touch()
    listing = "git add -A && git ls-files"
    assert ringfence.run(listing, workspace=repository).stdout == "a.swp\na.txt\n"
    assert ringfence.run(listing, policy=dev(repository)).stdout == "a.txt\n"


def test_dev_carries_harmless_settings_and_no_others(backend, home, repository):
    (home / ".gitconfig").write_text(
        '[user]\nname = "A \\"B\\" \\\\ #é"\nsigningKey = CANARY\n[pull]\nrebase\n'
        "[commit]\ngpgSign = true\ntemplate = ~/CANARY\n[github]\ntoken = CANARY\n"
        "[http]\nextraHeader = Authorization: CANARY\n[credential]\nhelper = !echo CANARY\n"
        '[url "https://me:CANARY@example.com/"]\ninsteadOf = https://example.com/\n'
        '[remote "origin"]\nurl = https://me:CANARY@example.com/a\n'
    )
    script = f'git {WHO} && git config pull.rebase && cat "$GIT_CONFIG_SYSTEM"'
    said = ringfence.run(script, policy=dev(repository)).check().stdout
    assert said.startswith('A "B" \\ #é <sandbox@ringfence.invalid>\ntrue\n')
    assert "CANARY" not in said


@pytest.mark.parametrize("mode", ["overlay", "write"])
def test_git_passes_by_hidden_files_that_it_does_not_track(backend, repository, mode):
    names = ["key", "deep/[a] *b ", "folder/inner"]
    names += ["deep/line\nbreak"] * (backend != "firejail")  # It refuses such a name.
    for name in (*names, "deep/key"):
        (repository / name).parent.mkdir(exist_ok=True)
        (repository / name).write_text("CANARY")
    hide = [repository / "key", repository / "folder", "deep/?a*", "deep/line*"]
    script = "git commit -q --allow-empty -m x; git stash -qu; git stash pop -q; git add -A"
    with Sandbox(workspace=repository, workspace_mode=mode, hide=hide) as box:
        box.run(["sh", "-ec", script]).check()
        assert box.run("git ls-files").stdout == "a.txt\ndeep/key\n"
    assert {(repository / name).read_text() for name in names} == {"CANARY"}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a repository away")
@pytest.mark.parametrize("mode", ["overlay", "write", "read"])
def test_another_users_repository_is_not_dubious(backend, repository, mode):
    subprocess.run(["chown", "-R", "4321:4321", repository], check=True)
    result = ringfence.run("git status --short", workspace=repository, workspace_mode=mode)
    assert result.check().stdout == "?? a.txt\n"


def test_a_sandbox_can_not_choose_the_file_that_is_carried_in(home, repository):
    (home / "diary").write_text("CANARY")
    naming = "[core]\nexcludesFile = ~/diary\n"
    (home / ".gitconfig").write_text(naming)
    assert "CANARY" in generated(dev(repository))
    (repository / "included").write_text(naming)
    (repository / "link").symlink_to(home / "diary")
    with open(repository / ".git/config", "a") as file:
        file.write(naming)
    for text in ("", "[include]\npath = work/app/included", "[core]\nexcludesFile = link"):
        (home / ".gitconfig").write_text(text)
        assert "CANARY" not in generated(dev(repository))


def test_a_git_that_a_sandbox_planted_is_not_run(home, repository, monkeypatch):
    (home / ".gitconfig").write_text(ADA)
    (repository / "git").write_text(f"#!/bin/sh\ntouch {home}/ran\n")
    (repository / "git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{repository}:{os.environ['PATH']}")
    assert "Ada L" in generated(dev(repository)) and not (home / "ran").exists()


def test_a_broken_repository_does_not_cost_the_callers_settings(home, repository):
    (home / ".gitconfig").write_text(ADA)
    (repository / ".git/config").write_text("[")
    assert "Ada L" in generated(dev(repository))


def test_an_ignore_file_past_the_limit_is_refused(home, repository):
    (home / ".config/git").mkdir(parents=True)
    (home / ".config/git/ignore").write_text("a" * (gitsettings.MAX_PATTERNS + 1))
    with pytest.raises(PolicyError, match="over 1 MiB; shorten it"):
        generated(dev(repository))
