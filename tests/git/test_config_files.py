"""Git's config files are parsed as git parses them, masked, and merged."""

import random
import subprocess

import pytest

from ringfence.git import config

TOKEN = b"s3cr3tvalue"
HOST = b"""\
# The user's note.
[core]
\tbare = false
[remote "origin"]
\turl = https://me:s3cr3tvalue@example.com/a.git ; work
\tfetch = +refs/heads/*:refs/remotes/origin/*
[branch "main"]
\tremote = origin
\tmerge = refs/heads/main
"""
PIECES = [
    *(b"[a]", b"[A.b]", b'[a "B c"]', b'[a\t"\\"\\x"]', b'[a.b "c"]', b'[ "x"]', b"[]", b"[a ]"),
    *(b"k", b"Key-2", b" = ", b"=", b"v w", b'"', b'"q;#"', b"\\\n", b"\\\r\n", b"\\n", b"\\"),
    *(b"\n", b"\n", b"\r\n", b"\r", b" ", b"\t", b"# c", b";", b"\xef\xbb\xbf", b"\xff", b"\x0b"),
    *(b"\nk = ", b"\n[s]\n", b"\nk = v\n", b'""'),
]


def merged(base, theirs, host, folder="/w/.git"):
    return config.merge(base, theirs, host, folder=folder, tree="/w")


def edited(tmp_path, data, *commands):
    (tmp_path / "config").write_bytes(data)
    for command in commands:
        subprocess.run(["git", "config", "-f", tmp_path / "config", *command], check=True)
    return (tmp_path / "config").read_bytes()


def test_the_parser_agrees_with_git(tmp_path):
    def spaced(text):  # Git before 2.45 turns each blank within a value into a space.
        return text.replace(b"\t", b" ").replace(b"\r", b" ")

    chance, accepted = random.Random(1), 0
    for _ in range(600):
        data = chance.choice([b"", b"[s]\nk=", b"\xef\xbb\xbf[s]"])
        data += b"".join(chance.choices(PIECES, k=chance.randrange(7)))
        (tmp_path / "config").write_bytes(data)
        command = ["git", "config", "-f", tmp_path / "config", "--list", "-z"]
        theirs = subprocess.run(command, capture_output=True, check=False)
        if theirs.returncode:
            with pytest.raises(ValueError, match="git"):
                config.parse(data)
            continue
        rows = (k if v is None else k + b"\n" + v for k, v in config.parse(data))
        assert spaced(b"".join(row + b"\0" for row in rows)) == spaced(theirs.stdout), data
        assert config.mask(data) == data
        accepted += 1
    assert accepted > 150


def test_a_merge_of_any_two_files_lets_no_unlisted_setting_through():
    chance, tried = random.Random(2), 0
    pieces = [*PIECES, b"\n[user]", b"\nname = n", b"\n[core]\n", b"\nbare\n", b"\npager = p\n"]
    while tried < 1500:
        host, theirs = (b"[user]" + b"".join(chance.choices(pieces, k=5)) for _ in range(2))
        try:
            before, after = config.parse(host), config.parse(theirs)
        except ValueError:
            continue
        tried += 1
        result = merged(host, theirs, host + b"\n\n# more")
        assert sorted(config.parse(result.whole), key=repr) == sorted(after, key=repr)
        for safe in (result.safe, merged(host, theirs, host).safe):
            assert all(s in before or config.is_harmless(*s) for s in config.parse(safe))


@pytest.mark.parametrize(
    "text",
    [
        '[remote "o"]\nurl = https://me:%s@example.com/a',
        '[remote "o"]\nurl = https://%s@example.com/a',
        '[remote "o"]\nurl = https://%s:x-oauth-basic@example.com/a',
        '[remote "o"]\nurl = "https://me:p@"\\\n%s@example.com/a',
        '[remote "o"]\nurl = https://me:a/%s@example.com/a',
        '[remote "o"]\nurl = ssh://me:%s@example.com/a',
        '[remote "o"]\nurl = https://example.com/a?private_token=%s',
        '[url "https://%s@example.com/"]\ninsteadOf = https://example.com/',
        '[http "https://example.com/"]\nextraHeader = AUTHORIZATION: basic %s',
        "[http]\nproxy = me:%s@example.com:3128",
        '[credential]\nhelper = "!f() { echo password=%s; }; f"',
        "[github]\ntoken = %s",
        "[sendemail]\nsmtpPass = %s",
        "[a]\n# url = https://%s@example.com/a",
        "[a]\n; token = %s",
        "[a]\nnot valid\ntoken = %s",
    ],
)
def test_credentials_are_masked(text):
    masked = config.mask(text.encode() % TOKEN)
    assert TOKEN not in masked
    assert config.parse(masked) is not None
    assert config.mask(masked) == masked


