"""The machine's /init. It mounts /proc and the like, loads modules, and executes `init`.

It is copied into the initramfs as it is, so it imports nothing of ours.
"""

import ctypes
import marshal
import os
import resource

BOOT = "/.boot"
_MOST_FILES = 1 << 20


def main() -> None:
    libc = ctypes.PyDLL(None, use_errno=True)
    with open(f"{BOOT}/settings", "rb") as file:
        modules, stack, argv, env = marshal.load(file)
    for kind, place in (
        ("proc", "/proc"),
        ("sysfs", "/sys"),
        ("devtmpfs", "/dev"),
        ("cgroup2", "/sys/fs/cgroup"),
    ):
        os.makedirs(place, exist_ok=True)
        if libc.mount(kind.encode(), place.encode(), kind.encode(), 0, None):
            raise OSError(ctypes.get_errno(), f"this kernel can't mount {kind}")
    for name in modules:
        with open(f"{BOOT}/{name}", "rb") as file:
            image = file.read()
        os.unlink(file.name)
        if libc.init_module(image, ctypes.c_ulong(len(image)), b""):
            raise OSError(ctypes.get_errno(), f"this kernel can't load {name}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (_MOST_FILES, _MOST_FILES))
    resource.setrlimit(resource.RLIMIT_STACK, (stack, resource.RLIM_INFINITY))
    os.execve(argv[0], argv, env)


if __name__ == "__main__":
    main()
