"""The seccomp supervisor, which supplies what Landlock and mounts lack. It runs in the guest.

On `landlock` it stands in for namespaces. On both that and `native` it guards paths by name in the
host's folders, where a mount or a rule on an inode would lapse once the host replaced the file.

It lets a call continue only where the kernel refuses what the supervisor would refuse, or where all
that was checked is in registers. Otherwise it makes the call itself, on its own copy of the
arguments. The guest's own Landlock domain and mounts bound what a mistake here could reach.

In reading order:

    spec, view          the plan, and the rights at each path
    serving, call       the event loop, and one waiting call
    fast_path, dispatch the calls that are answered at once, and the handlers of the rest
    paths, resolution   from a caller's path to a descriptor
    opens, queries, changes             the handlers for files
    host_files, kernel_files            what else is withheld: in granted folders, and in /proc
    private/, git_index                 changes to protected files, and git's view of hidden ones
    sockets, loopback, socket_calls     the network on `landlock`
    socket_addresses                    the host's unix sockets on `native`
    processes, tracing                  signals and forks; repeating a call with ptrace
"""
