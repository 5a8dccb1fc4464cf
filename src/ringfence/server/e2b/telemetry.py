"""Prometheus metrics and OpenTelemetry spans. Labels are only route patterns and statuses."""

from __future__ import annotations

import time
from collections.abc import Callable

import prometheus_client as prometheus
from opentelemetry import propagate, trace
from opentelemetry.context import Context
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ringfence import __version__
from ringfence.server.e2b.registry import Registry

_CLIENT_CLOSED = 499  # What nginx calls a client that left before its answer.


class Telemetry:
    def __init__(self, registry: Registry) -> None:
        self._collectors = collectors = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=collectors)
        self._requests = prometheus.Counter(
            "ringfence_requests", "Requests answered", ["route", "status"], registry=collectors
        )
        self._times = prometheus.Histogram(
            "ringfence_request_seconds", "Time to a response's end", ["route"], registry=collectors
        )
        self._tracer = trace.get_tracer("ringfence", __version__)
        accounts = registry.accounts.values()

        def gauge(name: str, text: str, read: Callable[[], float]) -> None:
            prometheus.Gauge(f"ringfence_{name}", text, registry=collectors).set_function(read)

        def stored(kind: str) -> int:
            return sum(each.kind == kind for one in accounts for each in one.stored.values())

        gauge("sandboxes_running", "Sandboxes running", lambda: sum(a.running for a in accounts))
        gauge("sandboxes_paused", "Sandboxes paused", lambda: stored("sandbox"))
        gauge("snapshots", "Snapshots stored", lambda: stored("snapshot"))
        gauge(
            "stored_bytes",
            "The size of snapshots and paused sandboxes",
            lambda: sum(each.size for one in accounts for each in one.stored.values()),
        )

    def exposition(self) -> bytes:
        return prometheus.generate_latest(self._collectors)

    async def observe(
        self, route: str, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        status, start = _CLIENT_CLOSED, time.monotonic()

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        headers = Headers(scope=scope)
        # From nothing, since asyncio may hand this task the context of an earlier request.
        parent = propagate.extract(headers, Context()) if "traceparent" in headers else Context()
        # An exception's text could hold what a client sent.
        with self._tracer.start_as_current_span(
            route, parent, trace.SpanKind.SERVER, record_exception=False
        ) as span:
            try:
                await app(scope, receive, noting)
            finally:
                span.set_attribute("http.response.status_code", status)
                if status >= 500:
                    span.set_status(trace.StatusCode.ERROR)
                self._requests.labels(route, status).inc()
                self._times.labels(route).observe(time.monotonic() - start)
