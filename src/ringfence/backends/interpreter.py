"""Asks the policy's Python where it lives, for the back ends that have no fork server to ask."""

from __future__ import annotations

import marshal
import os
import subprocess

from ringfence.backends import launching, scratch
from ringfence.errors import PolicyError, SandboxError
from ringfence.plan import system
from ringfence.plan.access import home_folder
from ringfence.plan.system import callers_python
from ringfence.policy import Policy

START_TIME = 120  # seconds, most of which only heavy preloads need
REMEMBERED = 32

_known: dict[object, tuple[system.Interpreter, object]] = {}


def variables(policy: Policy) -> dict[str, str]:
    """What the guest's interpreter starts with. `HOME` leads it to the user's own packages."""
    env = {**system.PYTHON, "HOME": home_folder(), "PATH": ":".join(system.PATH)}
    return env | system.thread_counts(policy) if policy.preload else env


def describe(policy: Policy) -> system.Interpreter:
    """Python is started only the first time, and again once it or its packages have changed."""
    python = policy.python or callers_python()
    key = python, policy.preload, home_folder()
    if (known := _known.get(key)) and known[1] == _stamps(known[0]):
        return known[0]
    scratch.sweep()
    found = _ask(python, policy)
    if len(_known) >= REMEMBERED:
        _known.clear()
    _known[key] = found, _stamps(found)
    return found


def _ask(python: str, policy: Policy) -> system.Interpreter:
    try:
        done = subprocess.run(
            [python, launching.script(), "guest.direct", "describe", *policy.preload],
            env=variables(policy),
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=START_TIME,
            start_new_session=True,
        )
        problem, fields = marshal.loads(bytes.fromhex(_last_line(done.stdout)))
    except OSError as error:
        if error.filename != python:
            raise SandboxError(f"could not start {python}: {error}") from None
        raise PolicyError(f"python: can't run {python}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise SandboxError(f"{python} did not start in {START_TIME} s; check `preload`") from None
    except (ValueError, EOFError, TypeError):
        raise PolicyError(
            f"python: {python} did not start ({_last_line(done.stderr)[-2000:]!r}); "
            "name Python 3.9 or later"
        ) from None
    if problem:
        raise PolicyError(f"preload: can't import {problem}; install it for {python}")
    return system.Interpreter(**fields)


def _last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2]


def _stamps(python: system.Interpreter) -> object:
    sites = [path for path in (*python.packages, python.user_site or "") if "-packages" in path]
    found = map(os.stat, filter(os.path.exists, (python.executable, *sites)))
    return [(each.st_ino, each.st_ctime_ns) for each in found]
