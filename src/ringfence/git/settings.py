"""The allowlist of git settings that can't run anything on the host, or read its other files."""

from __future__ import annotations

import re

_BOOLEAN = r"(?i:true|false|yes|no|on|off|-?\d+|)"
_OFF = r"(?i:false|no|off|0)"
_WORDS = r"(?:[\w#][\w#,.:= -]*|-\d+|)"
_TEXT = r"[^\x00-\x1f\x7f]*"
_LINES = r"[^\x00-\x08\x0b-\x1f\x7f]*"
_NAME = r"[^\x00-\x20\x7f:-][^\x00-\x20\x7f:]*"
# A forced or deleting refspec for branches would lose history at the user's next fetch or push.
_FETCH = rf"\+?{_NAME}:refs/(?!heads/)[\w-]+/{_NAME}|\+?{_NAME}|(?!\+){_NAME}:{_NAME}"
_PUSH = rf"(?!\+){_NAME}(?::{_NAME})?"
# Any other scheme, or `name::address`, starts a helper. ssh takes a leading dash as an option.
_HOST = r"(?:\w[\w.-]*|\[[0-9a-fA-F:.]+\])"
_USER = r"(?:[\w*][\w.~%+:=*-]*@)?"
_PATH = r"[^\x00-\x1f\x7f:-][^\x00-\x1f\x7f:]*"
_URL = (
    rf"(?:https?|ssh|git|git\+ssh)://{_USER}{_HOST}(?::\d*)?(?:/{_TEXT})?"
    rf"|(?:\w[\w.-]*@)?{_HOST}:(?!//){_PATH}|(?:file://(?=/))?{_PATH}"
)
# An alias may pass any option, and many commands have one that runs a program or writes a file.
_ALIAS = (
    r"(?:add|blame|branch|checkout|cherry-pick|commit|diff|fetch|log|merge|pull|push|rebase|show"
    r"|status|switch|reset|restore +--staged|stash +list)"
    r"(?: +(?:HEAD|--(?= *\Z)|-\d+|-[abmpv]+|-sb?(?= *\Z)|--(?:abbrev-commit|all|amend|cached"
    r"|color|decorate|graph|name-only|name-status|no-edit|oneline|short|staged|stat|date=\w+)"
    r"|--(?:pretty|format)=(?:format:)?(?:\w+|'[^'\x00-\x1f]*'|\"[^\"\\\x00-\x1f]*\")))*"
)

