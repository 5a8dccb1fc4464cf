"""Writes a Seatbelt profile from path rules. It is pure, so it is tested on any platform.

Of Seatbelt's rules for one operation, the last that matches wins, so paths go from the shallowest
to the deepest. A rule for one operation may outrank a later one for its whole family, so the same
operations are named for every path.
"""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ringfence.paths import within

# Of two rules for one path, the later in this list wins.
SHOW = "show"  # readable, and writable if what is around it is
READ = "read"
WRITE = "write"
LOCK = "lock"  # not writable, and readable if what is around it is
HIDE = "hide"
_MODES = (SHOW, READ, WRITE, LOCK, HIDE)

_READING = "file-read* file-clone"
_WRITING = "file-write* file-link"
_RUNNING = "process-exec file-map-executable"

_SYSCTLS = (
    "kern.argmax kern.boottime kern.hostname kern.ipc.somaxconn kern.maxfiles kern.maxfilesperproc "
    "kern.maxproc kern.maxprocperuid kern.ngroups kern.osproductversion kern.osrelease kern.ostype "
    "kern.osvariant_status kern.osversion kern.secure_kernel kern.sysv.semmns kern.usrstack64 "
    "kern.version security.mac.lockdown_mode_state sysctl.proc_cputype sysctl.proc_native "
    "sysctl.proc_translated vm.loadavg"
)
_NETWORK_SERVICES = (
    "com.apple.dnssd.service com.apple.networkd com.apple.trustd.agent "
    "com.apple.SystemConfiguration.configd com.apple.SystemConfiguration.DNSConfiguration"
)


def _each(kind: str, names: str) -> str:
    return " ".join(f'({kind} "{name}")' for name in names.split())


_DEVICES = "/dev/null /dev/zero /dev/random /dev/urandom /dev/tty /dev/ptmx /dev/dtracehelper"
_START = f"""\
(version 1)
(deny default)
; The default leaves these open. With process-info, any process's variables could be read.
(deny file-link file-clone file-map-executable iokit-get-properties nvram*)
(deny process-info* (with no-log))
(allow process-fork)
(allow signal (target same-sandbox))
(allow process-info* (target same-sandbox))
(allow process-info-listpids)
(allow sysctl-read {_each("sysctl-name-prefix", "hw. machdep.cpu.")})
(allow sysctl-read {_each("sysctl-name", _SYSCTLS)})
; A question that the JVM asks by writing.
(allow sysctl-write (sysctl-name "kern.grade_cputype"))
; The names of users and groups, and the mark by which the sandbox's processes are known.
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow mach-lookup (global-name (param "MARK")))
; The locks of multiprocessing and joblib.
(allow ipc-posix-sem {_each("ipc-posix-name-prefix", "/mp- /loky-")})
(allow system-socket (socket-domain AF_UNIX))
(allow pseudo-tty)"""
_AFTER_PATHS = f"""\
; The loader opens the root.
(allow file-read* (literal "/"))
(allow file-read* file-write* file-ioctl {_each("literal", _DEVICES)} (subpath "/dev/fd"))
(allow file-read-metadata {_each("literal", "/dev /dev/stdin /dev/stdout /dev/stderr")})
; Only the terminals that were made inside can be opened.
(allow file-read* file-write*
  (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(allow file-ioctl (regex #"^/dev/ttys[0-9]+$"))"""
_END = """\
(deny file-write-setugid)
; A folder's clone would bring along what is hidden in it.
(deny file-clone (vnode-type DIRECTORY))
; F_MAKECOMPRESSED and F_TRANSFEREXTENTS change a file that is open only for reading.
(deny system-fcntl (fcntl-command 80 110))
(deny mach-lookup (xpc-service-name-prefix ""))"""
_HOST_NETWORK = f"""\
(allow network-bind network-inbound (local ip "*:*"))
(allow network-outbound (remote ip "*:*"))
(allow network-outbound (remote unix-socket (path-literal "/private/var/run/mDNSResponder")))
(allow system-socket (require-all (socket-domain AF_SYSTEM) (socket-protocol 2)))
(allow sysctl-read (sysctl-name-prefix "net.routetable."))
(allow mach-lookup {_each("global-name", _NETWORK_SERVICES)})"""


