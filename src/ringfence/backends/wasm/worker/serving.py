"""A wasm worker process: it runs one job at a time, and reports the job's usage to the relay.

Only three things outlast a job: the engine, its compiled code, and an instance that is yet unused.
"""

from __future__ import annotations

import contextlib
import dataclasses
import marshal
import os
import queue
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from ringfence.backends.reports import Report
from ringfence.backends.wasm.messages import SIGABRT, SIGKILL, Plan
from ringfence.backends.wasm.runtime.engine import Engine, Job
from ringfence.backends.wasm.runtime.terms import Limits
from ringfence.backends.wasm.worker import file_jobs, programs
from ringfence.backends.wasm.worker.streams import Streams
from ringfence.backends.wasm.worker.view import View
from ringfence.guest import wire
from ringfence.platform import own_usage

if TYPE_CHECKING:
    from ringfence.plan.spec import ProcessJob, ProgramJob

_BUSY_LOOK, _IDLE_LOOK = 0.01, 0.05  # seconds between measurements
_NOTICEABLE = 0.002  # CPU seconds in one of those
_MOST_RESIDUE = 48 << 20  # bytes that a worker may have grown by, and still be kept
_STATUSES = {"trap": SIGABRT, "stack": SIGABRT, "memory": SIGKILL}
_Send = Callable[["_Job", int, bytes], None]


class _Job:
    def __init__(self, number: int, spec: ProcessJob, plan: Plan, send: _Send) -> None:
        self.number, self.spec, self.plan = number, spec, plan
        self.streams = Streams(partial(send, self))
        self.running: Job | None = None
        self.has_begun = self.is_starved = False
        self.cpu_before, self.written_before = time.process_time(), own_usage.written()


