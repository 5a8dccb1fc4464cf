import pytest
import serving


@pytest.fixture(scope="module")
def server(request):
    """One for each module, which may give it flags in `SERVER_FLAGS`."""
    flags = getattr(request.module, "SERVER_FLAGS", ())
    with serving.serve(*flags, env=serving.NO_SPARES) as started, serving.pointed_at(started):
        yield started


@pytest.fixture
def sandbox(server):
    from e2b import Sandbox

    with Sandbox.create() as created:
        yield created
