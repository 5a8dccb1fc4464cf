"""The default seccomp profile against Docker's (moby/profiles, seccomp v0.2.3), call by call.

Docker's is taken as it is for a process with no capabilities, which is what ours have. With
those that a container gets by default, it also allows chroot.
"""

import pytest

from ringfence.linux import seccomp
from ringfence.linux.seccomp import bpf
from ringfence.linux.seccomp.bpf import MACHINES, numbers

ONLY_OURS = {
    "unshare": "without a namespace flag, it only stops sharing descriptors or the working folder",
    "kcmp": "the kernel confines it as it does ptrace; Mesa and CRIU compare descriptors with it",
    "get_mempolicy": "libnuma, OpenBLAS and the JVM call it, and it is about the caller's memory",
    "set_mempolicy": "the same",
    "mbind": "the same; to move shared pages takes a capability",
    "uprobe": "only the kernel's own trampoline can call it, while the host traces a program",
}
ONLY_DOCKERS = {
    "openat2": "a filter can't read its mode, so it could make a setuid file; it answers ENOSYS",
    "memfd_secret": "its pages are locked, can't be read from outside, and block hibernation",
    "modify_ldt": "it is for 16- and 32-bit code, which can make no call here anyway",
    "name_to_handle_at": "a handle is of no use without open_by_handle_at, which both refuse",
    "fanotify_mark": "it is of no use without fanotify_init, which both refuse",
    "listmount": "/proc/self/mountinfo tells the same",
    "statmount": "the same",
    "process_mrelease": "it is for daemons that kill processes when memory is short",
    "epoll_ctl_old": "Linux never implemented it",
    "epoll_wait_old": "the same",
}
# Both allow every call that is in neither table above, nor here.
NEITHER = """
    _sysctl acct add_key afs_syscall bpf chroot clock_settime clone3 create_module delete_module
    fanotify_init file_getattr file_setattr finit_module fsconfig fsmount fsopen fspick
    get_kernel_syms getpmsg init_module io_uring_enter io_uring_register io_uring_setup ioperm iopl
    kexec_file_load kexec_load keyctl lookup_dcookie lsm_get_self_attr lsm_list_modules
    lsm_set_self_attr migrate_pages mount mount_setattr move_mount move_pages nfsservctl
    open_by_handle_at open_tree open_tree_attr perf_event_open pidfd_getfd pivot_root
    process_madvise putpmsg query_module quotactl quotactl_fd reboot request_key security
    set_mempolicy_home_node setdomainname sethostname setns settimeofday swapoff swapon sysfs syslog
    tuxcall umount2 uselib userfaultfd ustat vhangup vserver
""".split()
# Docker looks at the arguments of clone, socket and personality alone.
BY_ARGUMENTS = {
    "clone unshare": "no new namespace",
    "socket socketpair": "unix, IPv4, IPv6 and routing; Docker refuses only AF_ALG and AF_VSOCK",
    "personality": "ADDR_NO_RANDOMIZE, for debuggers, where Docker has UNAME26",
    "chmod fchmod fchmodat fchmodat2 creat open openat mknod mknodat": "no set-id bit",
    "ioctl": "no typing into a terminal",
    "setrlimit prlimit64": "not the limit that tags a run, nor the guest's",
}
SHARED = {"x86_64": 298, "aarch64": 259}


def decided(machine):
    decisions = seccomp.decisions(machine, allowlist=True, noexec=False)
    return {name: decisions[number] for name, number in numbers(machine).items()}


@pytest.mark.parametrize("machine", MACHINES)
def test_it_differs_from_dockers_only_for_a_reason(machine):
    ours = {
        name
        for name, how in decided(machine).items()
        if how not in (seccomp.REFUSE, seccomp.ABSENT)
    }
    known = numbers(machine).keys()
    dockers = known - ONLY_OURS.keys() - set(NEITHER)
    assert ours - dockers == ONLY_OURS.keys() & known
    assert dockers - ours == ONLY_DOCKERS.keys() & known
    assert len(ours & dockers) == SHARED[machine], "look each new call up in Docker's profile"


@pytest.mark.parametrize("machine", MACHINES)
def test_only_these_calls_are_judged_by_their_arguments(machine):
    judged = {name for name, how in decided(machine).items() if isinstance(how, bpf.Test)}
    assert judged == set(" ".join(BY_ARGUMENTS).split()) & numbers(machine).keys()
