"""Works out how much of `disk` is left for files that the caller writes into a sandbox.

The monitor enforces `disk` by stopping a run. These writes belong to no run, so the file job is
given a budget instead.
"""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import AsyncIterator

from ringfence import loop, waiting
from ringfence.sandbox.session import Session

# A box asks for a disk survey at 80% of `disk`, so this share fits whenever it doesn't ask.
_UNSURVEYED_SHARE = 0.1
_CLOCK_SLACK = 0.02  # File times come from a coarser clock.
_ENTRY_COST = 4096


class _Account:
    def __init__(self) -> None:
        self.lock = waiting.Lock()  # Or each of several writers would be given all the space.
        self.unsurveyed = 0


_accounts: weakref.WeakKeyDictionary[Session, _Account] = weakref.WeakKeyDictionary()


@contextlib.asynccontextmanager
async def reserve(
    session: Session, size: int | None
) -> AsyncIterator[tuple[int | None, int | None]]:
    """The arguments of the guest's `DiskBudget`, for writing `size` bytes or an unknown amount."""
    disk = session.policy.disk
    if disk is None:
        yield None, None
        return
    with loop.lock:
        account = _accounts.setdefault(session, _Account())
    async with account.lock:
        cost = disk if size is None else size + _ENTRY_COST
        with loop.lock:
            session.require_open()
            box = session.connection.box
            if not session.monitor.runs:
                box.begin_run()  # The first one starts the count of what is written.
            due = box.survey_due(final=True)
        account.unsurveyed += cost
        if due or account.unsurveyed > _UNSURVEYED_SHARE * disk:
            account.unsurveyed = cost
            await waiting.offload(box.survey, finish=True)
        with loop.lock:
            age = session.usage().wall_time + _CLOCK_SLACK
            left = disk - session.monitor.sample.disk
        yield left, time.time_ns() - int(age * 1e9)


async def recount(session: Session) -> None:
    """Bring the monitor's figure up to date."""
    await waiting.offload(session.connection.box.survey, finish=True)
    with loop.lock:
        session.monitor.refresh()
