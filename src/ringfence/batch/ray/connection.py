"""Joining a cluster that exists. Left to itself, Ray would start one."""

import logging
import os
import socket
import sys
import threading
from importlib.util import find_spec
from types import ModuleType
from urllib.parse import urlsplit

from ringfence.errors import Unavailable
from ringfence.extras import install_command
from ringfence.policy.values import quote

CONNECT_TIME = 5.0

_connecting = threading.Lock()


def check() -> None:
    """Raise if there is plainly no cluster to join."""
    if not find_spec("ray"):
        raise Unavailable(f"engine: Ray is not installed; run: {install_command('ray')}")
    if not _is_connected() and _address() in ("", "local"):
        raise Unavailable(
            "engine: there is no Ray cluster, and ringfence starts none; set RAY_ADDRESS to the "
            'head\'s HOST:PORT (or "auto" on a node), or call ray.init() first'
        )


def connect() -> None:
    """The connection lasts as long as the process, since other batches may share it."""
    with _connecting:
        check()
        if _is_connected():
            return
        address = _address()
        try:
            if address != "auto":
                _knock(address)
            import ray

            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise Unavailable(
                f"engine: can't join the Ray cluster at {quote(address)} ({error}); "
                "check RAY_ADDRESS, and that the cluster is up"
            ) from error


def connected() -> ModuleType:
    """Ray, for one call. After `ray.shutdown()`, most of its calls would start a new cluster."""
    if not _is_connected():
        raise ConnectionError("Ray was shut down")
    return sys.modules["ray"]


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _address() -> str:
    return os.environ.get("RAY_ADDRESS", "").strip()


def _knock(address: str) -> None:
    """Ray would go on trying a dead address for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not parts.hostname or not parts.port:
        raise ValueError("it is not HOST:PORT")
    socket.create_connection((parts.hostname, parts.port), CONNECT_TIME).close()
