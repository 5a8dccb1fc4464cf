"""Converts the registry's sandboxes and snapshots into the replies of the control API."""

from __future__ import annotations

from datetime import UTC, datetime

from ringfence.server.e2b import schemas
from ringfence.server.e2b.registry import RegisteredSandbox, Registry
from ringfence.server.e2b.store import Record
from ringfence.server.http import as_http


def connection(registry: Registry, entry: RegisteredSandbox) -> schemas.Connection:
    record = entry.record
    return schemas.Connection(
        sandbox_id=record.id,
        template_id=record.template,
        client_id=registry.name,
        alias=record.template,
        envd_access_token=record.token,
        traffic_access_token=record.token,  # The SDKs send only this one to /contexts.
    )


def info(registry: Registry, entry: RegisteredSandbox) -> schemas.Info:
    record = entry.record
    template = registry.template_of(record)
    policy, network, retention = template.policy, record.network, record.retention
    is_kept = entry.instance or retention is None
    return schemas.Info(
        sandbox_id=record.id,
        template_id=record.template,
        client_id=registry.name,
        alias=record.template,
        state="running" if entry.instance else "paused",
        started_at=_moment(record.started),
        end_at=_moment(record.ends),
        cpu_count=record.cpu_count or template.cpu_count,
        memory_mb=record.memory_mb or (policy.memory or 0) >> 20,
        disk_size_mb=(policy.disk or 0) >> 20,
        metadata=record.metadata,
        allow_internet_access=bool(policy.allow_hosts)
        and network.allow_internet_access is not False,
        network=schemas.Network(network.allow_out, network.deny_out),
        lifecycle=schemas.Lifecycle("pause" if record.auto_pause else "kill", record.auto_resume),
        paused_retention_seconds=retention,
        expires_at=None if is_kept else _moment(record.ends + (retention or 0)),
    )


def metrics(registry: Registry, entry: RegisteredSandbox) -> list[schemas.Metric]:
    """The sandbox's recent usage samples. A paused sandbox has none."""
    if not (instance := entry.instance):
        return []
    policy, cores = instance.box.policy, info(registry, entry).cpu_count
    return [
        schemas.Metric(
            timestamp=_moment(sample.time),
            timestamp_unix=int(sample.time),
            cpu_count=cores,
            cpu_used_pct=round(min(100.0, 100 * sample.cores / cores), 2),
            mem_used=sample.memory,
            mem_total=policy.memory or 0,
            mem_cache=0,
            disk_used=sample.disk,
            disk_total=policy.disk or 0,
        )
        for sample in instance.samples
    ]


def snapshot(record: Record) -> schemas.Snapshot:
    return schemas.Snapshot(record.id, [record.name] if record.name else [])


def forked(registry: Registry, outcome: RegisteredSandbox | BaseException) -> schemas.Forked:
    if isinstance(outcome, RegisteredSandbox):
        return schemas.Forked(sandbox=connection(registry, outcome))
    error = as_http(outcome)
    return schemas.Forked(error=schemas.Error(error.status, error.message))


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
