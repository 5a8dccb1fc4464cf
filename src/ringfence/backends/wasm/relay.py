"""A wasm box's guest: a thread of the caller's that gives each job a worker, and relays frames.

With a process to itself, any job can be measured and ended, even asleep or while it is compiled.
The workers run the sandbox's code only inside wasmtime, so their usage reports can be believed.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import selectors
import socket
import threading
from collections.abc import Callable, Iterator

from ringfence.backends import reports
from ringfence.backends.box import Sample
from ringfence.backends.wasm.messages import SIGKILL, Plan
from ringfence.backends.wasm.workers import Worker, WorkerPool
from ringfence.errors import RingfenceError
from ringfence.guest import wire
from ringfence.platform import NO_SIGNAL
from ringfence.platform.portable import signal_name

_HARMLESS = ("CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "WINCH")
_END_TIME = 15.0
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # with no descriptor


class _Job:
    def __init__(self, number: int, worker: Worker, is_program: bool) -> None:
        self.number, self.worker = number, worker
        self.is_program = is_program  # A file operation is outside the limits.
        self.cpu_time = 0.0
        self.memory = self.peak_memory = self.written = 0
        self.is_reusable = True
        self.killed_by = 0
        self.cpu_before = 0.0


class Relay:
    def __init__(
        self,
        channel: socket.socket,
        plan: Plan,
        pool: WorkerPool,
        ask_tool: Callable[[bytes], bytes],
    ) -> None:
        self.sample = Sample()
        self._channel, self._pool, self._ask_tool = channel, pool, ask_tool
        self._memory = plan.memory
        self._plan = wire.frame(wire.REPORT, 0, plan.pack())
        self._jobs: dict[int, _Job] = {}
        self._selector: selectors.BaseSelector = _Selector()
        self._decoder = wire.Decoder(wire.MAX_SPEC)
        self._guard = threading.Lock()  # A late answer from a tool must not reach the next job.
        self._cpu_time = 0.0
        self._memory_kills = self._written = 0
        self._thread = threading.Thread(target=self._serve, name="ringfence-wasm", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        self._thread.join(_END_TIME)

    def forget(self) -> None:
        self._channel.close()

    def nameless_files(self) -> Iterator[os.stat_result]:
        for job in list(self._jobs.values()):
            yield from job.worker.nameless_files()

    def _serve(self) -> None:
        try:
            self._pool.warm()
            self._send(wire.READY)
            self._selector.register(self._channel, selectors.EVENT_READ)
            while True:
                for key, _ in self._selector.select():
                    job: _Job | None = key.data
                    if job is None:
                        self._hear_host()
                    elif job.number in self._jobs:
                        self._hear_worker(job)
        except EOFError:
            pass
        except (RingfenceError, OSError, RuntimeError, wire.ProtocolError) as error:
            with contextlib.suppress(OSError):
                self._send(wire.FAILED, 0, str(error).encode(errors="replace"))
        finally:
            with self._guard:
                jobs, self._jobs = list(self._jobs.values()), {}
            for job in jobs:
                job.worker.kill()
            for job in jobs:
                job.worker.close()
            self._channel.close()

    def _send(self, kind: int, number: int = 0, payload: bytes = b"") -> None:
        self._channel.sendall(wire.frame(kind, number, payload), NO_SIGNAL)

    def _hear_host(self) -> None:
        if not (data := self._channel.recv(self._decoder.read_size)):
            raise EOFError
        for kind, number, payload in self._decoder.feed(data):
            if kind == wire.START:
                self._start(number, payload)
            elif kind in (wire.KILL_ALL, wire.KILL_LARGEST):
                for each in self._programs()[-1 if kind == wire.KILL_LARGEST else 0 :]:
                    self._kill(each)
            elif job := self._jobs.get(number):
                self._obey(job, kind, payload)

    def _obey(self, job: _Job, kind: int, payload: bytes) -> None:
        if kind == wire.KILL:
            self._kill(job)
        elif kind == wire.MEASURE:
            self._send(wire.MEASURED, job.number, self._ending(job, 0))
        elif kind != wire.SIGNAL:
            job.worker.send(wire.frame(kind, job.number, payload))
        elif _is_fatal(signal := wire.NUMBER.unpack(payload)[0]):
            self._kill(job, signal)

    def _start(self, number: int, spec: bytes) -> None:
        try:
            worker = self._pool.take()
        except (RingfenceError, OSError) as error:
            return self._send(wire.FAILED, number, str(error).encode(errors="replace"))
        job = self._jobs[number] = _Job(number, worker, marshal.loads(spec)["kind"] != "files")
        job.cpu_before = self._cpu_time
        self._selector.register(worker.channel, selectors.EVENT_READ, job)
        worker.send(self._plan + wire.frame(wire.START, number, spec))
        self._count()

    def _kill(self, job: _Job, signal: int = SIGKILL) -> None:
        job.killed_by = job.killed_by or signal
        job.worker.kill()

    def _hear_worker(self, job: _Job) -> None:
        frames = job.worker.receive()
        if frames is None:
            job.is_reusable = False
            return self._finish(job, job.killed_by or SIGKILL)
        for kind, _, payload in frames:
            if kind == wire.REPORT:
                self._note(job, payload)
            elif kind == wire.EXIT:
                self._finish(job, job.killed_by or wire.NUMBER.unpack(payload)[0])
            elif kind == wire.FAILED:
                job.is_reusable = False
                return self._finish(job, 0, payload)
            elif kind == wire.CONNECT:
                threading.Thread(target=self._call, args=(job, payload), daemon=True).start()
            else:
                self._send(kind, job.number, payload)

    def _note(self, job: _Job, report: bytes) -> None:
        heard = reports.parse(report)
        cpu_time, memory, is_starved = heard.cpu_time, heard.memory, bool(heard.memory_kills)
        job.written, job.is_reusable = heard.written, heard.is_reusable
        if not job.is_program:
            return
        self._cpu_time += max(0.0, cpu_time - job.cpu_time)
        job.cpu_time = max(cpu_time, job.cpu_time)
        job.memory, job.peak_memory = memory, max(memory, job.peak_memory)
        self._memory_kills += is_starved
        # Wasmtime holds each job to the limit, but not their sum, nor what it needs to compile.
        living = [each for each in self._programs() if not each.killed_by]
        is_over = self._memory and sum(each.memory for each in living) > self._memory
        if is_over and not is_starved:
            self._memory_kills += 1
            self._kill(max(living, key=lambda each: each.memory))
        self._count()

    def _call(self, job: _Job, request: bytes) -> None:
        answer = self._ask_tool(request)
        with self._guard:
            if self._jobs.get(job.number) is job:
                job.worker.send(wire.frame(wire.CARRY, job.number, answer))

    def _finish(self, job: _Job, status: int, problem: bytes = b"") -> None:
        with self._guard:
            del self._jobs[job.number]
        self._selector.unregister(job.worker.channel)
        self._written += job.written
        self._count()
        if job.is_reusable and not job.killed_by:
            self._pool.give(job.worker)
        else:
            job.worker.close()
        if problem:
            self._send(wire.FAILED, job.number, problem)
        else:
            self._send(wire.EXIT, job.number, self._ending(job, status))

    def _ending(self, job: _Job, status: int) -> bytes:
        others = max(0.0, self._cpu_time - job.cpu_before - job.cpu_time)
        return wire.ENDING.pack(status, job.cpu_time, others, job.peak_memory, self._written, 0, 0)

    def _programs(self) -> list[_Job]:
        return [job for job in self._jobs.values() if job.is_program]

    def _count(self) -> None:
        programs = self._programs()
        memory = sum(job.memory for job in programs)
        self.sample = Sample(self._cpu_time, memory, 0, self._memory_kills, len(programs))


def _is_fatal(signal: int) -> bool:
    """WASI has no signals, so no program can handle one."""
    return signal > 0 and signal_name(signal).removeprefix("SIG") not in _HARMLESS
