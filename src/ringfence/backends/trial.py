"""Finds out whether a back end works on this host, by having it start an empty box."""

import errno
import os
import time

from ringfence.backends.blueprint import Driver
from ringfence.backends.box import Box
from ringfence.errors import SandboxError, Unavailable
from ringfence.guest import wire
from ringfence.platform import HAS_NAMESPACES
from ringfence.policy import Policy

START_TIME = 60.0
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT)
_NO_LIMIT = 2**31 - 1


def attempt(backend: Driver, like: Policy) -> str:
    """Why the host refuses `backend`, or "" if it doesn't. A shortage raises `SandboxError`.

    Only the interpreter and the user are taken from `like`, since a host's permission can depend
    on them. No path of the user's, and nothing that a sandbox wrote, can change the answer.
    """
    policy = Policy(backend=backend.name)
    if like.python:
        policy = policy.replace(python=like.python)
    if not like.non_root:
        policy = policy.replace(non_root=False, processes=None)
    try:
        box = backend.prepare(policy).start("")
        try:
            problem = _await_ready(box)
        finally:
            box.release()
    except TimeoutError:
        raise SandboxError(f"{backend.name} did not start in time; try again") from None
    except (Unavailable, SandboxError, OSError, wire.ProtocolError) as error:
        problem = str(error)
    raise_if_shortage(backend, problem)
    return problem


def raise_if_shortage(backend: Driver, problem: str) -> None:
    """Raise `SandboxError` if `problem` names a shortage.

    Errors arrive from other processes and programs as text, so there is no errno to check.
    """
    for number in _SHORTAGES:
        if os.strerror(number) in problem:
            if number == errno.ENOSPC and "unshare" in problem and not _namespaces_are_rationed():
                continue
            raise SandboxError(
                f"{backend.name} could not start: the host is short of something "
                f"({problem.partition('; ')[0]}); try again"
            )


def _namespaces_are_rationed() -> bool:
    """Whether ENOSPC from unshare means "used up".

    It also means "switched off", in this user namespace or in an outer one that can't be read.
    """
    if not HAS_NAMESPACES:
        return False
    from ringfence.backends import host

    limits = host.namespace_limits().values()
    return 0 < min(limits, default=0) < _NO_LIMIT


def _await_ready(box: Box) -> str:
    decoder, deadline = wire.Decoder(wire.MAX_REPLY), time.monotonic() + START_TIME
    while (left := deadline - time.monotonic()) > 0:
        box.channel.settimeout(left)
        # A plain recv makes the kernel close the descriptors that come with READY.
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
