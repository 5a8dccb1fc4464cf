"""The caller's side of a sandbox's network proxy, which runs in a process of its own.

The listening sockets are made with the box, so the kernel queues the first connection. Only then
does `Egress` pass them to the proxy, so a sandbox that never uses the network costs the proxy
nothing. The proxy sends denials, events and approval requests back on a control socket.
"""

from __future__ import annotations

import contextlib
import errno
import marshal
import os
import socket
from typing import TYPE_CHECKING

from ringfence import loop, waiting
from ringfence.errors import PolicyError
from ringfence.events import Request
from ringfence.plan import network_config
from ringfence.plan.network_config import Needs
from ringfence.platform import NO_SIGNAL
from ringfence.policy import Policy
from ringfence.policy.fields import check_secret
from ringfence.result import Denial

if TYPE_CHECKING:
    from ringfence.network.messages import FromProxy, ProxySettings, ToProxy
    from ringfence.sandbox.session import Session

_SETTLE_TIME = 1.0
_MOST_SHORTAGES = 3  # tries to pass the listeners that failed for lack of descriptors
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")


def secret_values(policy: Policy) -> dict[str, str]:
    values = {}
    for name, secret in policy.secrets.items():
        if name in policy.env or name in policy.pass_env:
            raise PolicyError(f"secrets: {name} is also in env or pass_env; remove it there")
        if (value := secret.value or os.environ.get(name)) is None:
            raise PolicyError(f"secrets: {name} has no value; set that variable, or give a value")
        try:
            check_secret(value)
        except PolicyError as error:
            raise PolicyError(f"secrets: {name}: {error}") from None
        values[name] = value
    return values


def ends_tls(policy: Policy) -> bool:
    """Whether the proxy may have to read inside TLS."""
    # In a rule's normal form, only a rule for requests has a space.
    return bool(policy.secrets) or any(
        " " in rule for rule in policy.allow_hosts + policy.deny_hosts
    )


async def needs(policy: Policy, asks: bool) -> Needs:
    asks = asks and not policy.host_network
    if not (policy.allow_hosts or asks) or "wasm" in (policy.isolation, policy.backend):
        return network_config.NO_NEEDS
    from ringfence.network import process

    process.ensure()  # The proxy starts while the sandbox does.
    return Needs(asks, (await waiting.offload(_authority))[0] if ends_tls(policy) else "")


def _authority() -> tuple[str, str]:
    from ringfence.network import authority

    with loop.lock:  # Two threads must not make a certificate authority each.
        return authority.create()


class Egress:
    """Make it, and call every method that isn't a coroutine, with the loop's lock held."""

    def __init__(self, session: Session, values: dict[str, str]) -> None:
        self._session = session
        self._listeners = session.connection.box.listeners
        self._control: socket.socket | None = None
        self._asked = self._settled = self._shortages = 0
        self._condition = waiting.Condition()
        self._settings = self._settings_for(values)
        self._wait_for_use()

    def _settings_for(self, values: dict[str, str]) -> ProxySettings:
        session, policy, get = self._session, self._session.policy, os.environ.get
        port, login = session.connection.box.proxy or (network_config.EXPLICIT_PORT, "")
        return {
            "allow": policy.allow_hosts,
            "deny": policy.deny_hosts,
            "only": ("*",),
            "pins": dict(policy.pin_hosts),
            "secrets": [
                (name, session.job_specs.placeholders[name], value, policy.secrets[name].hosts)
                for name, value in values.items()
            ],
            "bandwidth": policy.bandwidth,
            "authority": _authority() if ends_tls(policy) else ("", ""),
            "trust": network_config.bundle(),
            "proxies": {name: get(name) or get(name.upper(), "") for name in _PROXY_VARIABLES},
            "asks": session.approver is not None,
            "reports_connections": session.reporter.has_listeners,
            "explicit_port": port,
            "login": login,
        }

    def close(self) -> None:
        for fd in self._listeners:
            loop.unwatch(fd)
        self._listeners = []
        self._drop_control()

    async def narrow(self, only: tuple[str, ...], deny: tuple[str, ...]) -> None:
        """Of the hosts that the policy allows, keep `only`, less `deny`. Cuts open connections."""
        with loop.lock:
            self._settings["only"] = only
            self._settings["deny"] = self._session.policy.deny_hosts + deny
            if not (control := self._control):
                return
            # The proxy drops the sandbox, and gets the new settings with the next connection.
            with contextlib.suppress(OSError):
                control.shutdown(socket.SHUT_WR)
        await self._condition.until(lambda: self._control is not control)

    async def settle(self) -> None:
        """Wait until the proxy has reported every denial so far."""
        with loop.lock:
            if not self._control:
                return
            self._asked = number = self._asked + 1
            self._send(("settle", number))
            timer = loop.later(
                _SETTLE_TIME, lambda: self._on_message(("settled", number)), lax=True
            )
        await self._condition.until(lambda: self._settled >= number or not self._control)
        timer.cancel()

    def _wait_for_use(self) -> None:
        for fd in self._listeners:
            loop.watch(fd, self._hand_over)

    def _hand_over(self, events: int) -> None:
        from ringfence.network import process

        for fd in self._listeners:
            loop.unwatch(fd)
        try:
            self._control = process.hand_over(self._listeners, self._settings)
        except OSError as error:
            self._shortages += error.errno in (errno.EMFILE, errno.ENFILE)
            if self._shortages < _MOST_SHORTAGES:
                loop.later(0.2, self._wait_for_use)
            else:  # Otherwise the program would wait, and be blamed for a timeout.
                self._session.connection.fail(f"the sandbox could not reach the proxy: {error}")
        else:
            self._shortages = 0
            loop.watch(self._control.fileno(), self._read)

    def _read(self, events: int) -> None:
        assert self._control
        try:
            message = self._control.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            message = b""
        if message:
            return self._on_message(marshal.loads(message))  # The proxy is trusted.
        # The proxy died. Open connections are lost, and the next one starts a new proxy.
        self._drop_control()
        loop.later(0.05, self._wait_for_use)

    def _on_message(self, message: FromProxy) -> None:
        session = self._session
        if message[0] == "denial":
            session.deny(Denial(*message[1:]))
        elif message[0] == "connection":
            session.reporter.emit("connection", host=message[1], port=message[2])
        elif message[0] == "settled":
            self._settled = max(self._settled, message[1])
            self._condition.notify_all()
        elif message[0] == "question" and session.approver:
            control, target = self._control, message[1]

            def answer(yes: bool) -> None:
                if control is self._control:
                    self._send(("answer", target, yes))

            session.approver.ask(Request("network", target), answer)

    def _send(self, message: ToProxy) -> None:
        if self._control:
            with contextlib.suppress(OSError):
                self._control.send(marshal.dumps(message), NO_SIGNAL)

    def _drop_control(self) -> None:
        if control := self._control:
            self._control = None
            loop.unwatch(control.fileno())
            with contextlib.suppress(OSError):
                control.shutdown(socket.SHUT_RDWR)  # A fork of the caller may hold the socket too.
            control.close()
            self._condition.notify_all()
