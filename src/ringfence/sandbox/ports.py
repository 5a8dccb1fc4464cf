"""The ports that one sandbox has exposed on the host's loopback."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ringfence import loop
from ringfence.sandbox.exposure import Exposure, check_port

if TYPE_CHECKING:
    from ringfence.sandbox.session import Session


class Ports:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._exposures: dict[int, Exposure] = {}  # by the host's port

    def expose(self, port: int, host_port: int | None) -> tuple[str, int]:
        """The host address that leads to `port`. One that already does is used again."""
        connection = self._session.connection
        connection.blueprint.vet({"kind": "dial", "port": port})
        check_port("port", port)
        with loop.lock:
            self._session.require_open()
            for known in self._exposures.values():
                if known.port == port and host_port in (None, known.address[1]):
                    return known.address
            exposure = Exposure(connection, port, host_port and check_port("host_port", host_port))
            self._exposures[exposure.address[1]] = exposure
            return exposure.address

    def close(self) -> None:
        """Hold the loop's lock."""
        while self._exposures:
            self._exposures.popitem()[1].close()
