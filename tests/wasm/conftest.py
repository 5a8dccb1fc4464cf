import os
import shutil

import leftovers
import pytest

from ringfence import state

# Read before the tests get a state folder of their own.
USUAL_CACHE = os.path.join(state.state_root(), "wasm")


@pytest.fixture(scope="session", autouse=True)
def built_python(state_home):
    """The build is slow, so it is kept where ringfence keeps it, and the tests get a copy."""
    leftovers.require("wasmtime", "componentize_py")
    from ringfence.launcher.wasm.runtime import build

    entry, folder = build.build(USUAL_CACHE), state.state_folder("wasm")
    if not build.is_built(folder):
        shutil.copytree(entry, os.path.join(folder, os.path.relpath(entry, USUAL_CACHE)))
    return folder
