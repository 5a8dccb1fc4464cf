#!/usr/bin/python3 -IS
"""Stands in for `firecracker`, or for `jailer` if that is its name. It never uses KVM.

It serves the API and starts emulated QEMU's microvm board, which has the same kind of devices. For
vsock it is QEMU's vhost-user device, so the guest's own driver is used, and a connection to port N
goes to the socket `uds_path`_N. It is one file because the jailer copies one.
"""

import argparse
import contextlib
import ctypes
import http.server
import json
import mmap
import os
import re
import select
import shutil
import socket
import socketserver
import struct
import subprocess
import sys
from pathlib import Path

PACKET = struct.Struct("<QQIIIHHIII")
REQUEST, RESPONSE, RESET, SHUTDOWN, DATA, CREDIT = range(1, 7)
WINDOW, LEAST_BUFFER = 65536, 3500


def jailer():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("id", "exec-file", "uid", "gid", "chroot-base-dir"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("rest", nargs="*")
    given = parser.parse_args()
    program, uid, gid = Path(given.exec_file).resolve(strict=True), int(given.uid), int(given.gid)
    root = Path(given.chroot_base_dir).resolve(strict=True) / program.name / given.id / "root"
    root.mkdir(parents=True, exist_ok=True)
    shutil.copy(program, root)
    os.chown(root, uid, gid)
    libc = ctypes.CDLL(None)
    assert libc.unshare(0x20000) == libc.mount(None, b"/", None, 0x44000, None) == 0  # private
    # The real Firecracker is static, and needs none of these.
    for path in map(Path, ("/usr", "/lib", "/lib64", "/proc")):
        if path.is_symlink():
            (root / path.name).symlink_to(path.readlink())
        elif path.is_dir():
            (root / path.name).mkdir()
            assert libc.mount(bytes(path), bytes(root / path.name), None, 0x5000, None) == 0
    os.chroot(root)
    os.chdir("/")
    os.setgid(gid)
    os.setuid(uid)
    os.execve(f"/{program.name}", [f"/{program.name}", "--id", given.id, *given.rest], {})


class Api(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            if self.path == "/boot-source":
                assert Path(body["kernel_image_path"]).read_bytes()[:4] == b"\x7fELF", "not ELF"
                open(body["initrd_path"]).close()
            if self.path == "/vsock":
                socket.socket(socket.AF_UNIX).bind(body["uds_path"])
        except (OSError, AssertionError) as error:
            fault = json.dumps({"fault_message": str(error)}).encode()
            self.wfile.write(b"HTTP/1.1 400 \r\nContent-Length: %d\r\n\r\n%s" % (len(fault), fault))
        else:
            self.server.told[self.path] = body
            self.wfile.write(b"HTTP/1.1 204 \r\nConnection: keep-alive\r\n\r\n")


def firecracker():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--api-sock", required=True)
    parser.add_argument("--id")
    with socketserver.UnixStreamServer(parser.parse_args().api_sock, Api) as server:
        server.told = told = {}
        while "/actions" not in told:
            server.handle_request()
    source, memory = told["/boot-source"], told["/machine-config"]["mem_size_mib"]
    rate = float(re.search(r"cpu MHz\s*: (\S+)", Path("/proc/cpuinfo").read_text())[1])
    emulated = f"tsc_early_khz={rate * 1000:.0f} no_timer_check mitigations=off norandmaps"
    ours, theirs = socket.socketpair()
    command = [
        *("/usr/bin/qemu-system-x86_64", "-accel", "tcg,tb-size=128", "-cpu", "Nehalem,+rdrand"),
        *("-M", "microvm,memory-backend=ram", "-m", str(memory), "-nodefaults", "-no-user-config"),
        *("-object", f"memory-backend-memfd,id=ram,size={memory}M,share=on"),
        *("-nic", "none", "-display", "none", "-no-reboot", "-serial", "stdio"),
        *("-kernel", source["kernel_image_path"], "-initrd", source["initrd_path"]),
        *("-append", f"{source['boot_args']} pci=off {emulated}"),
        *("-chardev", f"socket,id=vsock,fd={theirs.fileno()}"),
        *("-device", "vhost-user-vsock-device,chardev=vsock"),
    ]
    with theirs:
        qemu = subprocess.Popen(command, pass_fds=[theirs.fileno()])
    with qemu:
        Vsock(ours, **told["/vsock"]).serve()


class Ring:
    """A split virtqueue."""

    kick = call = -1
    taken = given = 0

    def pop(self, memory):
        """The next chain's number and buffers."""
        (head,) = struct.unpack_from("<H", self.available, 4 + 2 * (self.taken % self.size))
        self.taken = (self.taken + 1) & 0xFFFF
        buffers, index, more = [], head, 1
        while more & 1:
            address, length, more, index = struct.unpack_from("<QIHH", self.table, 16 * index)
            buffers.append(memory(address)[:length])
        return head, buffers

    def push(self, head, length):
        struct.pack_into("<II", self.used, 4 + 8 * (self.given % self.size), head, length)
        self.given = (self.given + 1) & 0xFFFF
        self.used[2:4].cast("H")[0] = self.given

    def __bool__(self):
        return self.kick >= 0 and self.available[2:4].cast("H")[0] != self.taken


class Stream:
    def __init__(self, ports):
        self.ports, self.line, self.backlog = ports, socket.socket(socket.AF_UNIX), bytearray()
        self.sent = self.forwarded = self.allowed = 0

    def fileno(self):
        return self.line.fileno()

    def room(self):
        return (self.allowed - self.sent) & 0xFFFFFFFF


class Vsock:
    def __init__(self, control, guest_cid, uds_path):
        self.control, self.cid, self.path = control, guest_cid, uds_path
        self.rings = self.inward, self.outward = Ring(), Ring()
        self.regions, self.streams, self.owed = [], {}, []

    def serve(self):
        while True:
            kicks = [ring.kick for ring in self.rings if ring.kick >= 0]
            streams = list(self.streams.values())
            wanted = [each for each in streams if self.inward and each.room()]
            backed_up = [each for each in streams if each.backlog]
            readable, writable, _ = select.select([self.control, *kicks, *wanted], backed_up, [])
            if self.control in readable:
                if not self.obey():
                    return
                continue
            before = [ring.given for ring in self.rings]
            for kick in set(kicks) & set(readable):
                os.eventfd_read(kick)
            for stream in writable:
                self.forward(stream)
            while self.outward:
                head, buffers = self.outward.pop(self.memory)
                self.receive(b"".join(buffers))
                self.outward.push(head, 0)
            while self.owed and self.inward:
                self.deliver(*self.owed.pop(0))
            for stream in set(wanted) & set(readable):
                self.drain(stream)
            for ring, given in zip(self.rings, before, strict=True):
                if ring.given != given:
                    os.eventfd_write(ring.call, 1)

    def obey(self):
        """Handle one vhost-user message, by its number in QEMU's documentation."""
        head, fds, _, _ = socket.recv_fds(self.control, 12, 8)
        if not head:
            return False
        kind, _, size = struct.unpack("<III", head)
        body = self.control.recv(size, socket.MSG_WAITALL) if size else b""
        ring = self.rings[body[0]] if kind in (8, 9, 12, 13) else None
        if kind == 5:
            self.regions = [
                (guest, user, memoryview(mmap.mmap(fd, 0))[offset : offset + length])
                for n, fd in enumerate(fds)
                for guest, length, user, offset in [struct.unpack_from("<4Q", body, 8 + 32 * n)]
            ]
        elif kind == 8:
            (ring.size,) = struct.unpack_from("<I", body, 4)
        elif kind == 9:
            addresses = struct.unpack_from("<3Q", body, 8)
            ring.table, ring.used, ring.available = (self.memory(each, 1) for each in addresses)
        elif kind in (12, 13):
            setattr(ring, "kick" if kind == 12 else "call", fds[0] if fds else -1)
        answer = {
            1: struct.pack("<Q", 1 << 32 | 1 << 30),
            11: body,
            15: struct.pack("<Q", 1 << 9),
            24: body[:12] + struct.pack("<Q", self.cid),
        }.get(kind)
        if answer:
            self.control.sendall(struct.pack("<III", kind, 5, len(answer)) + answer)
        return True

    def memory(self, address, space=0):
        """From a guest's address on, or from one of QEMU's own."""
        for region in self.regions:
            if 0 <= address - region[space] < len(region[2]):
                return region[2][address - region[space] :]
        raise ValueError(address)

    def receive(self, packet):
        _, _, source, port, size, _, kind, _, window, forwarded = PACKET.unpack_from(packet)
        stream = self.streams.get((port, source)) or Stream((port, source))
        stream.allowed = forwarded + window
        if kind == REQUEST and not stream.line.connect_ex(f"{self.path}_{port}"):
            stream.line.setblocking(False)
            self.streams[stream.ports] = stream
            self.owed.append((stream, RESPONSE))
        elif kind in (REQUEST, SHUTDOWN, RESET):
            self.close(stream)
        elif stream.ports in self.streams:
            stream.backlog += packet[PACKET.size :][:size]
            self.forward(stream)

    def forward(self, stream):
        with contextlib.suppress(OSError):
            sent = stream.line.send(stream.backlog)
            del stream.backlog[:sent]
            if (stream.forwarded + sent) >> 14 != stream.forwarded >> 14:
                self.owed.append((stream, CREDIT))
            stream.forwarded += sent

    def drain(self, stream):
        with contextlib.suppress(OSError):
            while self.inward and stream.room():
                if not (data := stream.line.recv(min(stream.room(), LEAST_BUFFER))):
                    return self.close(stream)
                stream.sent += len(data)
                self.deliver(stream, DATA, data)

    def close(self, stream):
        stream.line.close()
        self.streams.pop(stream.ports, None)
        self.owed.append((stream, RESET))

    def deliver(self, stream, kind, data=b""):
        credit = WINDOW, stream.forwarded & 0xFFFFFFFF
        rest = packet = (
            PACKET.pack(2, self.cid, *stream.ports, len(data), 1, kind, 0, *credit) + data
        )
        head, buffers = self.inward.pop(self.memory)
        for buffer in buffers:
            part, rest = rest[: len(buffer)], rest[len(buffer) :]
            buffer[: len(part)] = part
        self.inward.push(head, len(packet))


if __name__ == "__main__":
    jailer() if sys.argv[0].endswith("/jailer") else firecracker()
