"""The JSON of the control routes, as E2B's SDKs send and expect it."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

ENVD_VERSION = "0.6.4"  # The oldest with which the SDKs use every feature.
# The SDKs make a port's address from this. Left out, they would send its traffic to E2B.
NO_DOMAIN = "ringfence-has-no-port-urls.invalid"

Seconds = Annotated[int, Meta(ge=0, le=100 * 366 * 86400)]
Cores = Annotated[int, Meta(ge=1, le=1 << 16)]
Mebibytes = Annotated[int, Meta(ge=1, le=1 << 30)]
Hosts = Annotated[list[Annotated[str, Meta(max_length=300)]], Meta(max_length=256)]


class _Request(Struct, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    """A request's body. An unknown field is refused, since it might ask for confinement."""


class Network(_Request):
    allow_out: Hosts | None = None
    deny_out: Hosts | None = None
    allow_internet_access: bool | None = field(default=None, name="allow_internet_access")
    rules: Any = None
    egress_proxy: Any = None
    dns_servers: Any = None
    mask_request_host: Any = None
    https_ports: Any = None
    allow_public_traffic: bool | None = None
    expose_localhost_ports: bool | None = None


class AutoResume(_Request):
    enabled: bool = False


class Connect(_Request):
    timeout: Seconds | None = None
    cpu_count: Cores | None = None
    memory_mb: Mebibytes | None = field(default=None, name="memoryMB")
    auto_pause: bool | None = None
    memory: bool | None = None


class Create(_Request):
    template: str = field(default="base", name="templateID")
    timeout: Seconds | None = None
    cpu_count: Cores | None = None
    memory_mb: Mebibytes | None = field(default=None, name="memoryMB")
    auto_pause: bool = False
    auto_pause_memory: bool | None = None
    auto_resume: AutoResume | None = None
    paused_retention_seconds: Seconds | None = None
    secure: bool | None = None
    allow_internet_access: bool | None = field(default=None, name="allow_internet_access")
    network: Network | None = None
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    mcp: Any = None
    iam: Any = None
    volume_mounts: Any = None


class Timeout(_Request):
    timeout: Seconds


class Retention(_Request):
    paused_retention_seconds: Seconds | None = None


class Pause(_Request):
    memory: bool | None = None
    require_healthy_guest: bool | None = None


class TakeSnapshot(_Request):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_./:-]{0,127}$")] | None = None
    memory: bool | None = None


class Fork(_Request):
    timeout: Seconds | None = None
    count: Annotated[int, Meta(ge=1, le=20)] = 1


class Error(Struct):
    code: int
    message: str


class _SandboxReply(Struct, rename="camel", kw_only=True):
    sandbox_id: str = field(name="sandboxID")
    template_id: str = field(name="templateID")
    client_id: str = field(name="clientID")
    alias: str
    envd_version: str = ENVD_VERSION
    domain: str = NO_DOMAIN


class Connection(_SandboxReply, kw_only=True):
    envd_access_token: str
    traffic_access_token: str


class Lifecycle(Struct, rename="camel"):
    on_timeout: Literal["kill", "pause"]
    auto_resume: bool


class Info(_SandboxReply, kw_only=True):
    state: Literal["running", "paused"]
    started_at: datetime
    end_at: datetime
    cpu_count: int
    memory_mb: int = field(name="memoryMB")
    disk_size_mb: int = field(name="diskSizeMB")
    metadata: dict[str, str]
    allow_internet_access: bool
    network: Network
    lifecycle: Lifecycle
    paused_retention_seconds: int | None
    expires_at: datetime | None


class Forked(Struct, omit_defaults=True):
    sandbox: Connection | None = None
    error: Error | None = None


class Snapshot(Struct):
    snapshot_id: str = field(name="snapshotID")
    names: list[str]


class Metric(Struct, rename="camel"):
    timestamp: datetime
    timestamp_unix: int
    cpu_count: int
    cpu_used_pct: float
    mem_used: int
    mem_total: int
    mem_cache: int
    disk_used: int
    disk_total: int
