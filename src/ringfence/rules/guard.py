"""Enforces `allow_imports` while the user's code runs.

This file's text runs in the sandbox, so it stands alone and keeps to Python 3.9.
"""


def install(allowed: tuple[str, ...]) -> None:
    import builtins
    import importlib
    import os
    import sys

    listed = tuple(name + "." for name in (*allowed, "__future__", "ringfence_tools"))
    folder = os.path.join(os.getcwd(), "")
    # The folder may hold the interpreter or its packages, as a home or a project with a venv does.
    entries = [os.path.join(entry, "") for entry in sys.path if os.path.isabs(entry)]
    libraries = tuple(entry for entry in entries if not folder.startswith(entry))
    real_import, real_import_module = builtins.__import__, importlib.import_module

    def called_by_user() -> bool:
        main = getattr(sys.modules.get("__main__"), "__dict__", None)
        frame = sys._getframe(1).f_back
        while frame:
            if frame.f_globals is main:
                return True
            file = frame.f_globals.get("__file__")
            if isinstance(file, str):
                file = os.path.abspath(file)
                installed = file.startswith(libraries) or "-packages/" in file
                return file.startswith(folder) and not installed
            if frame.f_code.co_filename.startswith("<frozen "):
                return False
            frame = frame.f_back  # Code from exec belongs to whoever ran it.
        return False

    def is_listed(name: str, members: "tuple[str, ...]" = ()) -> bool:
        names = [f"{name}.{member}." for member in members] or [f"{name}."]
        return all(each.startswith(listed) for each in names)

    def refusal(name: str) -> ImportError:
        shown = ", ".join(allowed) or "empty"
        return ImportError(f"{name!r} is not in allow_imports ({shown})", name=name)

    def absolute(name: str, package: object, level: int) -> str:
        if level <= 0:
            return name
        return f"{str(package or '').rsplit('.', level - 1)[0]}.{name}".rstrip(".")

    def guarded_import(
        name: str,
        globals: "dict[str, object] | None" = None,
        locals: "dict[str, object] | None" = None,
        fromlist: "tuple[str, ...] | None" = (),
        level: int = 0,
    ) -> object:
        full = absolute(name, (globals or {}).get("__package__"), level)
        if not is_listed(full, fromlist or ()) and called_by_user():
            # C code has no frame of its own: time.strptime imports _strptime from its caller's,
            # always with these arguments.
            code = sys._getframe(1).f_code
            from_c = globals is not None and globals is locals and fromlist in ([], ())
            if not from_c or "__import__" in code.co_names + code.co_consts:
                raise refusal(full)
        return real_import(name, globals, locals, fromlist or (), level)

    def import_module(name: str, package: "str | None" = None) -> object:
        full = absolute(name.lstrip("."), package, len(name) - len(name.lstrip(".")))
        if not is_listed(full) and called_by_user():
            raise refusal(full)
        return real_import_module(name, package)

    vars(builtins).update(__import__=guarded_import)
    vars(importlib).update(__import__=guarded_import, import_module=import_module)
