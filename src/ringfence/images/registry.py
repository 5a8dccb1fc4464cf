"""Fetches an image with skopeo or a container engine, which know the user's logins and mirrors."""

import contextlib
import os
import re
import stat
import subprocess
import tempfile
import time

from ringfence import safefs
from ringfence.errors import PolicyError, Unavailable
from ringfence.images import streams
from ringfence.images.formats import host_architecture
from ringfence.images.limits import MAX_SIZE, BadImage, Progress
from ringfence.policy import format_size

STALL_TIME = 120  # seconds in which nothing arrives
ENGINE_TIME = 3600  # an engine doesn't show what has arrived
_MAX_REFERENCE = 512
_REFERENCE = re.compile(
    r"(?P<name>(?:(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-f:]+\])(?::\d+)?/)?[a-z0-9][a-z0-9._/-]*)"
    r"(?P<tag>:\w[\w.-]{0,127})?(?P<digest>@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?/")


def normal(reference: str) -> str:
    """The one spelling of a reference: with its digest if it has one, or else a tag."""
    if len(reference) > _MAX_REFERENCE or not (parts := _REFERENCE.fullmatch(reference)):
        raise PolicyError(
            f'image: {reference[:100]!r} is not a reference like "python:3.12-slim"; a path '
            'starts with "/" or "./"'
        )
    return parts["name"] + (parts["digest"] or parts["tag"] or ":latest")


def fetch(reference: str, work: str, progress: Progress) -> str:
    """Returns an archive or a layout in `work`."""
    place = f"{work}/pulled"
    if skopeo := streams.find_program("skopeo"):
        platform = ["--override-os=linux", f"--override-arch={host_architecture()}"]
        # As in Docker, a registry on this machine needs no certificate.
        plain = ["--src-tls-verify=false"] * bool(_LOOPBACK.match(reference))
        copy = ["copy", "--quiet", "--remove-signatures", *plain, f"docker://{reference}"]
        _run([skopeo, *platform, *copy, "oci:pulled:image"], work, STALL_TIME, progress)
    elif engine := streams.find_program("docker") or streams.find_program("podman"):
        _run([engine, "pull", "--quiet", reference], work, ENGINE_TIME, progress)
        _run([engine, "save", "--output", place, reference], work, ENGINE_TIME, progress)
    else:
        raise Unavailable(
            f"image: {reference} is not in the store, and nothing here can pull it; install "
            "skopeo, or use `ringfence image import`"
        )
    return place


def _run(command: list[str], work: str, patience: float, progress: Progress) -> None:
    with tempfile.TemporaryFile(dir=work) as log:
        child = subprocess.Popen(
            command, cwd=work, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            _watch(child, work, patience, progress)
        finally:
            child.kill()
            child.wait()
        if child.returncode:
            log.seek(max(0, log.tell() - 2000))
            said = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            said = re.sub(r'^.*level=fatal msg="(.*)"$', r"\1", said).replace('\\"', "")
            raise BadImage(
                f"{os.path.basename(command[0])} could not pull it ({said[-500:]!r}); check the "
                "name, and that the registry can be reached and you are logged in"
            )


def _watch(child: subprocess.Popen[bytes], work: str, patience: float, progress: Progress) -> None:
    size, since = 0, time.monotonic()
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(0.1)
            return
        if (now := _size(work)) != size:
            size, since = now, time.monotonic()
        progress("Pulling", size, None)
        if size > MAX_SIZE:
            raise BadImage(f"it is larger than {format_size(MAX_SIZE)}, which is the limit")
        if time.monotonic() - since > patience:
            raise BadImage(f"nothing came from the registry for {patience:g} s; try again")


def _size(folder: str) -> int:
    return sum(found.st_size for *_, found in safefs.walk(folder) if stat.S_ISREG(found.st_mode))
