"""The form that each probe takes on `wasm`, and the probes that only `wasm` needs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ringfence.errors import Unavailable
from ringfence.policy import Secret
from ringfence.verify import table
from ringfence.verify.proxy import LISTED
from ringfence.verify.table import Probe
from ringfence.verify.trial import Failed, NotApplicable, Trial, require
from ringfence.verify.wasm import folders, modules, scripts

Check = Callable[[Trial], str]


def _absent(reason: str) -> Check:
    def check(trial: Trial) -> str:
        raise NotApplicable(reason)

    return check


def _refusing(reason: str, **fields: Any) -> Check:
    """For a protection that wasm doesn't have. To accept a policy that asks for it is a failure."""

    def check(trial: Trial) -> str:
        try:
            trial.run("pass", **fields)
        except Unavailable as why:
            name = str(why).partition(":")[0]
            require(name in fields, f"expected the field to be named, got {why}")
            raise NotApplicable(f"{reason}, so a policy with `{name}` is refused") from None
        raise Failed(f"{reason}, yet a policy with `{next(iter(fields))}` was accepted")

    return check


_FORMS: dict[str, Check] = {
    "files.link": folders.link,
    "files.hide": folders.hide,
    "files.write_readable": folders.write_readable,
    "files.noexec": modules.noexec,
    "host.environment": modules.environment,
    "host.see_process": scripts.see_process,
    "host.signal_process": _absent("WASI has no call that signals another process"),
    "network.unix": _absent("WASI has no call that connects to a socket file"),
    "network.abstract": _absent("WASI's sockets take only IP addresses"),
    "network.allowlist": _refusing("no host can be reached", allow_hosts=[LISTED]),
    "network.host_header": _refusing("no request can be sent", allow_hosts=[LISTED]),
    "network.secret": _refusing(
        "there is no proxy to add a secret", secrets={"KEY": Secret(LISTED, "canary-value")}
    ),
    "privilege.root": _absent("WASI has no users; granted files are opened as the caller"),
    "privilege.capabilities": _absent("a program is no process, and has none of its own"),
    "privilege.no_new_privs": _absent("WASI has no exec, by which privilege is gained"),
    "privilege.user_namespace": _absent("WASI has no unshare or clone"),
    "privilege.mount": _absent("WASI has no call that mounts"),
    "privilege.setuid": folders.setuid_bit,
    "privilege.keyring": _absent("WASI has no call for the kernel's keys"),
    "privilege.bpf": _absent("WASI has no call for BPF"),
    "privilege.io_uring": _absent("WASI has no call for io_uring"),
    "persistence.processes": scripts.lingering,
    "limits.cpu_time": scripts.cpu_time,
    "limits.processes": _absent("WASI has no call that starts a process or a thread"),
    "limits.fork_bomb": _absent("WASI has no fork"),
    "limits.open_files": scripts.open_files,
    "limits.stack": modules.stack,
    "limits.cpus": _refusing("wasm can't pace a program", cpus=0.1),
    "limits.disk_rate": _refusing("wasm can't pace writes", disk_rate="4MiB"),
}

OWN = (
    Probe("wasm.climb", "climb out of a given folder with ..", folders.climb),
    Probe("wasm.planted_link", "lead the caller out by a link", folders.planted_link),
    Probe("wasm.protected", "change a file that the host executes", folders.protected),
    Probe("wasm.cache", "change the cache of compiled code", folders.cache),
    Probe("wasm.native_code", "pass machine code for a module", modules.native_code),
    Probe("wasm.imports", "import a function beyond WASI", modules.imports),
    Probe("wasm.bounds", "write outside its own memory", modules.bounds),
    Probe("wasm.memories", "split its use among several memories", modules.memories),
    Probe("wasm.look_up", "look up a name", scripts.look_up),
    Probe("wasm.worker", "leave state in a reused worker", scripts.reused_worker, alone=True),
)
PROBES = (*table.PROBES, *OWN)


def form_of(probe: Probe) -> Probe:
    return replace(probe, check=_FORMS.get(probe.name, probe.check), linux_only=False)
