"""The main script of every guest and shim. It calls `main` of one of ringfence's modules.

    python entry.py MODULE [ARGUMENT...]   imports MODULE from the package around this file
    python -c SOURCE_OF_THIS_FILE          reads the modules and a plan from standard input

The second form is for another machine. In neither need the interpreter have ringfence installed.

`main` returns only in a job's process, and returns the job. Calling that from here leaves the job
a nearly empty Python stack.
"""

import os
import sys

IS_SENT = sys.argv[0] == "-c"

if sys.version_info < (3, 9):  # noqa: UP036
    sys.exit(
        "image: its Python is older than 3.9; use an image with a later one"
        if IS_SENT
        else "it is too old"
    )


def read_exactly(count: int) -> bytearray:
    data = bytearray()  # Adding to bytes would copy a whole workspace at every read.
    while len(data) < count:
        data += os.read(0, min(count - len(data), 1 << 16)) or sys.exit(1)
    return data


class SentModules:
    """An import hook for the modules in `sources`."""

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        return ModuleSpec(name, self, is_package=True) if name in sources else None  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        name = vars(module)["__name__"]
        exec(compile(sources[name], f"<{name}>", "exec"), vars(module))


if IS_SENT:
    import marshal
    from importlib.machinery import ModuleSpec

    sources, plan = marshal.loads(read_exactly(int(read_exactly(10))))
    sys.path[:] = filter(None, sys.path)
    finder = SentModules()
    sys.meta_path.insert(0, finder)
    main = __import__(plan["guest"], fromlist=["main"]).main
    sys.meta_path.remove(finder)
    main(plan)()
else:
    # Only this package becomes importable: not its `__init__`, nor what is installed beside it.
    here = os.path.dirname(__file__)
    package = sys.modules["ringfence"] = type(sys)("ringfence")
    package.__path__ = [os.path.dirname(here)]
    real_here = os.path.realpath(here)
    sys.path[:] = [path for path in sys.path if os.path.realpath(path) != real_here]
    __import__("ringfence." + sys.argv[1], fromlist=["main"]).main()()
