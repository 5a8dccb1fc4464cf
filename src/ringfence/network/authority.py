"""The certificate authority for hosts whose TLS the proxy terminates.

The caller creates it and the proxy process signs with it. Its key is never written to disk.
"""

import contextlib
import datetime
import functools
import ipaddress
import os
import ssl
from collections.abc import Iterator

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
_PEM = serialization.Encoding.PEM


@functools.cache
def create() -> tuple[str, str]:
    """The authority's certificate and key in PEM, made once for each process."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = _named(f"ringfence {os.urandom(4).hex()}")
    certificate = (
        _builder(name, name, key, days=3650)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_SIGNS_CERTIFICATES, critical=True)
        .sign(key, hashes.SHA256())
    )
    return certificate.public_bytes(_PEM).decode(), _export(key).decode()


@functools.lru_cache(maxsize=256)
def server_context(authority: tuple[str, str], host: str, day: int) -> ssl.SSLContext:
    """A TLS context that serves as `host`. `day` expires the cache before the certificate."""
    issuer = x509.load_pem_x509_certificate(authority[0].encode())
    signer = serialization.load_pem_private_key(authority[1].encode(), None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    key = ec.generate_private_key(ec.SECP256R1())
    try:
        subject: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        subject = x509.DNSName(host)
    certificate = (
        _builder(_named(host[-64:]), issuer.subject, key, days=30)
        .add_extension(x509.SubjectAlternativeName([subject]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
        .sign(signer, hashes.SHA256())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    with _path_to(certificate.public_bytes(_PEM)) as public, _path_to(_export(key)) as private:
        context.load_cert_chain(public, private)
    return context


@contextlib.contextmanager
def _path_to(data: bytes) -> Iterator[str]:
    """A path to `data`, for `ssl`, which takes only paths. `data` must fit in a pipe."""
    out, into = os.pipe()
    with open(out, "rb"):
        with open(into, "wb") as pipe:
            pipe.write(data)
        yield f"/dev/fd/{out}"


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + days * day
    )
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _export(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
