"""A private layer for `pip install`, where no overlay can lie on the host's packages.

It is a virtual environment that also sees all that the host's interpreter does. pip counts those
packages as installed, and never removes one, since they are outside its environment.
"""

import os
import re
from collections.abc import Callable

from ringfence.paths import within
from ringfence.plan import system
from ringfence.plan.system import Interpreter

# The host's own commands, such as pytest, name its interpreter, and must see the layer as well.
_SITECUSTOMIZE = """\
import os, site, sys
if sys.prefix == {prefix!r}:
    known = len(sys.path)
    site.addsitedir({site!r})
    first = next((n for n, path in enumerate(sys.path) if path.endswith("-packages")), known)
    sys.path[first:] = sys.path[known:] + sys.path[first:known]
ours, whole = sys.modules.pop(__name__), sys.path[:]
sys.path[:] = [path for path in whole if path != os.path.dirname(__file__)]
try:
    import sitecustomize
except ImportError:
    sys.modules[__name__] = ours
finally:
    sys.path[:0] = [os.path.dirname(__file__)]
"""


def site_folder(top: str, python: Interpreter) -> str:
    names = map(os.path.basename, python.packages)
    version = next((name for name in names if re.fullmatch(r"[a-z]+3\.\d+t?", name)), "python3")
    return f"{top}/lib/{version}/site-packages"


def files(top: str, python: Interpreter, inside: Callable[[str], str]) -> dict[str, str]:
    """The text of each file of a layer at `top`. `inside` maps a real path to that of its copy."""
    sites = [path for path in python.packages if path.endswith("-packages")]
    seen = "".join(f"; site.addsitedir({path!a})" for path in sites)
    site, copied = site_folder(top, python), _editable_copies(python, inside)
    return {
        f"{top}/pyvenv.cfg": (
            f"home = {python.prefixes[1]}/bin\ninclude-system-site-packages = false\n"
        ),
        **({f"{site}/~copied.pth": f"import sys; sys.path += {copied!a}\n"} if copied else {}),
        # These are read in order of name, and what was installed inside comes first.
        f"{site}/~host.pth": f"import site{seen}\n",
        f"{top}/bin/pip": system.runner(f"{top}/bin/python", "-m", "pip"),
    }


def _editable_copies(python: Interpreter, inside: Callable[[str], str]) -> list[str]:
    """A project that is installed editable must be imported from its copy, or edits won't show."""
    found = []
    for path in python.packages:
        if not any(within(path, prefix) for prefix in python.prefixes):
            is_module = path.endswith(".py") or os.path.exists(f"{path}/__init__.py")
            real = os.path.realpath(os.path.dirname(path) if is_module else path)
            found += [copy] if (copy := inside(real)) != real else []
    return list(dict.fromkeys(found))


def links(top: str, python: Interpreter) -> dict[str, str]:
    version = os.path.basename(os.path.dirname(site_folder(top, python)))
    return {
        f"{top}/lib64": "lib",
        f"{top}/bin/pip3": "pip",
        **{f"{top}/bin/{name}": python.executable for name in ("python", "python3", version)},
    }


def sitecustomize(top: str, python: Interpreter) -> str:
    return _SITECUSTOMIZE.format(prefix=python.prefixes[0], site=site_folder(top, python))
