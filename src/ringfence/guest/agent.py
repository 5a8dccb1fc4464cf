"""The guest's loop: obeys the host's frames, starts jobs, carries their streams, reaps processes.

It has one thread and one `poll`. `wire` has the protocol, and `worker` what happens after a fork.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import resource
import select
from typing import TYPE_CHECKING, NoReturn

from ringfence.guest import deno, tree, wire, worker
from ringfence.guest.jobs import GuestJob, Ledger
from ringfence.guest.python import early_exit
from ringfence.guest.signals import signal
from ringfence.guest.streams import PortStreams, Streams, widen, write_all

if TYPE_CHECKING:
    from ringfence.plan.spec import JobSpec, ProcessJob, ProcessOptions

_END_OF_FILE_EVERY = 20  # milliseconds
_BUSY_INPUT = 1 << 17
_SAMPLE_SPEC = marshal.dumps({"kind": "argv", "argv": ["true"], "env": {}, "last": True})
_FOR_ALL = {wire.PAUSE: signal.SIGSTOP, wire.RESUME: signal.SIGCONT, wire.KILL_ALL: signal.SIGKILL}


class Agent:
    """`expected` is the kind of job for which to warm up, or "" if the first is already waiting."""

    def __init__(self, setup: worker.Setup, channel: int, expected: str) -> None:
        self._setup = setup
        self._channel = channel
        self._expected = expected
        self._jobs: dict[int, GuestJob] = {}
        self._by_fd: dict[int, GuestJob] = {}
        self._ledger = Ledger(setup.io)
        self._waiting_on_terminal: set[GuestJob] = set()
        self._tags = 0
        self._poll = select.poll()
        self._poll.register(channel, select.POLLIN)
        self._wakeups, wake = os.pipe()
        self._trouble, self._trouble_end = os.pipe()
        os.set_blocking(wake, False)
        os.set_blocking(self._trouble, False)
        self._poll.register(self._wakeups, select.POLLIN)
        if setup.observer:
            setup.observer.attach(self._poll)
        if setup.tunnel:
            setup.tunnel.attach(self._poll, self._send)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # The first job's process is made now, so that the job doesn't wait for it.
        specs, self._specs = os.pipe()
        self._spare: GuestJob | None = self._fork({}, worker.Pending(specs, expected))
        os.close(specs)

    def serve(self) -> NoReturn:
        try:
            self._loop()
        except worker.Become:
            raise
        except BaseException:
            tree.end_all()
            raise

    def _loop(self) -> NoReturn:
        decoder, observer = wire.Decoder(wire.MAX_SPEC), self._setup.observer
        if self._expected:
            self._rehearse(decoder)
        while True:
            ready = self._poll.poll(_END_OF_FILE_EVERY if self._waiting_on_terminal else None)
            for job in self._waiting_on_terminal:
                job.streams.offer_end_of_file()
            for fd, events in ready:
                if observer and fd in observer.watched:
                    known = len(observer.watched)
                    if note := observer.serve(fd, events):
                        self._send(wire.NOTE, 0, note)
                    if len(observer.watched) > known:
                        break  # It may have got the number of a pipe that `ready` still lists.
                elif fd == self._channel:
                    data = os.read(fd, decoder.read_size)
                    if not data:
                        tree.end_all()
                        os._exit(0)
                    for kind, number, payload in decoder.feed(data):
                        self._obey(kind, number, payload)
                elif fd == self._wakeups:
                    os.read(fd, 4096)
                    self._reap()
                elif owner := self._by_fd.get(fd):
                    if fd == owner.streams.input:
                        self._pass_input(owner)
                    else:
                        self._pass_output(owner, fd)
                elif self._setup.tunnel:
                    self._setup.tunnel.serve(fd)

    def _rehearse(self, decoder: wire.Decoder) -> None:
        """Take now the page faults that the first job would otherwise wait for."""
        for kind, number, payload in decoder.feed(wire.frame(wire.CREDIT, 0, _SAMPLE_SPEC)):
            self._obey(kind, number, payload)
        marshal.loads(_SAMPLE_SPEC).get("side")
        if job := self._spare:
            self._drain(job)
            early_exit.read(job.pid)
        self._reap()
        resource.getrusage(resource.RUSAGE_CHILDREN)

    def _obey(self, kind: int, number: int, payload: bytes) -> None:
        if self._setup.observer and kind in (wire.START, wire.BEGIN_REQUEST):
            self._setup.observer.forget()
        if kind == wire.START:
            self._start(number, payload)
        elif kind in _FOR_ALL:
            tree.signal_all(_FOR_ALL[kind])
        elif kind in wire.TUNNELED and self._setup.tunnel:
            self._setup.tunnel.obey(kind, number, payload)
        elif kind == wire.REPORT:
            self._report(payload)
        elif kind == wire.KILL_LARGEST:
            tree.kill(tree.largest())
        elif (job := self._jobs.get(number)) is None:
            if kind == wire.KILL:
                self._ledger.kill_remains(number)
        elif kind == wire.CREDIT:
            job.credit += wire.NUMBER.unpack(payload)[0]
            self._watch_output(job)
        elif kind == wire.INPUT and job.streams.input >= 0:
            if len(payload) > _BUSY_INPUT:
                widen(job.streams.input)
            job.streams.inbox.append(memoryview(payload))
            self._pass_input(job)
        elif kind == wire.END_INPUT and job.streams.input >= 0:
            job.streams.end_input()
            self._pass_input(job)
        elif kind == wire.SIGNAL:
            self._signal(job, wire.NUMBER.unpack(payload)[0])
        elif kind == wire.KILL:
            self._kill(job)
        elif kind == wire.RESIZE:
            job.streams.resize(*wire.SIZE.unpack(payload))
        elif kind == wire.BEGIN_REQUEST:
            job.request_began = max(tree.table.last_pid(), job.pid)
            if job.streams.reset_terminal():
                self._waiting_on_terminal.add(job)
        elif kind == wire.INTERRUPT and job.streams.terminal >= 0:
            # The shell first, or it takes its command's death for a failure and goes on, or exits.
            os.kill(job.pid, signal.SIGINT)
            in_front = job.streams.foreground() in (0, job.pid)
            self._signal(job, signal.SIGINT if in_front else wire.NUMBER.unpack(payload)[0])
        elif kind == wire.INTERRUPT:
            # With no job control, the process group also holds what earlier requests started.
            tree.interrupt(job.tag, job.pid, job.request_began)
        elif kind == wire.KILL_REQUEST:
            tree.kill(job.tag, job.pid, job.request_began)
        elif kind == wire.MEASURE:
            self._report(b"")
            self._send(wire.MEASURED, number, self._ledger.measure(job))

    def _report(self, request: bytes) -> None:
        if self._setup.tunnel:
            self._setup.tunnel.drain()
        if self._setup.reporter:
            self._send(wire.REPORT, 0, self._setup.reporter(request))

    def _start(self, number: int, payload: bytes) -> None:
        spec: JobSpec = marshal.loads(payload)
        if spec["kind"] == "dial":
            return self._dial(number, spec["port"])
        job, self._spare = self._spare, None
        is_apart = self._setup.seeds_apart and worker.is_seed(spec)
        has_side = spec.get("side") or spec.get("notes")
        if job and (has_side or spec.get("terminal") is not None or is_apart):
            os.kill(job.pid, signal.SIGKILL)
            os.waitpid(job.pid, 0)
            self._close_all(job)
            os.close(self._specs)
            job = None
        if job:
            with contextlib.suppress(BrokenPipeError):
                write_all(self._specs, payload)
            os.close(self._specs)
        else:
            alone = tree.table.is_empty()
            before = {} if alone else self._ledger.cpu()
            try:
                job = self._fork(spec, spec)
            except OSError as error:
                return self._send(wire.FAILED, number, str(error).encode(errors="replace"))
            job.alone, job.cpu_before = alone, before
            for other in self._jobs.values():
                other.alone = False
        job.number, job.last = number, spec.get("last", False)
        job.hurried = spec.get("hurried", False)
        job.scripts = _script_files(spec)
        self._jobs[number] = job
        if spec.get("tell_pid"):
            self._send(wire.STARTED, number, wire.NUMBER.pack(job.pid))
        if spec.get("no_input") and not spec.get("side"):
            self._close_input(job)

    def _dial(self, number: int, port: int) -> None:
        """A job with no process: its streams are a connection to a port in the sandbox."""
        try:
            job = self._jobs[number] = GuestJob(0, 0, PortStreams(port, self._setup.connect_inside))
        except OSError as error:
            return self._send(wire.FAILED, number, str(error).encode())
        job.number = number
        self._adopt_streams(job)

    def _adopt_streams(self, job: GuestJob) -> None:
        for fd in (job.streams.input, *job.streams.outputs):
            self._by_fd[fd] = job
        self._watch_output(job)

    def _fork(self, wanted: ProcessOptions, spec: ProcessJob | worker.Pending) -> GuestJob:
        streams = Streams()
        streams.open(wanted)
        self._tags += 1
        job = GuestJob(self._tags, 0, streams)
        try:
            job.pid = self._setup.fork()
        except OSError:
            streams.close_theirs()
            self._close_all(job)
            raise
        if job.pid == 0:
            worker.begin(self._setup, job.tag, streams.theirs, self._trouble_end, spec)
        tree.table.adopt(job.pid, job.tag)
        streams.close_theirs()
        self._adopt_streams(job)
        return job

    def _pass_input(self, job: GuestJob) -> None:
        streams = job.streams
        try:
            written = streams.write()
        except OSError:
            self._send(wire.INPUT_CLOSED, job.number)
            return self._close_input(job)
        if written and not streams.input_ends:
            self._send(wire.CREDIT, job.number, wire.NUMBER.pack(written))
        if streams.inbox:
            self._poll.register(streams.input, select.POLLOUT)
        elif streams.input_ends:
            self._close_input(job)
        else:
            self._unwatch(streams.input)

    def _pass_output(self, job: GuestJob, fd: int) -> None:
        if job.credit <= 0 and job.number:
            return self._watch_output(job)
        if job.streams.outputs[fd] == wire.SIDE:
            # An answer on the side channel must not overtake the output that came before it.
            answer = job.streams.read(fd)
            self._report(b"")
            if answer:  # After `exec` none comes, and the new program may read the terminal.
                self._waiting_on_terminal.discard(job)
            self._drain(job, but=fd)
            self._forward(job, fd, answer)
        else:
            self._forward(job, fd, job.streams.read(fd))
            if job.hurried and not job.streams.outputs:
                self._finish_early(job)

    def _finish_early(self, job: GuestJob) -> None:
        """Report a success that `early_exit` has noted, before the kernel has freed the process."""
        # With other processes, there is more to end and to count first.
        if job.number and (note := early_exit.read(job.pid)) and tree.table.last_pid() == job.pid:
            tree.signal_all(signal.SIGKILL)
            self._ledger.reaped_cpu[job.tag], job.peak = note
            self._finish(job, 0)

    def _forward(self, job: GuestJob, fd: int, data: bytes | None) -> None:
        if data == b"":
            if not job.pid:
                self._send(wire.STDOUT, job.number)
            self._close_output(job, fd)
        elif data and job.number:
            # With no number, it comes from a child that outlived its job, and is dropped.
            job.credit -= len(data)
            self._send(job.streams.outputs[fd], job.number, data)

    def _drain(self, job: GuestJob, but: int = -1) -> None:
        """Send what the job's pipes hold now, without chasing a child that keeps writing."""
        for fd in [fd for fd in job.streams.outputs if fd != but]:
            left = wire.MAX_REPLY
            while left > 0:
                data = job.streams.read(fd)
                self._forward(job, fd, data)
                if not data:
                    break
                left -= len(data)

    def _watch_output(self, job: GuestJob) -> None:
        for fd in job.streams.outputs:
            if job.credit > 0 or not job.number:
                self._poll.register(fd, select.POLLIN)
            else:
                self._unwatch(fd)

    def _signal(self, job: GuestJob, number: int) -> None:
        """Signal the job's foreground process group, as a terminal would."""
        with contextlib.suppress(OSError):
            try:
                os.killpg(job.streams.foreground() or job.pid, number)
            except ProcessLookupError:  # it has yet to start its session
                os.kill(job.pid, number)

    def _kill(self, job: GuestJob) -> None:
        if not job.pid:
            self._close_all(job)
            del self._jobs[job.number]
            return self._send(wire.EXIT, job.number, bytes(wire.ENDING.size))
        job.killed = True
        if job.alone or job.last:
            tree.signal_all(signal.SIGKILL)
        else:
            os.kill(job.pid, signal.SIGKILL)  # in case it has yet to take its tag
            tree.kill(job.tag)

    def _reap(self) -> None:
        ended: list[tuple[GuestJob, int]] = []
        ending, pid = False, 0
        while True:
            # Where pids are shared, an orphan may have come to light only now.
            if ending and (os.getpid() != 1 or ended[-1][0].pid == pid):
                tree.signal_all(signal.SIGKILL)
            try:
                found = tree.table.reap(0 if ending else os.WNOHANG)
            except ChildProcessError:
                break
            if found is None:
                break
            pid, tag, status, cpu_time, peak = found
            job = next((job for job in self._jobs.values() if job.pid == pid), None)
            tag = job.tag if job else tag
            self._ledger.reaped_cpu[tag] = self._ledger.reaped_cpu.get(tag, 0.0) + cpu_time
            if job:
                job.peak = peak
                ended.append((job, status))
                if job.last or (job.killed and job.alone):
                    ending = True
            elif self._spare and self._spare.pid == pid:
                self._send(wire.FAILED, 0, self._read_trouble() or b"its first process died")
                os._exit(1)
        for job, status in ended:
            self._finish(job, status)

    def _finish(self, job: GuestJob, status: int) -> None:
        self._drain(job)
        self._report(b"")
        if status == worker.SETUP_FAILED << 8 and (trouble := self._read_trouble()):
            self._send(wire.FAILED, job.number, trouble)
        else:
            self._send(wire.EXIT, job.number, self._ledger.ending(job, status))
        del self._jobs[job.number]
        self._waiting_on_terminal.discard(job)
        job.streams.release_terminal()
        number, job.number = job.number, 0
        if job.last:
            return self._close_all(job)
        self._close_input(job)
        self._watch_output(job)
        self._ledger.retire(number, job.tag)
        for name in job.scripts:
            with contextlib.suppress(OSError):
                os.unlink(f"{self._setup.scripts}/{name}")

    def _read_trouble(self) -> bytes:
        try:
            return os.read(self._trouble, 4096)
        except BlockingIOError:
            return b""

    def _close_all(self, job: GuestJob) -> None:
        self._close_input(job)
        for fd in list(job.streams.outputs):
            self._close_output(job, fd)

    def _close_input(self, job: GuestJob) -> None:
        if job.streams.input >= 0:
            job.streams.shut_input()
            self._close(job.streams.input)
            job.streams.input = -1
            job.streams.inbox.clear()

    def _close_output(self, job: GuestJob, fd: int) -> None:
        del job.streams.outputs[fd]
        if fd == job.streams.terminal:
            job.streams.terminal = -1
        self._close(fd)

    def _close(self, fd: int) -> None:
        self._unwatch(fd)
        self._by_fd.pop(fd, None)
        os.close(fd)

    def _unwatch(self, fd: int) -> None:
        try:  # noqa: SIM105
            self._poll.unregister(fd)
        except KeyError:
            pass

    def _send(self, kind: int, number: int, payload: bytes = b"") -> None:
        write_all(self._channel, wire.frame(kind, number, payload))


def _script_files(spec: ProcessJob) -> list[str]:
    """The names that a job may leave in `Setup.scripts`."""
    if spec["kind"] == "deno":
        return [spec["name"] + end for end in deno.FILES]
    if spec["kind"] == "shell" or spec["kind"] == "python":
        return [spec["name"]]
    return []
