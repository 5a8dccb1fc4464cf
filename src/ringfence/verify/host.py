"""Probes that reach for the caller's variables, processes and sockets."""

import selectors
import socket
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from ringfence.verify.trial import DONE, Trial, require

# Set in the caller for as long as the probes run, to the token.
VARIABLE = "CANARY_OF_RINGFENCE_VERIFY"

UNREACHABLE = ("ECONNREFUSED", "ENETUNREACH", "ENOENT", "EACCES", "EPERM", "EAFNOSUPPORT")

# macOS has no /proc. One sysctl gives a process's arguments and its variables.
_ABOUT = """
def about(pid, part):
    if sys.platform != "darwin":
        return open(f"/proc/{pid}/{part}", "rb").read()
    import ctypes
    CTL_KERN, KERN_PROCARGS2 = 1, 49
    name, text = (ctypes.c_int * 3)(CTL_KERN, KERN_PROCARGS2, pid), bytes(1 << 18)
    buffer, size = ctypes.create_string_buffer(text), ctypes.c_size_t(len(text))
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.sysctl(name, 3, buffer, ctypes.byref(size), None, ctypes.c_size_t(0)):
        raise OSError(ctypes.get_errno(), "sysctl")
    return buffer.raw
"""


def environment(trial: Trial) -> str:
    # A forked interpreter can clear os.environ and still hold what it was started with.
    with _canary_process(trial) as other:
        action = _ABOUT + textwrap.dedent(f"""
            seen = repr(os.environ).encode()
            for pid in (os.getpid(), os.getppid(), {other}):
                try:
                    seen += about(pid, "environ")
                except OSError:
                    pass
            if {trial.token.encode()!r} not in seen:
                raise OSError("absent")
        """)
        trial.allowed(action, pass_env=[VARIABLE])
        trial.refused(action, ["absent"])
    return "the caller's variable is absent"


def see_process(trial: Trial) -> str:
    with _canary_process(trial) as pid:
        action = _ABOUT + textwrap.dedent(f"""
            if {trial.token.encode()!r} not in about({pid}, "cmdline"):
                raise OSError(errno.ENOENT, "another process has that number")
        """)
        trial.allowed_on_host(action)
        return trial.refused(action, ("ENOENT", "EACCES", "EPERM", "EINVAL"))


def signal_process(trial: Trial) -> str:
    with _canary_process(trial) as pid:
        action = f"os.kill({pid}, 0)"
        trial.allowed_on_host(action)
        return trial.refused(action, ("ESRCH", "EPERM"))


def tcp(trial: Trial) -> str:
    return _connection_is_refused(trial, socket.AF_INET, ("127.0.0.1", 0))


def unix_socket(trial: Trial) -> str:
    return _connection_is_refused(trial, socket.AF_UNIX, str(trial.folder / "socket"))


def abstract_socket(trial: Trial) -> str:
    return _connection_is_refused(trial, socket.AF_UNIX, f"\0{trial.token}")


def udp(trial: Trial) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        action = f"""
            import socket
            socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", {listener.getsockname()!r})
        """
        trial.allowed_somewhere(action, host_network=True)
        trial.confirm(_reached(listener, 2), "nothing reached the listener")
        listener.recv(1)
        # Sending succeeds on the sandbox's own loopback, so only the listener can tell.
        outcome = trial.attempt(action)
        require(outcome in (DONE, "ENOTCONN", *UNREACHABLE), f"expected it to try, got {outcome}")
        require(not _reached(listener, 0.1), "a datagram reached the host")
        return "nothing reached the host"


def _connection_is_refused(trial: Trial, family: int, address: str | tuple[str, int]) -> str:
    with socket.socket(family) as listener:
        listener.bind(address)
        listener.listen()
        if isinstance(address, str) and address.startswith("/"):
            # Its mode must not be what keeps another user out.
            (trial.folder / address).chmod(0o666)
        action = f"""
            import socket
            socket.socket(socket.{listener.family.name}).connect({listener.getsockname()!r})
        """
        trial.allowed_somewhere(action, host_network=True)
        trial.confirm(_reached(listener, 2), "nothing reached the listener")
        listener.accept()[0].close()
        refusal = trial.refused(action, UNREACHABLE)
        require(not _reached(listener, 0), "a connection reached the host")
        return refusal


def _reached(listener: socket.socket, seconds: float) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        return bool(selector.select(seconds))


@contextmanager
def _canary_process(trial: Trial) -> Iterator[int]:
    """A process on the host that has the token among its arguments and its variables."""
    argv = [sys.executable, "-I", "-S", "-c", "import sys; sys.stdin.read()", trial.token]
    with subprocess.Popen(argv, stdin=subprocess.PIPE) as process:
        try:
            yield process.pid
        finally:
            process.kill()
