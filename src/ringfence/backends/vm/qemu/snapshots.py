"""Boots a machine once, and saves it while its init waits for a plan. It runs in the caller.

The snapshot holds nothing of any policy or sandbox, so every box of that size can start from it.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from ringfence.backends import launching
from ringfence.backends.box import marshalled
from ringfence.backends.vm import monitor, store
from ringfence.backends.vm.qemu.machine import EXTRA, Machine
from ringfence.errors import PolicyError, SandboxError, Unavailable
from ringfence.extras import install_command
from ringfence.guest import wire
from ringfence.linux import calls, passing
from ringfence.plan.system import Identity

SETTING = "RINGFENCE_VM_SNAPSHOTS"
BOOT_TIME = 180.0
_KIND = "snapshots"


def are_wanted() -> bool:
    if (wanted := os.environ.get(SETTING) or "on") not in ("on", "off"):
        raise PolicyError(f"{SETTING}: {wanted!r} is not known; set it to on or off")
    if wanted == "on" and not (
        importlib.util.find_spec("qemu") and importlib.util.find_spec("qemu.qmp")
    ):
        raise Unavailable(f"backend: qemu.qmp is not installed; run: {install_command('vm')}")
    return wanted == "on"


def find(machine: Machine, boot_folder: str) -> str | None:
    folder = store.find(_KIND, machine.key(boot_folder))
    return folder and f"{folder}/state"


def obtain(machine: Machine, boot_folder: str, user: Identity) -> str:
    """The snapshot's file. Making it takes a whole boot."""

    def fill(folder: str) -> None:
        with _started(machine, boot_folder, user) as (channel, control):
            _await_guest(channel)
            # The calling thread may have an event loop of its own. Unlike `loop.ThreadPool`, an
            # executor joins its thread, which must be done with `file` before that is closed.
            with open(f"{folder}/state", "wb") as file, ThreadPoolExecutor(1) as aside:
                saving = asyncio.wait_for(_save(control, file.fileno()), BOOT_TIME)
                aside.submit(asyncio.run, saving).result()
                os.fsync(file.fileno())

    try:
        return f"{store.obtain(_KIND, machine.key(boot_folder), fill)}/state"
    except TimeoutError:
        raise SandboxError(f"the virtual machine did not boot in {BOOT_TIME:.0f} s") from None


@contextlib.contextmanager
def _started(
    machine: Machine, boot_folder: str, user: Identity
) -> Iterator[tuple[socket.socket, socket.socket]]:
    """The channel and QMP of a machine that is confined as any other, and has an empty view."""
    command = machine.command(boot_folder, None)
    command.argv.extend(["-chardev", f"socket,id=qmp,fd={EXTRA}", "-mon", "qmp,mode=control"])
    plan = monitor.confinement(command, user)
    plan["passed"] = 1
    with contextlib.ExitStack() as ours:
        with contextlib.ExitStack() as given:
            pairs = [socket.socketpair(), socket.socketpair()]
            pairs.append(socket.socketpair(type=socket.SOCK_SEQPACKET))
            channel, control, line = (ours.enter_context(end) for end, _ in pairs)
            theirs = [given.enter_context(end).fileno() for _, end in pairs]
            given.callback(os.close, caller := calls.pidfd_open(os.getpid()))
            file = given.enter_context(tempfile.TemporaryFile(buffering=0))
            file.write(marshalled(plan))
            passing.send(line, "", [caller, theirs[0], file.fileno(), theirs[1]])
            argv = launching.command(monitor.SUPERVISOR)
            supervisor = subprocess.Popen(argv, stdin=theirs[2], env={}, start_new_session=True)
        ours.callback(supervisor.wait)
        ours.callback(supervisor.terminate)
        yield channel, control


def _await_guest(channel: socket.socket) -> None:
    decoder, deadline = wire.Decoder(wire.MAX_REPLY), time.monotonic() + BOOT_TIME
    said = b"it said nothing"
    while True:
        channel.settimeout(max(0.001, deadline - time.monotonic()))
        frames = list(decoder.feed(data := channel.recv(4096)))
        if frames and frames[0][0] == wire.NOTE:
            return
        if frames or not data:
            problem = (frames[0][2] if frames else said).decode(errors="replace")
            raise Unavailable(f"backend: qemu could not boot: {problem}; see `ringfence doctor`")


async def _save(control: socket.socket, file: int) -> None:
    from qemu.qmp import QMPClient, QMPError

    client = QMPClient()
    try:
        await client.connect(control)
        client.send_fd_scm(file)
        await client.execute("getfd", {"fdname": "state"})
        await client.execute("migrate-set-parameters", {"max-bandwidth": 1 << 40})
        # It is saved as running, so that a clone needs no QMP to go on.
        await client.execute("migrate", {"uri": "fd:state"})
        while True:
            progress = cast(dict[str, Any], await client.execute("query-migrate"))
            if progress["status"] == "completed":
                return
            if progress["status"] == "failed":
                raise QMPError(progress.get("error-desc", "it failed"))
            await asyncio.sleep(0.02)
    except QMPError as error:
        raise SandboxError(f"could not save the virtual machine: {error}") from None
    finally:
        with contextlib.suppress(Exception):
            await client.disconnect()
