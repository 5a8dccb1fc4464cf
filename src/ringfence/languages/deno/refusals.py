"""Turns Deno's permission errors into denials. The messages come from inside, and are hostile."""

from __future__ import annotations

import json
import os
import posixpath
import re

from ringfence.languages.deno.permissions import Paths
from ringfence.paths import within
from ringfence.policy import Policy
from ringfence.policy.hosts import WEB_PORTS, Rule, parse_host, parse_rule
from ringfence.result import Denial

MAX_NOTE = 1 << 15  # bytes
MAX_TARGET = 4096  # characters
_REFUSAL = re.compile(r'Requires (\w{1,8}) access(?: to "(.*)")?, run again with the --', re.DOTALL)
_UNCAUGHT = re.compile(r"^error: .*?(Requires \w+ access.*)", re.MULTILINE)
_ELSEWHERE = "Deno allows that under no policy; do it from Python or bash"


def from_note(note: bytes, policy: Policy, paths: Paths) -> Denial | None:
    """A note is the JSON of an error's message and the folder that the program was in."""
    try:
        message, folder = json.loads(note[:MAX_NOTE])
    except (ValueError, TypeError, RecursionError):
        return None
    if not (isinstance(message, str) and isinstance(folder, str)):
        return None
    return _explain(_plain(message), _plain(folder), policy, paths)


def from_stderr(stderr: bytes, folder: str, policy: Policy, paths: Paths) -> Denial | None:
    """Find a refusal that ended the program with no note, as one in an import or a worker does."""
    found = _UNCAUGHT.search(stderr.decode(errors="replace"))
    return _explain(_plain(found[1]), folder, policy, paths) if found else None


def _plain(text: str) -> str:
    return text[: MAX_TARGET + 100].replace("\0", "").encode(errors="replace").decode()


def _explain(message: str, folder: str, policy: Policy, paths: Paths) -> Denial | None:
    if not (found := _REFUSAL.match(message)):
        if "symlink" in message[:40]:
            return Denial("write", "a symbolic link", _ELSEWHERE)
        return None
    kind, target = found[1], (found[2] or "")[:MAX_TARGET]
    if kind in ("read", "write") and target:
        path = posixpath.normpath(posixpath.join(folder, target))
        return _for_path(kind, path[:MAX_TARGET], policy, paths)
    if kind in ("net", "import"):
        return _for_host(target, policy)
    if kind == "run" and target:
        return Denial.fixed_by("command", target, "allow_commands", target)
    named = {"all": "read", "run": "command", "ffi": "ffi"}.get(kind)
    return Denial(named, target or "any program", _ELSEWHERE) if named else None


def _for_path(kind: str, path: str, policy: Policy, paths: Paths) -> Denial:
    if any(within(path, top) for top in paths.hidden):
        fix = f"remove what matches it from hide, or if it holds credentials, name it in {kind}"
        return Denial(kind, path, fix)
    if any(within(path, top) for top in ("/proc", "/sys", "/dev")):
        return Denial(kind, path, _ELSEWHERE)
    if kind == "read":
        return Denial.fixed_by(kind, path, kind, path)
    if policy.read_only:
        return Denial(kind, path, "turn read_only off, and add the path to write")
    # Only what exists can be opened, so for a new file that is its folder.
    existing = path if os.path.lexists(path) else posixpath.dirname(path)
    if existing == "/":
        return Denial(kind, path, "write in the workspace, or in a folder that is named in write")
    return Denial.fixed_by(kind, path, kind, existing)


def _for_host(target: str, policy: Policy) -> Denial | None:
    if target.startswith("unix:"):
        return Denial("network", target, _ELSEWHERE)
    name, port = target, 0
    if found := re.fullmatch(r"(.*):([0-9]{1,5})", target):
        name, port = found[1], int(found[2])
    # A name that is none, such as "*", must not be offered as a rule.
    if (host := parse_host(name)) is None:
        return None
    for rule in map(parse_rule, policy.deny_hosts):
        is_wild = str(rule.host).startswith("*.") and str(host).endswith(str(rule.host)[1:])
        is_same = str(Rule(rule.host)) == str(host)
        if (is_wild or is_same) and not rule.is_for_requests and rule.port in (None, port):
            return Denial("network", target, f'remove "{rule}" from deny_hosts')
    is_usual = not port or port in WEB_PORTS
    return Denial.fixed_by("network", target, "allow_hosts", str(host) if is_usual else target)
