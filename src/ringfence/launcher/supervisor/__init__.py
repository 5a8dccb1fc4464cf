"""The supervisor of a sandbox with no namespaces, which supplies what Landlock lacks.

It lets a call continue only where the kernel refuses what it would refuse, or where all that it
judged is in registers. Otherwise it makes the call itself, on its own copy of the arguments. It is
part of the guest, whose own Landlock domain bounds what a mistake here could reach.
"""
