"""Stays outside one container: lets its guest in, finishes the wall, and ends it with the caller.

`news` leads to the caller's thread that talks to the engine, which sends a frame if it has to say
why the container ended.
"""

from __future__ import annotations

import _socket
import contextlib
import os
import select
from typing import Any, NoReturn

from ringfence.backends.wrapped.shim import STAGED, finish, first_ready, report
from ringfence.guest.descriptors import close_from
from ringfence.guest.signals import signal
from ringfence.linux import calls, passing
from ringfence.linux.mounts import Builder, Mount

_NEWS_TIME = 2.0


def main() -> NoReturn:
    close_from(3)
    _, (caller, channel, plan_file, door, news) = passing.receive(_socket.socket(fileno=0))
    plan, first = passing.read_plan(plan_file), -1
    os.chdir("/")
    try:
        trees = _map_owners(plan)
        if _awaits(door, caller, news, channel):
            line = _let_in(door)
            passing.send(line, "", [channel, plan_file])
            if _awaits(line.fileno(), caller, news, channel):
                _, (first, mounts, network) = passing.receive(line)
                handles = finish(plan, mounts, network, trees) if plan["reaches_in"] else []
                passing.send(line, " ".join(name for name, _ in handles), [fd for _, fd in handles])
                for fd in (mounts, network, *(fd for _, fd in handles)):
                    os.close(fd)
                first_ready(caller, news, first)
    except (EOFError, ConnectionError):
        pass
    except OSError as error:
        report(channel, f"{error if error.filename else error.strerror}")
    with contextlib.suppress(OSError):
        calls.pidfd_send_signal(first, signal.SIGKILL)
    _pass_news_on(caller, news, channel)
    os._exit(0)


def _map_owners(plan: dict[str, Any]) -> dict[str, int]:
    """No engine has id-mapped mounts, which a root caller's user needs for root's files."""
    steps = {step.target: step for step in map(Mount._make, plan["stage"])}
    if not steps:
        return {}
    staged = [step._replace(target=f"/{number}") for number, step in enumerate(steps.values())]
    Builder(plan["host_user"]).build_stage(staged, STAGED)
    trees = (calls.clone_tree(calls.AT_FDCWD, STAGED + step.target) for step in staged)
    return dict(zip(steps, trees))  # noqa: B905


def _awaits(fd: int, caller: int, news: int, channel: int) -> bool:
    """Whether `fd` became readable while the box was still wanted."""
    poll = select.poll()
    for each in (fd, caller, news):
        poll.register(each, select.POLLIN)
    poll.register(channel, select.POLLRDHUP)
    return [each for each, _ in poll.poll()] == [fd]


def _let_in(door: int) -> _socket.socket:
    listener = _socket.socket(fileno=door)
    try:
        return _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
    finally:
        listener.close()  # The guest comes first, and nothing after it.


def _pass_news_on(caller: int, news: int, channel: int) -> None:
    poll = select.poll()
    poll.register(news, select.POLLIN)
    poll.register(caller, select.POLLIN)
    poll.register(channel, select.POLLRDHUP)
    if news in dict(poll.poll(_NEWS_TIME * 1000)):
        with contextlib.suppress(OSError):
            os.write(channel, os.read(news, 4096))
