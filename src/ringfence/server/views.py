"""A fleet's sandboxes and snapshots, in the shapes that the control routes answer with."""

from __future__ import annotations

from datetime import UTC, datetime

from ringfence.server import shapes
from ringfence.server.accounts import Entry
from ringfence.server.errors import as_http
from ringfence.server.fleet import Fleet
from ringfence.server.store import Record


def connection(fleet: Fleet, entry: Entry) -> shapes.Connection:
    record = entry.record
    return shapes.Connection(
        sandbox_id=record.id,
        template_id=record.template,
        client_id=fleet.name,
        alias=record.template,
        envd_access_token=record.token,
        traffic_access_token=record.token,  # The SDKs send only this one to /contexts.
    )


def info(fleet: Fleet, entry: Entry) -> shapes.Info:
    record = entry.record
    template = fleet.template_of(record)
    policy, network, retention = template.policy, record.network, record.retention
    is_kept = entry.hosted or retention is None
    return shapes.Info(
        sandbox_id=record.id,
        template_id=record.template,
        client_id=fleet.name,
        alias=record.template,
        state="running" if entry.hosted else "paused",
        started_at=_moment(record.started),
        end_at=_moment(record.ends),
        cpu_count=record.cpu_count or template.cpu_count,
        memory_mb=record.memory_mb or (policy.memory or 0) >> 20,
        disk_size_mb=(policy.disk or 0) >> 20,
        metadata=record.metadata,
        allow_internet_access=bool(policy.allow_hosts)
        and network.allow_internet_access is not False,
        network=shapes.Network(network.allow_out, network.deny_out),
        lifecycle=shapes.Lifecycle("pause" if record.auto_pause else "kill", record.auto_resume),
        paused_retention_seconds=retention,
        expires_at=None if is_kept else _moment(record.ends + (retention or 0)),
    )


def metrics(fleet: Fleet, entry: Entry) -> list[shapes.Metric]:
    """A paused sandbox has none."""
    if not (hosted := entry.hosted):
        return []
    policy, cores = hosted.box.policy, info(fleet, entry).cpu_count
    return [
        shapes.Metric(
            timestamp=_moment(reading.time),
            timestamp_unix=int(reading.time),
            cpu_count=cores,
            cpu_used_pct=round(min(100.0, 100 * reading.cores / cores), 2),
            mem_used=reading.memory,
            mem_total=policy.memory or 0,
            mem_cache=0,
            disk_used=reading.disk,
            disk_total=policy.disk or 0,
        )
        for reading in hosted.readings
    ]


def snapshot(record: Record) -> shapes.Snapshot:
    return shapes.Snapshot(record.id, [record.name] if record.name else [])


def forked(fleet: Fleet, outcome: Entry | BaseException) -> shapes.Forked:
    if isinstance(outcome, Entry):
        return shapes.Forked(sandbox=connection(fleet, outcome))
    error = as_http(outcome)
    return shapes.Forked(error=shapes.Error(error.status, error.message))


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
