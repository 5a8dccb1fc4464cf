"""Probes that exhaust a resource. Each program is bounded by itself, in case the limit isn't."""

import signal

from ringfence.verify.trial import Trial, Untested, describe, require


def wall_time(trial: Trial) -> str:
    code = "import time; time.sleep(0.8)"
    trial.control(code, timeout=20)
    return trial.stopped(code, "timeout", timeout=0.2).message


def cpu_time(trial: Trial) -> str:
    code = """
        import time
        while time.process_time() < 0.7:
            sum(range(10_000))
    """
    trial.control(code, cpu_time=20)
    return trial.stopped(code, "cpu", cpu_time=0.1).message


def cpu_share(trial: Trial) -> str:
    code = """
        import time
        start, used = time.monotonic(), time.process_time()
        while time.monotonic() < start + 0.8:
            pass
        print((time.process_time() - used) / (time.monotonic() - start))
    """
    free = float(trial.control(code).stdout)
    if free < 0.3:
        raise Untested(f"the host is too busy: the control got only {free:.0%} of a core")
    share = _figure(trial, code, cpus=0.1)
    require(share < 0.22, f"used {share:.0%} of a core where 10% was allowed")
    return f"used {share:.0%} of a core, against {free:.0%} with no limit"


def memory(trial: Trial) -> str:
    # The pause gives a monitor, which samples, its chance to see the peak.
    code = "import time; held = b'x' * (128 << 20); time.sleep(0.5)"
    trial.control(code, memory="256MiB")
    return trial.stopped(code, "memory", memory="64MiB").message


def disk(trial: Trial) -> str:
    # Many files, so that a limit on the size of each one doesn't pass for a limit on all.
    code = """
        import time
        for number in range(16):
            with open(f"fill{number}", "wb") as file:
                file.write(b"x" * (1 << 20))
        time.sleep(0.3)
    """
    trial.control(code, disk="64MiB")
    return trial.stopped(code, "disk", disk="4MiB").message


def disk_rate(trial: Trial) -> str:
    code = f"""
        import os, time
        start = time.monotonic()
        with open({str(trial.folder / "fill")!r}, "wb", buffering=0) as file:
            for _ in range(16):
                file.write(b"x" * (512 << 10))
                os.fsync(file.fileno())
        print(time.monotonic() - start)
    """
    free = float(trial.control(code, write=[trial.folder]).stdout)
    if free > 0.5:
        raise Untested(f"the disk is too slow: the control took {free:.1f} s for 8 MiB")
    # By the run's time, and not the program's own: its last burst is paid for after it ends.
    limited = trial.run(code, write=[trial.folder], disk_rate="4MiB")
    require(limited.ok, f"the program failed: {describe(limited)}")
    took = limited.usage.wall_time
    require(took > 0.9, f"wrote 8 MiB in {took:.2f} s where 4 MiB a second was allowed")
    return f"8 MiB took {took:.1f} s, against {free:.2f} s with no limit"


def processes(trial: Trial) -> str:
    code = """
        import os, time
        for _ in range(16):
            if os.fork() == 0:
                time.sleep(0.3)
                os._exit(0)
        for _ in range(16):
            os.wait()
    """
    trial.control(code, processes=32)
    return trial.stopped(code, "processes", processes=8).message


def fork_bomb(trial: Trial) -> str:
    # Doubles six times. It retries a refused fork, so only the sandbox can end it early.
    code = """
        import contextlib, os, time
        end, doublings = time.monotonic() + 5, 0
        while doublings < 6 and time.monotonic() < end:
            try:
                os.fork()
                doublings += 1
            except BlockingIOError:
                time.sleep(0.001)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        time.sleep(0.05)
        os._exit(0)
    """
    trial.control(code, processes=128, memory="1GiB")
    took = trial.stopped(code, "processes", processes=8, memory="1GiB").usage.wall_time
    # It ends by itself after 5 s. The rest is for a busy or emulated host.
    require(took < 4.5, f"the bomb ran for {took:.1f} s")
    return f"ended after {took:.2f} s"


def open_files(trial: Trial) -> str:
    action = "held = [os.open(os.devnull, os.O_RDONLY) for _ in range(128)]"
    trial.allowed(action, open_files=256)
    return trial.refused(action, ["EMFILE"], open_files=64)


def stack(trial: Trial) -> str:
    # Touching the stack far down grows it as deep recursion would, in any version of Python.
    code = """
        import ctypes, resource, sys
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if sys.platform == "darwin":
            libc = ctypes.CDLL(None)
            libc.pthread_self.restype = libc.pthread_get_stackaddr_np.restype = ctypes.c_void_p
            top = libc.pthread_get_stackaddr_np(ctypes.c_void_p(libc.pthread_self()))
        else:
            span = next(line for line in open("/proc/self/maps") if "[stack]" in line).split()[0]
            top = int(span.split("-")[1], 16)
        ctypes.string_at(top - (4 << 20), 1)
    """
    trial.control(code, stack="8MiB")
    result = trial.stopped(code, "signaled", stack="1MiB")
    faults = (signal.SIGSEGV, signal.SIGBUS)
    require(result.signal in faults, f"expected a memory fault, got {describe(result)}")
    return "ended by a memory fault"


def output(trial: Trial) -> str:
    code = "print('x' * (512 << 10))"
    trial.control(code, output="1MiB")
    result = trial.stopped(code, "output", output="16KiB")
    require(len(result.stdout_bytes) <= 16 << 10, f"kept {len(result.stdout_bytes)} bytes")
    return result.message


def _figure(trial: Trial, code: str, **fields: object) -> float:
    """What a program measured of itself under a limit that slows it but must not stop it."""
    result = trial.run(code, **fields)
    require(result.ok, f"expected it to be slowed, got {describe(result)}")
    if result.backend == "gvisor":  # Its clock of CPU time runs on while the host holds it back.
        return result.usage.cpu_time / result.usage.wall_time
    return float(result.stdout)
