"""Images for tests: two real ones that .ci/install-image builds, and any that a test describes.

Both real ones set GREETING=hello and the working folder /app, and say their name in
/etc/test-image. "python" is Debian's with bash and coreutils; "busybox" is one static program.
"""

import hashlib
import io
import json
import os
import platform
import sys
import tarfile
from pathlib import Path

FOLDER = Path(os.environ.get("RINGFENCE_TEST_IMAGE", "/var/cache/ringfence-test-image"))
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
SETTINGS = {"Env": ["PATH=/usr/local/bin:/usr/bin:/bin", "GREETING=hello"], "WorkingDir": "/app"}
OCI = "application/vnd.oci.image"


def real(name):
    """The path of the archive "python" or "busybox"."""
    import pytest

    path = FOLDER / f"{name}.tar"
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("run .ci/install-image first")
    return str(path)


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def entry(name, data=b"", kind=tarfile.REGTYPE, **fields):
    """One member of a tar file, for `tar`."""
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, len(data)
    info.mode = 0o755 if kind == tarfile.DIRTYPE else 0o644
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def tar(*entries):
    made = io.BytesIO()
    with tarfile.open(fileobj=made, mode="w") as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return made.getvalue()


def config(layers, architecture=ARCHITECTURE, settings=SETTINGS):
    rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}
    described = {"architecture": architecture, "os": "linux", "config": settings, "rootfs": rootfs}
    return json.dumps(described).encode()


def describe(data, kind):
    return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data)}


def blobs(layers, compress=None, **how):
    """An image's manifest, and every blob of it by digest."""
    settings = config(layers, **how)
    packed = [compress(layer) if compress else layer for layer in layers]
    kind = "layer.v1.tar+gzip" if compress else "layer.v1.tar"
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": describe(settings, "config.v1+json"),
        "layers": [describe(layer, kind) for layer in packed],
    }
    text = json.dumps(manifest).encode()
    return text, {digest(blob): blob for blob in (text, settings, *packed)}


def write_layout(path, manifests, contents):
    index = {"schemaVersion": 2, "manifests": manifests}
    Path(path).write_bytes(
        tar(
            entry("oci-layout", b'{"imageLayoutVersion": "1.0.0"}'),
            entry("index.json", json.dumps(index).encode()),
            *(entry("blobs/" + name.replace(":", "/"), blob) for name, blob in contents.items()),
        )
    )
    return str(path)


def write_oci(path, *layers, **how):
    manifest, contents = blobs(layers, **how)
    return write_layout(path, [describe(manifest, "manifest.v1+json")], contents)


def write_saved(path, *layers, tags=(), **how):
    """An archive as `docker save` writes them."""
    settings = config(layers, **how)
    name = digest(settings).removeprefix("sha256:") + ".json"
    files = {f"{number}/layer.tar": layer for number, layer in enumerate(layers)}
    manifest = [{"Config": name, "RepoTags": list(tags), "Layers": list(files)}]
    files |= {name: settings, "manifest.json": json.dumps(manifest).encode()}
    Path(path).write_bytes(tar(*(entry(*file) for file in files.items())))
    return str(path)


if __name__ == "__main__":
    write_oci(sys.argv[2], Path(sys.argv[1]).read_bytes())
