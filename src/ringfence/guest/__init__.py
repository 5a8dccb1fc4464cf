"""What runs inside a sandbox. Standard library only, valid on Python 3.9, and no back end's code.

The guest is ringfence's own process in a sandbox. It runs a job, such as a command or a script,
in a child called a worker. In the order of a sandbox's life:

    entry         the main script of every guest and shim
    fork_server   forks the guests of `native` (`native_guest`) and `landlock` (`landlock_guest`);
                  `direct` and `remote` start the guests that are plain subprocesses
    confine       the order in which privileges are dropped, for every back end
    startup       tells the host that the sandbox is ready
    agent         the guest's loop, which speaks the protocol in `wire`
    worker        confines one job and starts it
"""

HOSTNAME = "sandbox"