# `*` stands for any subsection, or as the last part for any name.
_KEYS = {
    _BOOLEAN: """
        advice.* apply.ignorewhitespace checkout.guess checkout.workers commit.status
        commit.verbose core.bare core.commitgraph core.compression core.filemode core.ignorecase
        core.longpaths core.multipackindex core.precomposeunicode core.preloadindex core.quotepath
        core.repositoryformatversion core.sparsecheckout core.sparsecheckoutcone core.symlinks
        core.trustctime diff.context diff.indentheuristic diff.interhunkcontext
        diff.mnemonicprefix diff.noprefix diff.relative diff.renamelimit
        extensions.relativeworktrees extensions.worktreeconfig feature.manyfiles fetch.parallel
        fetch.prune fetch.writecommitgraph gc.auto gc.autodetach gc.autopacklimit
        grep.extendedregexp grep.linenumber index.skiphash index.sparse index.threads index.version
        lfs.repositoryformatversion log.abbrevcommit log.follow log.mailmap maintenance.auto
        merge.autostash merge.log merge.renamelimit merge.renormalize merge.stat pack.threads
        pull.autostash push.autosetupremote push.followtags rebase.abbreviatecommands
        rebase.autosquash rebase.autostash rebase.forkpoint rebase.stat rebase.updaterefs
        remote.*.promisor remote.*.prune remote.*.skipdefaultupdate remote.*.skipfetchall
        rerere.autoupdate rerere.enabled sparse.expectfilesoutsideofpatterns stash.showpatch
        stash.showstat status.branch status.relativepaths status.short status.showstash
        status.submodulesummary submodule.*.active submodule.*.shallow submodule.fetchjobs
        submodule.recurse user.useconfigonly worktree.guessremote worktree.userelativepaths
    """,
    _OFF: """
        commit.gpgsign core.fsmonitor core.splitindex log.showsignature push.gpgsign
        remote.*.mirror tag.forcesignannotated tag.gpgsign
    """,
    _WORDS: """
        apply.whitespace blame.date branch.*.rebase branch.autosetupmerge branch.autosetuprebase
        color.* color.*.* column.* commit.cleanup core.abbrev core.autocrlf core.checkstat
        core.eol core.logallrefupdates core.safecrlf core.untrackedcache diff.algorithm
        diff.colormoved diff.colormovedws diff.ignoresubmodules diff.renames diff.submodule
        diff.wserrorhighlight fetch.recursesubmodules grep.patterntype http.postbuffer
        http.version i18n.commitencoding i18n.logoutputencoding log.decorate merge.conflictstyle
        merge.directoryrenames merge.ff merge.renames protocol.version pull.ff pull.rebase
        push.default push.recursesubmodules rebase.missingcommitscheck rebase.rebasemerges
        receive.denycurrentbranch receive.denynonfastforwards remote.*.followremotehead
        remote.*.partialclonefilter status.renames status.showuntrackedfiles
        submodule.*.fetchrecursesubmodules submodule.*.ignore
    """,
    _TEXT: """
        author.email author.name branch.sort committer.email committer.name core.commentchar
        core.whitespace format.pretty log.date submodule.active tag.sort user.email user.name
        user.username versionsort.suffix
    """,
    _LINES: "branch.*.description",
    _NAME: """
        branch.*.merge branch.*.vscode-merge-base checkout.defaultremote clone.defaultremotename
        init.defaultbranch submodule.*.branch
    """,
    _URL: """
        branch.*.pushremote branch.*.remote remote.*.pushurl remote.*.url remote.pushdefault
        submodule.*.url
    """,
    _FETCH: "remote.*.fetch",
    _PUSH: "remote.*.push",
    _ALIAS: "alias.*",
    "--tags|--no-tags": "remote.*.tagopt",
    "checkout|rebase|merge|none": "submodule.*.update",
    "sha1|sha256": "extensions.objectformat",
    "files|reftable": "extensions.refstorage",
    r"(?:0x)?[0-9A-Fa-f]+!?": "user.signingkey",  # Anything else may be the path of an ssh key.
}
_VALUES = {key.encode(): value.encode() for value, keys in _KEYS.items() for key in keys.split()}
_SUBSECTION = rb"(?!-)(?!(?:.*[/\\])?\.\.(?:[/\\]|\Z))[^\x00-\x1f\x7f]{1,255}"
_MAX_VALUE = 4096
# Git before 2.40.1 renames sections 1,024 bytes at a time, and can take the rest for a header.
_MAX_WITH_BRACKET = 300


def is_harmless(key: bytes, value: bytes | None) -> bool:
    """Whether the setting is on the allowlist. None is the value of a key with no `=`."""
    value = b"true" if value is None else value
    if len(value) > (_MAX_WITH_BRACKET if b"[" in value else _MAX_VALUE):
        return False
    pattern = _pattern(key)
    return pattern is not None and re.fullmatch(pattern, value) is not None


def is_listed(key: bytes) -> bool:
    """Whether the key has harmless values, so that removing it is harmless too."""
    return _pattern(key) is not None


def takes_url(key: bytes) -> bool:
    return _pattern(key) == _URL.encode()


def is_plain_name(subsection: bytes) -> bool:
    """Whether a remote, branch or submodule may be called so."""
    return re.fullmatch(_SUBSECTION, subsection) is not None


def _pattern(key: bytes) -> bytes | None:
    section, _, rest = key.partition(b".")
    subsection, dot, name = rest.rpartition(b".")
    if dot and not is_plain_name(subsection):
        return None
    prefix = section.lower() + (b".*." if dot else b".")
    return _VALUES.get(prefix + name.lower()) or _VALUES.get(prefix + b"*")
