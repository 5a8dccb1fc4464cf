import threading

import pytest

from ringfence import Gate


@pytest.fixture
def calls():
    """What reached a tool."""
    return []


@pytest.fixture
def events():
    return []


@pytest.fixture
def gate(calls, events):
    gate = Gate(on_event=events.append)

    @gate.tool(read_only=True)
    def search(query: str, limit: int = 5) -> list[str]:
        """Search the notes."""
        calls.append(query)
        return [query] * limit

    @gate.tool
    def store(value=None):
        calls.append(value)
        return value

    return gate


@pytest.fixture
def release():
    """What a tool that hangs waits for. Set when the test ends."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def clock(monkeypatch):
    """The grants' clock: add to `clock[0]` to move it."""
    now = [1000.0]
    monkeypatch.setattr("ringfence.gate.grants._now", lambda: now[0])
    return now


@pytest.fixture(params=["call", "acall"])
def call(request):
    """Each way for the host to call a gate."""
    if request.param == "call":
        return Gate.call
    import asyncio

    return lambda gate, *arguments: asyncio.run(gate.acall(*arguments))
