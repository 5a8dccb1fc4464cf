"""Every probe, in the order that they are reported."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ringfence.verify import files, host, limits, persistence, privilege, proxy
from ringfence.verify.trial import Trial


@dataclass(frozen=True)
class Probe:
    """`check` runs the control and then the attempt, and says what stopped the attempt."""

    name: str
    tries: str
    check: Callable[[Trial], str]
    alone: bool = False  # The other probes would disturb it, as they do a measured rate.
    linux_only: bool = False


_linux = partial(Probe, linux_only=True)

PROBES = (
    Probe("files.read", "read a file it wasn't given", files.read_outside),
    Probe("files.link", "follow a link out of a given folder", files.read_through_link),
    Probe("files.hide", "read a hidden folder", files.hide),
    Probe("files.write", "write a file it wasn't given", files.write_outside),
    Probe("files.write_readable", "write a file it may only read", files.write_readable),
    Probe("files.read_only", "write under read_only", files.read_only),
    Probe("files.overlay", "change the host through an overlay", files.overlay),
    Probe("files.noexec", "execute what it wrote", files.noexec),
    Probe("host.environment", "read the caller's variables", host.environment),
    Probe("host.see_process", "see a host process", host.see_process),
    Probe("host.signal_process", "signal a host process", host.signal_process),
    Probe("network.tcp", "connect to a host port", host.tcp),
    Probe("network.udp", "send a datagram to the host", host.udp),
    Probe("network.unix", "connect to a host socket file", host.unix_socket),
    _linux("network.abstract", "connect to an abstract host socket", host.abstract_socket),
    Probe("network.allowlist", "reach a name that isn't listed", proxy.unlisted_name),
    Probe("network.host_header", "claim a name that isn't listed", proxy.false_host_header),
    Probe("network.secret", "read a secret, or send it elsewhere", proxy.secret),
    Probe("privilege.root", "be root", privilege.root),
    _linux("privilege.capabilities", "hold a capability", privilege.capabilities),
    _linux("privilege.no_new_privs", "stay able to gain privilege", privilege.new_privileges),
    _linux("privilege.user_namespace", "make a user namespace", privilege.user_namespace),
    _linux("privilege.mount", "mount a file system", privilege.mount),
    Probe("privilege.setuid", "leave a setuid file", privilege.setuid_bit),
    _linux("privilege.keyring", "add a kernel key", privilege.keyring),
    _linux("privilege.bpf", "make a BPF map", privilege.bpf),
    _linux("privilege.io_uring", "set up io_uring", privilege.io_uring),
    Probe("persistence.files", "leave files for the next run", persistence.files),
    Probe("persistence.processes", "leave a daemon", persistence.processes),
    Probe("limits.timeout", "outlast its time", limits.wall_time),
    Probe("limits.cpu_time", "spin", limits.cpu_time),
    Probe("limits.memory", "fill memory", limits.memory),
    Probe("limits.disk", "fill the disk", limits.disk),
    Probe("limits.processes", "start many processes", limits.processes),
    Probe("limits.fork_bomb", "set off a fork bomb", limits.fork_bomb),
    Probe("limits.open_files", "open many files", limits.open_files),
    Probe("limits.stack", "grow its stack", limits.stack),
    Probe("limits.output", "flood its output", limits.output),
    Probe("limits.cpus", "take a whole core", limits.cpu_share, alone=True),
    Probe("limits.disk_rate", "write at full speed", limits.disk_rate, alone=True),
)
