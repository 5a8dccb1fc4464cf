import pytest
from hosts import engine, verdict


@pytest.fixture(scope="session")
def docker():
    verdict.require(engine.missing())
    with engine.start() as started:
        yield started
