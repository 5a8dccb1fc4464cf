"""Run shell commands on another kind of host: Debian's kernel, cgroup v2 and systemd, in QEMU.

The guest's root is this machine's, shared read-only under a layer that is thrown away, so the
checkout and its Python are at the same paths. It has no network, and needs no KVM.
"""

import lzma
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

USER = "ringfence-tester"
UID = 4321
KERNELS = ("6.1", "6.12")

KERNEL = Path(os.environ.get("RINGFENCE_TEST_KERNEL", "/var/cache/ringfence-test-kernel"))
_MACHINE = os.uname().machine
_QEMU = f"qemu-system-{_MACHINE}"
_BOARD, _CONSOLE = ("virt", "ttyAMA0") if _MACHINE == "aarch64" else ("q35", "ttyS0")
_CPU = "max" if _MACHINE == "aarch64" else "Nehalem"  # Wide vectors are slow to emulate.
_SYSTEMD = "/lib/systemd/systemd"
_MODULES = "virtio_pci virtio_blk 9pnet_virtio 9p overlay crc32c_generic ext4"
_PATH = os.environ.get("PATH", "") + ":/usr/sbin:/sbin"

_INIT = """#!/busybox sh
set -e
/busybox mkdir -p /bin /dev /host /disk /new
/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /*.ko; do insmod $module; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t ext4 /dev/vda /disk
mkdir /disk/upper /disk/work /disk/tmp /disk/state
chmod 1777 /disk/tmp
mount -t overlay -o lowerdir=/host,upperdir=/disk/upper,workdir=/disk/work root /new
# A plain file system for state, since an overlay can't hold another's upper layer.
mount --bind /disk/tmp /new/var/tmp
mkdir -p /new/root/.local/state
mount --bind /disk/state /new/root/.local/state
mount -t tmpfs -o mode=755 run /new/run
mkdir /new/run/job
mount -t 9p -o trans=virtio,version=9p2000.L job /new/run/job
# None of the host's own services, generators or disks.
for folder in /etc/systemd /lib/systemd/system-generators /usr/local/lib/systemd \\
    /lib/systemd/system/sysinit.target.wants /lib/systemd/system/sockets.target.wants \\
    /lib/systemd/system/local-fs.target.wants; do
    if [ -d /new$folder ]; then mount -t tmpfs -o mode=755 empty /new$folder; fi
done
mkdir /new/etc/systemd/system
cp /job.service /new/etc/systemd/system
rm -f /new/.dockerenv /new/etc/machine-id
echo 0123456789abcdef0123456789abcdef > /new/etc/machine-id
echo {user}:x:{uid}:{uid}::/var/tmp/home:/bin/sh >> /new/etc/passwd
echo {user}:x:{uid}: >> /new/etc/group
echo '{user}:*:1::::::' >> /new/etc/shadow
mkdir /disk/tmp/home
chown {uid}:{uid} /disk/tmp/home
chmod o+rx /new/root  # The Python under test may be root's own.
exec switch_root /new {systemd} --unit=job.service --show-status=no
"""

_SERVICE = """[Unit]
Wants=dbus.socket systemd-logind.service
After=dbus.socket systemd-logind.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
Type=oneshot
ExecStart=/bin/sh /run/job/script
"""

# Through a pipe, which a command can write to whatever user it becomes.
_STEP = """{{ ({command}) </dev/null 2>&1; echo $? >/run/job/{n}.status; }} |
    cat >/run/job/{n}.output
"""


@dataclass
class Outcome:
    status: int | None
    """None if the command didn't finish; `output` then ends with the guest's console."""
    output: str


def missing() -> str | None:
    """What this machine lacks to boot a guest, if anything."""
    for program in (_QEMU, "busybox", "mkfs.ext4", "apparmor_parser", _SYSTEMD):
        if not shutil.which(program, path=_PATH):
            return f"{program} is not installed; run .ci/install-vm"
    if not all((KERNEL / kernel).is_dir() for kernel in KERNELS):
        return f"a kernel is missing from {KERNEL}; run .ci/install-vm"
    return None if os.geteuid() == 0 else "only root can share the whole of its system with a guest"


