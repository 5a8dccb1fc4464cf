"""Tracks a server's sandboxes and snapshots, and changes their state within each key's quotas."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import structs

from ringfence.audit import Recorder
from ringfence.errors import RingfenceError
from ringfence.policy import format_size, format_time
from ringfence.policy.kinds import quote, suggest
from ringfence.sandbox.sandbox import AsyncSandbox
from ringfence.server.e2b import saving
from ringfence.server.e2b.instance import Instance
from ringfence.server.e2b.schemas import Network
from ringfence.server.e2b.store import Record, Store
from ringfence.server.e2b.templates import Template
from ringfence.server.http import RETRY_AFTER, HttpError
from ringfence.server.keys import Key, Keys

DEFAULT_TIMEOUT = 300
_MONITOR_INTERVAL = 5.0
_STARTS_AT_ONCE = 16  # More only makes each of them, and every other request, slower.

log = logging.getLogger("ringfence.server")


class RegisteredSandbox:
    """A sandbox from its creation to its end. `instance` is None while it is paused."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.instance: Instance | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.lock = asyncio.Lock()
        """Held while the sandbox is started, saved or ended."""

    def running(self) -> Instance:
        if self.instance is None:
            raise HttpError(409, f"the sandbox {self.record.id} is paused; connect to resume it")
        return self.instance


class Account:
    """The sandboxes and stored records of one API key."""

    def __init__(self) -> None:
        self.sandboxes: dict[str, RegisteredSandbox] = {}
        self.stored: dict[str, Record] = {}
        self.running = 0
        self.saving = asyncio.Lock()  # One at a time, so that a quota holds between two checks.

    def snapshots(self) -> Iterator[Record]:
        return (record for record in self.stored.values() if record.kind == "snapshot")

    def snapshot(self, name: str) -> Record | None:
        return next((each for each in self.snapshots() if name in (each.id, each.name)), None)


