"""Finds out whether a back end works on this host, by having it build an empty box."""

import errno
import os
import sys
import time

from ringfence.backends.base import Backend, Box
from ringfence.errors import SandboxError, Unavailable
from ringfence.guest import wire
from ringfence.policy import Policy

START_TIME = 60.0
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT)
_NO_LIMIT = 2**31 - 1


def attempt(backend: Backend, like: Policy) -> str:
    """Why the host refuses `backend`, or "" if it doesn't. A shortage raises `SandboxError`.

    Of `like`, only what a host's permission depends on is used: the interpreter and the user.
    So no path of the user's, and nothing that a sandbox wrote, has a say.
    """
    policy = Policy(backend=backend.name)
    if like.python:
        policy = policy.replace(python=like.python)
    if not like.non_root:
        policy = policy.replace(non_root=False, processes=None)
    try:
        box = backend.prepare(policy).start("")
        try:
            problem = _await_wall(box)
        finally:
            box.release()
    except TimeoutError:
        raise SandboxError(f"{backend.name} did not start in time; try again") from None
    except (Unavailable, SandboxError, OSError, wire.ProtocolError) as error:
        problem = str(error)
    raise_if_shortage(backend, problem)
    return problem


def raise_if_shortage(backend: Backend, problem: str) -> None:
    """Problems cross from other processes and programs as text, so that is what tells."""
    for number in _SHORTAGES:
        if os.strerror(number) in problem:
            if number == errno.ENOSPC and "unshare" in problem and not _namespaces_are_rationed():
                continue
            raise SandboxError(
                f"{backend.name} could not start: the host is short of something "
                f"({problem.partition('; ')[0]}); try again"
            )


def _namespaces_are_rationed() -> bool:
    """ENOSPC means both "used up" and "off", here or in a namespace above that we can't see."""
    if sys.platform != "linux":
        return False
    from ringfence.backends.advice import namespace_limits

    limits = namespace_limits().values()
    return 0 < min(limits, default=0) < _NO_LIMIT


def _await_wall(box: Box) -> str:
    decoder, deadline = wire.Decoder(wire.MAX_REPLY), time.monotonic() + START_TIME
    while (left := deadline - time.monotonic()) > 0:
        box.channel.settimeout(left)
        # With no room for them, the kernel closes the descriptors that come with READY.
        if not (data := box.channel.recv(4096)):
            return _failure(box.last_words() or b"its first process died")
        for kind, _, payload in decoder.feed(data):
            if kind == wire.READY:
                return ""
            if kind == wire.FAILED:
                return _failure(payload)
    raise TimeoutError


def _failure(said: bytes) -> str:
    return f"could not build the sandbox: {said[-1000:].decode(errors='replace').strip()}"
