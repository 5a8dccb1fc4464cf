"""Finds the host's paths that the names and globs of a policy's `hide` match."""

import os
import time
from collections.abc import Iterator

from ringfence.errors import PolicyError
from ringfence.paths import within
from ringfence.plan.system import OWN_FOLDERS
from ringfence.platform import MAY_IGNORE_CASE
from ringfence.policy import Policy
from ringfence.safefs import globs
from ringfence.safefs.listing import listings

MAX_HIDDEN = 4096
MAX_SEARCHED = 2_000_000


def match(policy: Policy, workspace: str | None, checkout: str | None) -> set[str]:
    """The real paths that `hide` matches. `checkout` is opened too, above the workspace."""
    found: set[str] = set()
    budget, since = iter(range(MAX_SEARCHED)), time.time_ns()
    for pattern in policy.hide:
        is_name = _is_bare(pattern) and not globs.has_wildcard(pattern)
        for top, each in _searches(policy, pattern, workspace, checkout):
            try:
                if is_name and each != pattern and top in (workspace, checkout):
                    paths = _named(top, pattern, since, budget)
                else:
                    # Hiding a folder hides all that is in it, now and later.
                    paths = _matches(top, each.removesuffix("/**"), budget)
                # A name such as "logs" isn't meant for git's own files.
                paths = (p for p in paths if not (is_name and "/.git/" in p.removeprefix(top)))
                matches = set(map(os.path.realpath, filter(os.path.exists, paths)))
            except OSError:
                raise PolicyError(
                    f"hide: {pattern!r} searches more than {MAX_SEARCHED} files; narrow it, or "
                    "give an absolute path"
                ) from None
            if workspace and top == checkout:
                matches = {path for path in matches if not within(workspace, path)}
            found |= matches
        if len(found) > MAX_HIDDEN:
            raise PolicyError(f"hide: more than {MAX_HIDDEN} paths match; hide their folders")
    return found


def _is_bare(pattern: str) -> bool:
    return "/" not in pattern and pattern not in (".", "..")


def _searches(
    policy: Policy, pattern: str, workspace: str | None, checkout: str | None
) -> list[tuple[str, str]]:
    """The folders in which an entry of `hide` holds, each with the glob to match there."""
    if os.path.isabs(pattern):
        return [("/", pattern)]
    tops = [*filter(None, (workspace, checkout))] or [*policy.write, *policy.read]
    if not (_is_bare(pattern) or globs.has_wildcard(pattern)):
        return [(top, pattern) for top in (os.getcwd(), *tops)]
    # It holds in all that the policy opens for work, and at any depth if it is bare.
    deep = f"**/{pattern}" if _is_bare(pattern) else pattern
    found = [(top, deep) for top in dict.fromkeys((*tops, *policy.write))]
    walks_here = globs.has_wildcard(pattern) and deep.startswith("**")
    return found if walks_here else [*found, (os.getcwd(), pattern)]


def _named(top: str, name: str, since_ns: int, budget: Iterator[int]) -> Iterator[str]:
    """As `_matches` for a name at any depth, but from the cached listings where they will do."""
    folders = listings(top, after_ns=since_ns)
    found = [os.path.join(top, path, name) for path, each in folders.items() if name in each.names]
    has_locked = folders.unlisted or not all(map(os.path.lexists, found))
    # Only a look-up ignores case exactly as the file system does.
    if has_locked or MAY_IGNORE_CASE:
        return _matches(top, f"**/{name}", budget)
    return iter(found)


def _matches(top: str, pattern: str, budget: Iterator[int]) -> Iterator[str]:
    """The paths that match, and the locked folders in which some might."""
    from ringfence.plan.credentials import could_be_unlocked

    locked: list[str] = []
    yield from globs.expand(top, pattern, budget, OWN_FOLDERS, locked.append)
    for path in locked:
        if folder := could_be_unlocked(top, os.path.normpath(path)):
            yield folder
