"""The self-signed TLS certificate that `serve` generates for a non-loopback host."""

import ipaddress
import socket
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from probetrack.network import TlsFiles
from probetrack.runtime.server_discovery import write_private_file

# Clients pin the certificate, so it must never need renewal or depend on a correct clock.
_NOT_VALID_BEFORE = datetime(2020, 1, 1, tzinfo=UTC)
_NOT_VALID_AFTER = datetime(2099, 12, 31, tzinfo=UTC)


def ensure_certificate(data_dir: Path, hosts: Iterable[str]) -> TlsFiles:
    """Return the certificate in `data_dir`, generating it for `hosts` if there is none."""
    tls = TlsFiles(data_dir / "tls" / "certificate.pem", data_dir / "tls" / "key.pem")
    if not tls.certificate.exists():
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = ec.generate_private_key(ec.SECP256R1())
        encoding = serialization.Encoding.PEM
        key_pem = key.private_bytes(
            encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        certificate_pem = _build_certificate(key, hosts).public_bytes(encoding)
        write_private_file(tls.key, key_pem.decode())
        write_private_file(tls.certificate, certificate_pem.decode())
    return tls


def compute_fingerprint(certificate_pem: str) -> str:
    """Return the SHA-256 digest of the first certificate in hex, as browsers display it."""
    certificate = x509.load_pem_x509_certificate(certificate_pem.encode())
    return certificate.fingerprint(hashes.SHA256()).hex()


def _build_certificate(key: ec.EllipticCurvePrivateKey, hosts: Iterable[str]) -> x509.Certificate:
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "probetrack")])
    names = dict.fromkeys([socket.gethostname(), "localhost", "127.0.0.1", "::1", *hosts])
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(_NOT_VALID_BEFORE)
        .not_valid_after(_NOT_VALID_AFTER)
        .add_extension(x509.SubjectAlternativeName(map(_parse_host, names)), critical=False)
        # ca=False: a client that trusts it does not trust certificates signed with its key.
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )


def _parse_host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())