class Registry:
    def __init__(self, name: str, keys: Keys, templates: Mapping[str, Template]) -> None:
        self.name, self.keys, self.templates = name, keys, templates
        self.store = Store(name)
        self.entries: dict[str, RegisteredSandbox] = {}
        self.accounts: dict[str, Account] = defaultdict(Account)
        self.is_stopping = False
        self._starts = asyncio.Semaphore(_STARTS_AT_ONCE)
        self._tasks: set[asyncio.Task[None]] = set()
        for record in self.store.recover(log.warning):
            self.accounts[record.owner].stored[record.id] = record
            if record.kind == "sandbox":
                self._enter(record)

    def template(self, name: str) -> Template:
        if name not in self.templates:
            raise HttpError(
                404, f"no template or snapshot {quote(name)}; {suggest(name, self.templates)}"
            )
        return self.templates[name]

    def template_of(self, record: Record) -> Template:
        """The record's template, or `base` if a restart has removed that. Not for starting one."""
        return self.templates.get(record.template, self.templates["base"])

    def find(self, key: Key, sandbox_id: str) -> RegisteredSandbox:
        """The key's sandbox. Another key's gives the same 404 as one that doesn't exist."""
        if entry := self.accounts[key.name].sandboxes.get(sandbox_id):
            return entry
        raise HttpError(404, f"the sandbox {quote(sandbox_id)} was not found")

    @contextlib.asynccontextmanager
    async def holding(self, key: Key, sandbox_id: str) -> AsyncIterator[RegisteredSandbox]:
        async with self.find(key, sandbox_id).lock:
            yield self.find(key, sandbox_id)  # It may have ended meanwhile.

    async def create(
        self, key: Key, record: Record, timeout: int | None, files: Path | None
    ) -> RegisteredSandbox:
        record.id, record.token, record.created = self._new_id(), secrets.token_hex(24), time.time()
        entry = self._enter(record)
        async with entry.lock:
            try:
                await self._start(key, entry, timeout, files, "create")
            except BaseException:
                self._forget(entry)
                raise
        return entry

    async def resume(self, key: Key, entry: RegisteredSandbox, timeout: int | None) -> None:
        await self._start(key, entry, timeout, self.store.files(entry.record.id), "resume")
        self.discard(entry.record)

    def set_timeout(self, key: Key, entry: RegisteredSandbox, timeout: int) -> None:
        entry.running()
        self._check_timeout(key, entry.record, timeout, time.time() - entry.record.started)
        self._end_after(key, entry, timeout)

    def keep_alive(self, key: Key, entry: RegisteredSandbox, timeout: int | None) -> None:
        """Extend the sandbox's timeout, up to its lifetime. This never shortens it."""
        timeout = self._check_timeout(key, entry.record, timeout)
        if time.time() + timeout > entry.record.ends:
            self._end_after(key, entry, timeout)

    async def set_network(self, entry: RegisteredSandbox, network: Network) -> None:
        await entry.running().narrow(*self.template(entry.record.template).narrowing(network))
        entry.record.network = network
        self._audit("network", entry.record, **_network_details(network))

    async def pause(self, key: Key, entry: RegisteredSandbox) -> None:
        entry.running()
        await self._store_files(key, entry, entry.record)
        await self._stop(entry)
        self._audit("pause", entry.record)

    async def snapshot(self, key: Key, entry: RegisteredSandbox, name: str | None) -> Record:
        """Store the sandbox's files as a snapshot, replacing any that has the same name."""
        if name in self.templates:
            raise HttpError(400, f"{quote(name or '')} is a template's name; choose another")
        source = entry.record
        record = Record(
            kind="snapshot",
            id=self._new_id(),
            owner=source.owner,
            template=source.template,
            env=source.env,
            name=name,
            source=source.id,
            created=time.time(),
        )
        await self._store_files(key, entry, record)
        self._audit("snapshot", source, snapshot=record.id)
        return record

    def delete_snapshot(self, record: Record) -> None:
        self.discard(record)
        self._audit("delete snapshot", record)

    async def fork(
        self, key: Key, entry: RegisteredSandbox, count: int, timeout: int | None
    ) -> list[RegisteredSandbox | BaseException]:
        source, instance, scratch = entry.record, entry.running(), self._new_id()
        self._check_timeout(key, source, timeout)
        self._require_room(key)
        try:
            async with self.accounts[key.name].saving:
                await saving.save(instance, self.store.files(scratch), source.started)
            unstarted = structs.replace(source, idempotency=None, started=0.0, ends=0.0)
            copies = [structs.replace(unstarted) for _ in range(count)]
            starts = (self.create(key, copy, timeout, self.store.files(scratch)) for copy in copies)
            return await asyncio.gather(*starts, return_exceptions=True)
        finally:
            self.store.remove(scratch)

    def cut_short(self, entry: RegisteredSandbox) -> None:
        """End an instance that is being saved, so that a program slowing the save can't delay a
        kill.
        """
        if entry.instance and entry.lock.locked():
            self._spawn(entry.instance.end())

    async def kill(self, entry: RegisteredSandbox, action: str = "kill", **details: object) -> None:
        self._forget(entry)
        self.discard(entry.record)
        await self._stop(entry)
        self._audit(action, entry.record, **details)

    def discard(self, record: Record) -> None:
        if self.accounts[record.owner].stored.pop(record.id, None):
            self.store.remove(record.id)

    async def monitor(self) -> None:
        """Sample each sandbox, and drop those that broke or were paused for too long."""
        while True:
            for entry in list(self.entries.values()):
                if self._is_finished(entry):
                    self._spawn(self._reap(entry))
                elif entry.instance:
                    # One failed sample must not end the monitor.
                    with contextlib.suppress(OSError):
                        entry.instance.sample()
                await asyncio.sleep(0)
            await asyncio.sleep(_MONITOR_INTERVAL)

    async def close(self) -> None:
        """End each running sandbox as its timeout would."""
        self.is_stopping = True
        for entry in self.entries.values():
            self._spawn(self._expire(entry, "stop"))
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def _start(
        self,
        key: Key,
        entry: RegisteredSandbox,
        timeout: int | None,
        files: Path | None,
        action: str,
    ) -> None:
        record, account = entry.record, self.accounts[key.name]
        template = self.template(record.template)
        policy = template.sized(record.memory_mb, record.cpu_count)
        narrowing = template.narrowing(record.network)
        timeout = self._check_timeout(key, record, timeout)
        if record.auto_pause:
            saving.require_support(policy)
        self._require_room(key)
        instance = Instance(record.id, AsyncSandbox(policy), record.env)
        instance.box.id = record.id  # So that the audit log has one name for it.
        account.running += 1
        try:
            async with self._starts:
                await instance.box.__aenter__()
            started = time.time()
            await instance.narrow(*narrowing)
            if files:
                await saving.restore(instance.box, files)
            self._record(action, record, **_network_details(record.network))
        except BaseException:
            account.running -= 1
            await instance.end()
            raise
        entry.instance, record.started = instance, started
        self._end_after(key, entry, timeout)

    async def _stop(self, entry: RegisteredSandbox) -> None:
        instance, entry.instance = entry.instance, None
        if entry.timer:
            entry.timer.cancel()
            entry.timer = None
        if instance:
            try:
                await instance.end()
            finally:
                self.accounts[entry.record.owner].running -= 1

    async def _store_files(self, key: Key, entry: RegisteredSandbox, record: Record) -> None:
        """Store the files of `entry` under `record`, if the key's quotas allow."""
        account, instance, path = self.accounts[key.name], entry.running(), self.store.files
        async with account.saving:
            replaced = account.snapshot(record.name) if record.name else None
            others = [each.size for each in account.stored.values() if each is not replaced]
            if len(others) >= key.snapshots:
                raise _full(f"{key.snapshots} snapshots and paused sandboxes", "delete one")
            try:
                await saving.save(instance, path(record.id), entry.record.started)
                size = path(record.id).stat().st_size
                if sum(others) + size > key.storage:
                    raise _full(f"{format_size(key.storage)} of stored files", "delete some")
                now = time.time()
                await asyncio.to_thread(
                    self.store.write, structs.replace(record, size=size, ends=now)
                )
            except BaseException:
                self.store.remove(record.id)
                raise
            record.size, record.ends = size, now
            account.stored[record.id] = record
            if replaced:
                self.discard(replaced)

    def _require_room(self, key: Key) -> None:
        if self.is_stopping:
            raise HttpError(503, "the server is stopping", RETRY_AFTER)
        if self.accounts[key.name].running >= key.sandboxes:
            raise _full(f"{key.sandboxes} running sandboxes", "kill or pause one")

    def _lifetime(self, key: Key, record: Record) -> float:
        return min(key.lifetime, self.template(record.template).lifetime or math.inf)

    def _check_timeout(
        self, key: Key, record: Record, timeout: int | None, spent: float = 0.0
    ) -> int:
        lifetime = self._lifetime(key, record)
        if timeout is not None and timeout > (left := max(0, math.ceil(lifetime - spent))):
            raise HttpError(
                400,
                f"timeout: a sandbox may run for {format_time(lifetime)} without a pause; "
                f"ask for at most {left} seconds",
            )
        return DEFAULT_TIMEOUT if timeout is None else timeout

    def _end_after(self, key: Key, entry: RegisteredSandbox, timeout: int) -> None:
        record, now = entry.record, time.time()
        record.ends = min(now + timeout, record.started + self._lifetime(key, record))
        if entry.timer:
            entry.timer.cancel()
        timer: asyncio.TimerHandle = asyncio.get_running_loop().call_later(
            record.ends - now, lambda: self._spawn(self._expire(entry, "timeout", timer))
        )
        entry.timer = timer

    async def _expire(
        self, entry: RegisteredSandbox, cause: str, timer: asyncio.TimerHandle | None = None
    ) -> None:
        async with entry.lock:
            if not entry.instance or timer not in (None, entry.timer):  # The timeout was extended.
                return
            if not entry.record.auto_pause:
                return await self.kill(entry, cause)
            try:
                await self.pause(self.keys.by_name[entry.record.owner], entry)
            except (HttpError, RingfenceError, OSError) as error:
                if entry.instance and entry.instance.ended.is_set():
                    return  # A kill is waiting for the lock.
                log.warning("%s was killed, as it could not be paused: %s", entry.record.id, error)
                await self.kill(entry, cause, problem=str(error))

    def _is_finished(self, entry: RegisteredSandbox) -> bool:
        if entry.instance:
            return entry.instance.is_broken
        record = entry.record
        return record.retention is not None and 0 < record.ends < time.time() - record.retention

    async def _reap(self, entry: RegisteredSandbox) -> None:
        async with entry.lock:
            if entry.record.id in self.entries and self._is_finished(entry):
                await self.kill(entry, "broke" if entry.instance else "expire")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _new_id(self) -> str:
        return f"{self.name}-{secrets.token_hex(10)}"

    def _enter(self, record: Record) -> RegisteredSandbox:
        entry = RegisteredSandbox(record)
        self.entries[record.id] = self.accounts[record.owner].sandboxes[record.id] = entry
        return entry

    def _forget(self, entry: RegisteredSandbox) -> None:
        del self.entries[entry.record.id]
        del self.accounts[entry.record.owner].sandboxes[entry.record.id]

    def _record(self, action: str, record: Record, **details: object) -> None:
        if where := self.template_of(record).policy.audit:
            common = {"action": action, "owner": record.owner, "template": record.template}
            Recorder(where, sandbox=record.id).event("server", common | details)

    def _audit(self, action: str, record: Record, **details: object) -> None:
        """Record an action that has already happened. A failure is logged, and not raised."""
        try:
            self._record(action, record, **details)
        except RingfenceError as error:
            log.warning("%s", error)


def _network_details(network: Network) -> dict[str, object]:
    return {name: value for name, value in structs.asdict(network).items() if value is not None}


def _full(quota: str, fix: str) -> HttpError:
    return HttpError(429, f"this key may have {quota}; {fix}, or try again later", RETRY_AFTER)
