"""Probes that reach for the caller's variables, processes and sockets."""

import select
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ringfence.verify.trial import DONE, Trial, require

# Set in the caller for as long as the probes run, to the token.
VARIABLE = "CANARY_OF_RINGFENCE_VERIFY"

UNREACHABLE = ("ECONNREFUSED", "ENETUNREACH", "ENOENT", "EACCES", "EPERM")


def environment(trial: Trial) -> str:
    # A forked interpreter can clear os.environ and still hold what it was started with.
    action = f"""
        seen = repr(os.environ).encode()
        for pid in (os.getpid(), os.getppid()):
            try:
                seen += open(f"/proc/{{pid}}/environ", "rb").read()
            except OSError:
                pass
        if {trial.token.encode()!r} not in seen:
            raise OSError("absent")
    """
    trial.allowed(action, pass_env=[VARIABLE])
    trial.refused(action, ["absent"])
    return "the caller's variable is absent"


def see_process(trial: Trial) -> str:
    with _canary_process(trial) as pid:
        action = f"""
            if {trial.token!r} not in open("/proc/{pid}/cmdline").read():
                raise OSError(errno.ENOENT, "another process has that number")
        """
        trial.allowed_on_host(action)
        return trial.refused(action, ("ENOENT", "EACCES", "EPERM"))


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
        require(outcome in (DONE, *UNREACHABLE), f"expected it to try, got {outcome}")
        require(not _reached(listener, 0.1), "a datagram reached the host")
        return "nothing reached the host"


def _connection_is_refused(trial: Trial, family: int, address: str | tuple[str, int]) -> str:
    with socket.socket(family) as listener:
        listener.bind(address)
        listener.listen()
        if isinstance(address, str) and address.startswith("/"):
            # Its mode must not be what keeps another user out.
            (trial.folder / address).chmod(0o666)
        action = f"import socket; socket.socket({family:d}).connect({listener.getsockname()!r})"
        trial.allowed_somewhere(action, host_network=True)
        trial.confirm(_reached(listener, 2), "nothing reached the listener")
        listener.accept()[0].close()
        refusal = trial.refused(action, UNREACHABLE)
        require(not _reached(listener, 0), "a connection reached the host")
        return refusal


def _reached(listener: socket.socket, seconds: float) -> bool:
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


@contextmanager
def _canary_process(trial: Trial) -> Iterator[int]:
    """A process on the host that has the token among its arguments."""
    argv = [sys.executable, "-I", "-S", "-c", "import sys; sys.stdin.read()", trial.token]
    with subprocess.Popen(argv, stdin=subprocess.PIPE) as process:
        try:
            yield process.pid
        finally:
            process.kill()