def service(command: list[str], *properties: str) -> str:
    """A shell command that runs `command` here, as the only process of a new systemd service."""
    settings = [f"--property={each}" for each in (f"WorkingDirectory={os.getcwd()}", *properties)]
    start = ["systemd-run", "--quiet", "--wait", "--pipe", "--collect", *settings]
    return shlex.join([*start, "--setenv=TMPDIR=/var/tmp", *command])


def boot(kernel: str, folder: Path, commands: dict[str, str], timeout: float) -> dict[str, Outcome]:
    """Boot once and run the shell commands in order, as root. `folder` takes the guest's files."""
    job = folder / "job"
    job.mkdir()
    steps = (_STEP.format(command=command, n=n) for n, command in enumerate(commands.values()))
    (job / "script").write_text("".join(steps))
    (folder / "initrd").write_bytes(_initramfs(kernel))
    disk = folder / "disk"
    try:
        mkfs = shutil.which("mkfs.ext4", path=_PATH)
        subprocess.run([mkfs, "-q", "-O^has_journal", disk, "2G"], check=True, capture_output=True)
        console = _emulate(kernel, folder, timeout)
    finally:
        disk.unlink(missing_ok=True)

    def outcome(n: int) -> Outcome:
        status, output = (
            path.read_text(errors="replace") if path.exists() else ""
            for path in (job / f"{n}.status", job / f"{n}.output")
        )
        return Outcome(int(status), output) if status else Outcome(None, f"{output}\n{console}")

    return {name: outcome(n) for n, name in enumerate(commands)}


def _emulate(kernel: str, folder: Path, timeout: float) -> str:
    # One CPU: with more, QEMU 7.2 can crash a kernel that patches its own code.
    options = f"console={_CONSOLE} quiet panic=-1 mitigations=off no_timer_check fstab=no"
    # With addresses that repeat, QEMU translates each program once and not at every exec.
    options += " norandmaps init_on_alloc=0"
    command = [
        *(_QEMU, "-accel", "tcg", "-M", _BOARD, "-cpu", _CPU, "-m", "1536"),
        *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot", "-serial", "stdio"),
        *("-kernel", KERNEL / kernel / "vmlinuz", "-initrd", "initrd", "-append", options),
        *("-drive", "file=disk,format=raw,if=virtio,cache=unsafe"),
        *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
        *("-virtfs", "local,path=job,mount_tag=job,security_model=none"),
    ]
    with open(folder / "console", "wb") as console:
        streams = {"stdin": subprocess.DEVNULL, "stdout": console, "stderr": console}
        try:
            subprocess.run(command, cwd=folder, timeout=timeout, **streams)
        except subprocess.TimeoutExpired:
            console.write(f"\nThe guest was stopped after {timeout} s.".encode())
    return (folder / "console").read_text(errors="replace")[-4000:]


def _modules(kernel: str) -> Iterator[bytes]:
    """The kernel modules that mounting the root takes, each after those it depends on."""
    files = KERNEL.glob(f"{kernel}/modules/**/*.ko*")
    paths = {path.name.split(".")[0].replace("-", "_"): path for path in files}

    def load(name: str) -> Iterator[bytes]:
        if path := paths.pop(name.replace("-", "_"), None):  # Else it is built in, or loaded.
            module = path.read_bytes()
            module = lzma.decompress(module) if path.suffix == ".xz" else module
            for other in re.search(rb"depends=([\w,-]*)\0", module)[1].decode().split(","):
                yield from load(other)
            yield module

    for name in _MODULES.split():
        yield from load(name)


def _initramfs(kernel: str) -> bytes:
    """A cpio archive in the "newc" format."""
    files = {
        "init": _INIT.format(user=USER, uid=UID, systemd=_SYSTEMD).encode(),
        "job.service": _SERVICE.encode(),
        "busybox": Path(shutil.which("busybox", path=_PATH)).read_bytes(),
        **{f"{n:02}.ko": module for n, module in enumerate(_modules(kernel))},
        "TRAILER!!!": b"",
    }
    archive = bytearray()
    for inode, (name, data) in enumerate(files.items(), 1):
        fields = (inode, 0o100755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        header = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
        for part in (header.encode(), data):
            archive += part + bytes(-len(part) % 4)
    return bytes(archive)
