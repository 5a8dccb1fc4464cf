"""What the caller and a Ray worker send each other: a policy and a job out, a report back."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from ringfence import waiting
from ringfence.batch.engine import JobArguments
from ringfence.errors import PolicyError
from ringfence.policy import Policy, Secret, format_size
from ringfence.policy.hosts import parse_rule
from ringfence.policy.kinds import quote
from ringfence.result import Result
from ringfence.sandbox import egress, job_specs
from ringfence.sandbox.files import transfer

MAX_SENT = 256 << 20  # Bytes read from the caller's disk for one job.
# Ray listens on every address of a node, at ports that it picks as it goes, but never below this.
FIRST_RAY_PORT = 1024
_LOOPBACK = ("localhost", "127.0.0.0/8", "::1")


class PackedJob(JobArguments, total=False):
    """A job that names no path of the caller's machine."""

    snapshot_data: bytes | None
    """The content of the file that `snapshot` named."""


class JobReport(NamedTuple):
    """A worker's answer to one job."""

    result: Result
    events: list[tuple[str, dict[str, object]]]
    """Each event's kind and data, for the caller's audit log."""


def policy_for_nodes(policy: Policy) -> Policy:
    """Resolve all that the policy takes from the caller's machine, or raise if that can't be."""
    _refuse_paths(policy)
    _refuse_routes_to_ray(policy)
    fields: dict[str, object] = {}
    if policy.secrets:
        fields["secrets"] = {
            name: Secret(policy.secrets[name].hosts, value)
            for name, value in egress.secret_values(policy).items()
        }
    if policy.pass_env:
        fields |= {"env": job_specs.variables(policy), "pass_env": ()}
    if policy.audit:
        fields["audit"] = None  # The caller writes the log.
    return policy.replace(**fields) if fields else policy


def deny_nodes(policy: Policy, addresses: Iterable[str]) -> Policy:
    """Add the cluster's machines to `deny_hosts`, in case Ray was given a low port."""
    return policy.merge(deny_hosts=(*_LOOPBACK, *addresses)) if policy.allow_hosts else policy


def _refuse_paths(policy: Policy) -> None:
    fixes = {
        "workspace": 'send it in each job\'s "files" or "snapshot"',
        "read": 'send it in each job\'s "files"',
        "write": 'bring files back with each job\'s "collect"',
        "image": "name an image in a registry",
        "seccomp": 'use "default"',
    }
    for name, fix in fixes.items():
        value = getattr(policy, name)
        for path in value if isinstance(value, tuple) else [value]:
            if path and os.path.isabs(path):
                raise PolicyError(
                    f"{name}: {quote(path)} is a path of this machine, and would be something else "
                    f"on a Ray node; {fix}, or use the local engine"
                )


def _refuse_routes_to_ray(policy: Policy) -> None:
    danger = "could reach Ray's own ports, which run any code that they are sent"
    if policy.host_network:
        raise PolicyError(f"host_network: a sandbox {danger}; use allow_hosts")
    for rule in policy.allow_hosts:
        if max(parse_rule(rule).ports) >= FIRST_RAY_PORT:
            raise PolicyError(
                f"allow_hosts: {quote(rule)} {danger}; use a port below {FIRST_RAY_PORT}, "
                "or the local engine"
            )


async def pack(job: JobArguments) -> PackedJob:
    """The job, with each of the caller's paths replaced by its content."""
    files = transfer.check_files(job.get("files", {}))
    packed: PackedJob = {**job, "files": files, "snapshot_data": None}
    if "snapshot" in job or any(isinstance(content, os.PathLike) for content in files.values()):
        await waiting.offload(partial(_read_paths, packed, files))
    return packed


def _read_paths(job: PackedJob, files: dict[str, transfer.Content]) -> None:
    """Replace each path in `job`, and in its `files`, by its content."""
    left = MAX_SENT

    def take(key: str, pieces: Iterator[bytes]) -> bytes:
        nonlocal left
        taken = []
        try:
            for piece in pieces:
                if (left := left - len(piece)) < 0:
                    raise PolicyError(
                        f"{key}: a job can take at most {format_size(MAX_SENT)} to a Ray node; "
                        "put large inputs in an image"
                    )
                taken.append(piece)
        except OSError as error:
            raise transfer.refusal(key, error) from None
        return b"".join(taken)

    for name, content in files.items():
        if isinstance(content, os.PathLike):
            files[name] = transfer.Packed(take("files", transfer.pack({name: content})))
    if "snapshot" in job:
        job["snapshot_data"] = take("snapshot", _pieces(os.fspath(job.pop("snapshot"))))


def _pieces(snapshot: str) -> Iterator[bytes]:
    if not os.path.isfile(snapshot):
        raise PolicyError(f"snapshot: {quote(snapshot)} is no file; check the path")
    with open(snapshot, "rb") as file:
        yield from iter(partial(file.read, 1 << 20), b"")
