"""The seccomp supervisor, which supplies what Landlock and mounts lack. It runs in the guest.

On `landlock` it stands in for namespaces. On both that and `native` it guards paths by name in the
host's folders, where a mount or a rule on an inode would lapse once the host replaced the file.

It lets a call continue only where the kernel refuses what it would refuse, or where all that it
judged is in registers. Otherwise it makes the call itself, on its own copy of the arguments. The
guest's own Landlock domain and mounts bound what a mistake here could reach.
"""
