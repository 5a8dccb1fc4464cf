"""The certificates that the caller trusts, for programs inside and for the proxy."""

import contextlib
import functools
import os
import re

VARIABLES = (
    "SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS PIP_CERT"
).split()
_SYSTEM = (
    "/etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/ca-bundle.pem "
    "/etc/ssl/cert.pem"
).split()
_LARGEST = 4 << 20
# Only certificates are taken, since such a file may hold a key as well.
_CERTIFICATE = r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----"


def bundle() -> str:
    """The system's certificates, and those that the caller's variables name, as PEM."""
    files = []
    named = {os.environ.get(name) for name in (*VARIABLES, "SSL_CERT_DIR")} - {
        None,
        "/etc/ssl/certs",
    }
    for path in sorted({_system_file(), *named}, key=str):
        with contextlib.suppress(OSError):
            found = os.stat(path or "")
            files.append((path, found.st_ino, found.st_ctime_ns))
    return _read(tuple(files))


def variables(path: str) -> dict[str, str]:
    """Those that lead a sandbox's programs to the bundle at `path`."""
    return dict.fromkeys((*VARIABLES, "AWS_CA_BUNDLE", "DENO_CERT"), path)


@functools.cache
def _system_file() -> str:
    return next(filter(os.path.exists, _SYSTEM), "")


@functools.lru_cache(maxsize=8)
def _read(files: tuple[tuple[str, int, int], ...]) -> str:
    found: dict[str, None] = {}
    for top, *_ in files:
        paths = [top]
        with contextlib.suppress(OSError):  # It is a file, or is closed to us.
            paths = [f"{top}/{name}" for name in os.listdir(top)]
        for path in filter(os.path.isfile, paths):
            with contextlib.suppress(OSError), open(path, encoding="latin-1") as file:
                found.update(dict.fromkeys(re.findall(_CERTIFICATE, file.read(_LARGEST))))
    return "".join(f"{certificate}\n" for certificate in found)
