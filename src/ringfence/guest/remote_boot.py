"""The command of a remote box. Our modules and the plan come first on standard input."""

import marshal
import os
import sys
from importlib.machinery import ModuleSpec

if sys.version_info < (3, 9):  # noqa: UP036
    sys.exit("image: its Python is older than 3.9; use an image with a later one")


def take(count: int) -> bytearray:
    data = bytearray()  # Adding to bytes would copy a whole workspace at every read.
    while len(data) < count:
        data += os.read(0, min(count - len(data), 1 << 16)) or sys.exit(1)
    return data


class Sent:
    """Finds and loads the modules in `sources`."""

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        return ModuleSpec(name, self, is_package=True) if name in sources else None  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        name = vars(module)["__name__"]
        exec(compile(sources[name], f"<{name}>", "exec"), vars(module))


sources, plan = marshal.loads(take(int(take(10))))
sys.path[:] = filter(None, sys.path)
sys.meta_path.insert(0, finder := Sent())
main = __import__(plan["guest"], fromlist=["main"]).main
sys.meta_path.remove(finder)
main(plan)()