def test_a_file_without_credentials_is_shown_as_it_is():
    text = b'[remote "o"]\n url=ssh://git@example.com/a\n url = git@example.com:a\n'
    text += b"url = https://example.com:8443/@scope/a\n[user]\nemail=me@example.com\n"
    text += b"signingKey = AB\n[core]\naskPass = /bin/ask\n"
    assert config.mask(text) == text


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("remote.o.url", "https://example.com/a.git", "ext::sh -c id"),
        ("remote.o.url", "git@example.com:a.git", "-oProxyCommand=id:a"),
        ("remote.o.url", "ssh://git@example.com/a", "ssh://-oProxyCommand=id/a"),
        ("remote.o.pushurl", "../a.git", "helper://example.com/a"),
        ("branch.a.b.remote", "origin", "fd::3"),
        ("remote.o.fetch", "+refs/heads/*:refs/remotes/o/*", "+refs/heads/*:refs/heads/*"),
        ("submodule.lib.update", "rebase", "!id"),
        ("core.fsmonitor", "false", "./watch"),
        ("user.name", "A User", "\x1b]52;c;"),
        ("alias.st", "status -sb", "!id"),
        ("alias.unstage", "reset HEAD --", "reset --hard"),
        ("alias.sl", "stash list", "stash clear"),
        ("alias.rs", "restore --staged", "restore"),
        ("alias.r", "rebase", "rebase -x id"),
        ("alias.l", "log --graph --format='%h %s'", "-c core.pager=id log"),
    ],
)
def test_the_allowlist_looks_at_values(key, good, bad):
    assert config.is_harmless(key.encode(), good.encode())
    assert not config.is_harmless(key.encode(), bad.encode())


@pytest.mark.parametrize(
    "key",
    "core.hooksPath core.pager core.editor core.sshCommand core.worktree core.excludesFile "
    "include.path includeIf.gitdir:/.path filter.a.clean diff.a.textconv credential.helper "
    "remote.o.uploadpack remote.o.vcs branch.a.mergeOptions url.a.insteadOf gpg.program "
    "protocol.ext.allow submodule.../a.url user.a.name unknown.key".split(),
)
def test_other_keys_are_not_harmless(key):
    assert not config.is_harmless(key.encode(), b"true")


def test_harmless_edits_keep_the_hosts_token_comments_and_edits(tmp_path):
    base = config.mask(HOST)
    theirs = edited(
        tmp_path,
        base,
        ["--rename-section", "remote.origin", "remote.up"],
        ["remote.up.fetch", "+refs/heads/*:refs/remotes/up/*"],
        ["--rename-section", "branch.main", "branch.trunk"],
        ["branch.trunk.remote", "up"],
        ["user.name", "A # User"],
        ["core.pager", "./evil"],
    )
    host = edited(tmp_path, HOST, ["branch.main.rebase", "true"], ["core.editor", "vi"])
    result = merged(base, theirs, host)
    assert dict(config.parse(result.safe)) == {
        b"core.bare": b"false",
        b"core.editor": b"vi",
        b"remote.up.url": b"https://me:s3cr3tvalue@example.com/a.git",
        b"remote.up.fetch": b"+refs/heads/*:refs/remotes/up/*",
        b"branch.trunk.remote": b"up",
        b"branch.trunk.merge": b"refs/heads/main",
        b"branch.trunk.rebase": b"true",
        b"user.name": b"A # User",
    }
    assert b"# The user's note." in result.safe
    assert b"; work" in result.safe
    assert result.held == (b"core.pager",)
    assert result.whole == edited(tmp_path, result.safe, ["core.pager", "./evil"])
    assert merged(base, theirs, result.safe)[:2] == result[:2]


def test_with_no_token_and_no_other_edit_the_result_is_what_git_wrote(tmp_path):
    base = HOST.replace(b"me:s3cr3tvalue@", b"")
    theirs = edited(tmp_path, base, ["pull.rebase", "true"], ["--remove-section", "branch.main"])
    assert merged(base, theirs, base)[:2] == (theirs, theirs)


@pytest.mark.parametrize(
    "command",
    [
        ["remote.origin.url", "https://***@example.org/a.git"],
        ["remote.origin.url", "https://example.org/a.git"],
        ["remote.other.url", "https://***@example.org/a.git"],
        ["user.name", "https://***@example.com/a.git"],
        ["--remove-section", "remote.origin"],
    ],
)
def test_a_token_is_neither_lost_nor_moved_unasked(tmp_path, command):
    base = config.mask(HOST)
    result = merged(base, edited(tmp_path, base, command), HOST)
    assert result.safe == HOST
    assert config.MASK not in result.whole
    assert result.whole.count(TOKEN) == result.whole.count(TOKEN + b"@example.com/a.git ;")


def test_a_header_for_every_server_holds_back_a_new_server(tmp_path):
    for header, held in ((b"", ()), (b"[http]\nextraHeader = A: b\n", (b"remote.new.url",))):
        base = config.mask(HOST + header)
        theirs = edited(tmp_path, base, ["remote.new.url", "https://example.org/a"])
        assert merged(base, theirs, HOST + header).held == held


def test_a_key_that_both_sides_changed_keeps_the_hosts_value():
    result = merged(b"", b"[user]\nname = a\n", b"[user]\nname = b\n")
    assert (result.safe, result.conflicts) == (b"[user]\nname = b\n", (b"user.name",))


@pytest.mark.parametrize(
    ("setting", "harmless"),
    [
        (b"[core]\nworktree = ../../../lib", True),
        (b"[core]\nworktree = ../../../..", False),
        (b"[core]\nworktree = ../../hooks", False),
        (b"[core]\nworktree = ../../../link/../lib", False),
        (b'[remote "o"]\nurl = /elsewhere/a', True),
        (b'[remote "o"]\nurl = /w/a.git', True),
        (b'[remote "o"]\nurl = /w/unchecked', False),
        (b'[remote "o"]\nurl = /proc/self/cwd/unchecked', False),
    ],
)
def test_paths_are_judged_by_where_they_lead(setting, harmless):
    assert bool(merged(b"", setting, b"", "/w/.git/modules/lib").safe) == harmless