class Worker:
    def __init__(self, channel: socket.socket, engine: Engine) -> None:
        self._channel, self._engine = channel, engine
        self._sending = threading.RLock()
        self._queue: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._job: _Job | None = None
        self._busy = threading.Event()
        self._spare: tuple[Limits, Job] | None = None
        self._memory_at_start = self._memory_before = own_usage.memory()

    def serve(self) -> NoReturn:
        try:
            for work in (self._listen, self._measure):
                threading.Thread(target=self._exit_after, args=(work,), daemon=True).start()
            self._channel.sendall(wire.frame(wire.READY, os.getpid()))
            while True:
                self._run(self._queue.get())
        except Exception as error:
            self._send(
                self._job, wire.FAILED, f"{type(error).__name__}: {error}".encode(errors="replace")
            )
        finally:
            os._exit(1)

    def _exit_after(self, work: Callable[[], None]) -> None:
        """Exit when `work` ends: without the listening or measuring thread, a job has no limits."""
        try:
            work()
        finally:
            os._exit(0)

    def _send(self, job: _Job | None, kind: int, payload: bytes) -> None:
        with self._sending:
            if job and job is self._job:
                self._channel.sendall(wire.frame(kind, job.number, payload))

    def _listen(self) -> None:
        decoder = wire.Decoder(wire.MAX_SPEC)
        while data := self._channel.recv(decoder.read_size):
            for kind, number, payload in decoder.feed(data):
                if kind == wire.REPORT:
                    plan = Plan.unpack(payload)
                elif kind == wire.START:
                    self._job = _Job(number, marshal.loads(payload), plan, self._send)
                    self._queue.put(self._job)
                elif job := self._job:
                    self._obey(job, kind, payload)

    def _obey(self, job: _Job, kind: int, payload: bytes) -> None:
        if kind != wire.INTERRUPT:
            job.streams.hear(kind, payload)
        elif running := job.running:
            running.interrupt()

    def _measure(self) -> None:
        wait, told = _BUSY_LOOK, (0.0, 0)
        while self._busy.wait():
            time.sleep(wait)
            with self._sending:
                if not ((job := self._job) and job.has_begun):
                    wait = _BUSY_LOOK
                    continue
                cpu_time, memory = now = time.process_time(), self._memory()
                wait = _IDLE_LOOK
                if job.spec["kind"] != "files" and memory > (job.plan.memory or memory):
                    # The relay would end it too, but the caller may be held up.
                    job.is_starved = True
                    self._end(job, SIGKILL, is_clean=False)
                    return
                if cpu_time - told[0] >= _NOTICEABLE or memory != told[1]:
                    self._report(job)
                    wait, told = _BUSY_LOOK, now

    def _memory(self) -> int:
        return max(0, own_usage.memory() - self._memory_before)

    def _report(self, job: _Job) -> None:
        self._send(job, wire.REPORT, self._usage(job, is_clean=True))

    def _usage(self, job: _Job, *, is_clean: bool) -> bytes:
        return Report(
            cpu_time=time.process_time() - job.cpu_before,
            memory=self._memory(),
            memory_kills=job.is_starved,
            written=own_usage.written() - job.written_before,
            is_reusable=is_clean,
        ).pack()

    def _end(self, job: _Job, status: int, *, is_clean: bool) -> None:
        with self._sending:
            if self._job is job:
                last = wire.frame(wire.REPORT, job.number, self._usage(job, is_clean=is_clean))
                self._job = None
                self._busy.clear()
                self._channel.sendall(
                    last + wire.frame(wire.EXIT, job.number, wire.NUMBER.pack(status))
                )

    def _run(self, job: _Job) -> None:
        self._memory_before = own_usage.memory()
        job.cpu_before, job.written_before = time.process_time(), own_usage.written()
        job.has_begun = True
        self._busy.set()
        if job.spec["kind"] == "files":
            status = file_jobs.perform(job.spec, job.plan, job.streams) << 8
        else:
            status = self._run_program(job, job.spec)
        job.streams.hear(wire.END_INPUT, b"")
        residue = self._memory_before - self._memory_at_start
        if job.running and job.spec["kind"] != "python":
            # What the compiler took may stay. Python's end is not waited for.
            job.running.discard()
            residue = own_usage.memory() - self._memory_at_start
        self._end(job, status, is_clean=residue <= _MOST_RESIDUE)
        if job.running:
            job.running.discard()
        if job.spec["kind"] == "python" and self._spare is None:
            limits = Limits(job.plan.memory)
            self._spare = limits, self._engine.python(limits)

    def _run_program(self, job: _Job, spec: ProgramJob) -> int:
        plan, limits = job.plan, Limits(job.plan.memory)
        with contextlib.closing(View(plan.mounts, plan.cwd)) as view:
            try:
                module, launch = programs.prepare(spec, plan, view, job.streams)
            except programs.Refusal as refusal:
                self._say(job, str(refusal))
                return refusal.status << 8
            if launch.answers:
                launch = dataclasses.replace(launch, answers=partial(self._answer, job))
            if module is None:
                job.running = self._python(limits, cells=bool(spec.get("side")))
            else:
                job.running = self._engine.command(module, limits)
            # Between two looks of the monitor, one call could reserve the whole disk.
            confine = partial(own_usage.limit, plan.disk, plan.open_files, len(launch.preopens))
            outcome = job.running.run(dataclasses.replace(launch, on_start=confine))
            own_usage.limit(None, None)
        job.is_starved = outcome.ending == "memory"
        if outcome.message and not job.is_starved:
            self._say(job, outcome.message)
        return _STATUSES.get(outcome.ending, (outcome.status & 0xFF) << 8)

    def _answer(self, job: _Job, data: bytes) -> None:
        """A cell lives through a refusal of memory, but if it fails, that is the reason."""
        if job.running and job.running.take_refusal():
            with self._sending:
                job.is_starved = True
                self._report(job)
                job.is_starved = False
        job.streams.write(wire.SIDE, data)

    def _python(self, limits: Limits, *, cells: bool) -> Job:
        if cells:
            return self._engine.python(limits, cells=True)
        spare, self._spare = self._spare, None
        if spare and spare[0] == limits:
            return spare[1]
        if spare:
            spare[1].discard()
        return self._engine.python(limits)

    def _say(self, job: _Job, text: str) -> None:
        job.streams.write(wire.STDERR, f"ringfence: {text}\n".encode(errors="backslashreplace"))
