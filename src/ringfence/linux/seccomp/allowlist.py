"""The system calls that the default profile allows. `rules` narrows some by their arguments.

Left out: mounts and namespaces, keyrings, bpf, perf, userfaultfd, fanotify, file handles, the
kernel's log and modules, setting clocks and host names, swap, quotas, I/O ports, and the obsolete.
"""

_FILES = """
    access cachestat chdir chmod chown close close_range copy_file_range creat dup dup2 dup3
    faccessat faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl
    fdatasync flock fstat fstatfs fsync ftruncate futimesat getcwd getdents getdents64 ioctl lchown
    link linkat lseek lstat mkdir mkdirat mknod mknodat newfstatat open openat pipe pipe2 pread64
    preadv preadv2 pwrite64 pwritev pwritev2 read readahead readlink readlinkat readv rename
    renameat renameat2 rmdir sendfile splice stat statfs statx symlink symlinkat sync
    sync_file_range syncfs tee truncate umask unlink unlinkat utime utimensat utimes vmsplice write
    writev
"""
_ATTRIBUTES = """
    fgetxattr flistxattr fremovexattr fsetxattr getxattr getxattrat lgetxattr listxattr listxattrat
    llistxattr lremovexattr lsetxattr removexattr removexattrat setxattr setxattrat
"""
_WAITING = """
    epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 futex
    futex_requeue futex_wait futex_waitv futex_wake inotify_add_watch inotify_init inotify_init1
    inotify_rm_watch io_cancel io_destroy io_getevents io_pgetevents io_setup io_submit poll ppoll
    pselect6 select
"""
_MEMORY = """
    brk get_mempolicy madvise map_shadow_stack mbind membarrier memfd_create mincore mlock mlock2
    mlockall mmap mprotect mremap mseal msync munlock munlockall munmap pkey_alloc pkey_free
    pkey_mprotect remap_file_pages set_mempolicy
"""
_PROCESSES = """
    arch_prctl clone execve execveat exit exit_group fork get_robust_list get_thread_area getpgid
    getpgrp getpid getppid getrlimit getrusage getsid gettid personality pidfd_open prctl prlimit64
    rseq set_robust_list set_thread_area set_tid_address setpgid setrlimit setsid unshare vfork
    wait4 waitid
"""
# The kernel confines these to processes that the caller may trace, such as its children.
_DEBUGGING = "kcmp process_vm_readv process_vm_writev ptrace uprobe uretprobe"
_SCHEDULING = """
    getcpu getpriority ioprio_get ioprio_set sched_get_priority_max sched_get_priority_min
    sched_getaffinity sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval
    sched_setaffinity sched_setattr sched_setparam sched_setscheduler sched_yield setpriority
"""
_IDENTITY = """
    capget capset getegid geteuid getgid getgroups getresgid getresuid getuid setfsgid setfsuid
    setgid setgroups setregid setresgid setresuid setreuid setuid
"""
_SELF_RESTRICTION = "landlock_add_rule landlock_create_ruleset landlock_restrict_self seccomp"
_SIGNALS = """
    kill pause pidfd_send_signal restart_syscall rt_sigaction rt_sigpending rt_sigprocmask
    rt_sigqueueinfo rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack
    signalfd signalfd4 tgkill tkill
"""
_TIME = """
    adjtimex alarm clock_adjtime clock_getres clock_gettime clock_nanosleep getitimer gettimeofday
    nanosleep setitimer time timer_create timer_delete timer_getoverrun timer_gettime timer_settime
    timerfd_create timerfd_gettime timerfd_settime times
"""
_SOCKETS = """
    accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg
    sendmmsg sendmsg sendto setsockopt shutdown socket socketpair
"""
_IPC = """
    mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv
    msgsnd semctl semget semop semtimedop shmat shmctl shmdt shmget
"""
_SYSTEM = "getrandom sysinfo uname"

ALLOWED = frozenset(
    f"{_FILES} {_ATTRIBUTES} {_WAITING} {_MEMORY} {_PROCESSES} {_DEBUGGING} {_SCHEDULING} "
    f"{_IDENTITY} {_SELF_RESTRICTION} {_SIGNALS} {_TIME} {_SOCKETS} {_IPC} {_SYSTEM}".split()
)