class PathRule(NamedTuple):
    path: str  # as the kernel spells it
    mode: str


class Permissions(NamedTuple):
    rules: list[PathRule]
    mark: str
    links: Iterable[str] = ()  # those on the way to the rules' paths
    sockets: Iterable[str] = ()  # folders in which unix sockets work
    devices: Iterable[str] = ()
    noexec: bool = False
    host_network: bool = False
    proxy_port: int = 0


class Profile(NamedTuple):
    text: str
    parameters: dict[str, str]

    def arguments(self) -> list[str]:
        """For sandbox-exec."""
        return ["-p", self.text, *(f"-D{name}={value}" for name, value in self.parameters.items())]


def write(permissions: Permissions) -> Profile:
    names: dict[str, str] = {}

    def at(kind: str, path: str) -> str:
        name = names.setdefault(path, f"P{len(names)}")
        return f'({kind} (param "{name}"))'

    rules = sorted(set(permissions.rules), key=lambda p: (p.path.split("/"), _MODES.index(p.mode)))
    lines = [_START]
    for index, (path, mode) in enumerate(rules):
        runs = not (permissions.noexec and mode != HIDE and _is_writable(path, rules[: index + 1]))
        lines += [f"({clause} {at('subpath', path)})" for clause in _clauses(mode, runs)]
    lines.append(_AFTER_PATHS)
    lines += [
        f"(allow file-read* file-write* file-ioctl {at('literal', p)})" for p in permissions.devices
    ]
    # Enough to resolve a path, and not to list a folder.
    seen = [*(path for path, mode in rules if mode in (SHOW, READ, WRITE)), *permissions.links]
    on_the_way = sorted(
        {*permissions.links, *(above for path in seen for above in _ancestors(path))}
    )
    lines += [f"(allow file-read-metadata {at('literal', path)})" for path in on_the_way]
    # Rules go by path, so a file would escape its rule if it or a folder above were moved.
    pinned = {each for path, mode in rules if mode != SHOW for each in (path, *_ancestors(path))}
    writable = [path for path, mode in rules if mode == WRITE]
    movable = sorted(path for path in pinned if any(within(path, top) for top in writable))
    lines += [f"(deny file-write-unlink {at('literal', path)})" for path in movable]
    for path in permissions.sockets:
        lines.append(
            f"(allow network-bind network-inbound (local unix-socket {at('subpath', path)}))"
        )
        lines.append(f"(allow network-outbound (remote unix-socket {at('subpath', path)}))")
    if permissions.host_network:
        lines.append(_HOST_NETWORK)
    elif permissions.proxy_port:
        lines.append(
            f'(allow network-outbound (remote tcp "localhost:{permissions.proxy_port:d}"))'
        )
    parameters = {"MARK": permissions.mark} | {name: path for path, name in names.items()}
    return Profile("\n".join([*lines, _END, ""]), parameters)


def _clauses(mode: str, runs: bool) -> Iterator[str]:
    if mode == HIDE:
        yield f"deny {_READING} {_WRITING} {_RUNNING}"
        return
    if mode != LOCK:
        yield f"allow {_READING}"
        yield f"{'allow' if runs else 'deny'} {_RUNNING}"
    if mode != SHOW:
        yield f"{'allow' if mode == WRITE else 'deny'} {_WRITING}"


def _is_writable(path: str, ordered: list[PathRule]) -> bool:
    around = (mode for top, mode in reversed(ordered) if mode != SHOW and within(path, top))
    return next(around, READ) == WRITE


def _ancestors(path: str) -> Iterator[str]:
    while (path := os.path.dirname(path)).strip("/"):
        yield path
