"""Server verification: by the system's certificate authorities, or by a pinned certificate."""

import base64
import hashlib
import ssl

_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME


def compute_certificate_fingerprint(certificate_pem: str) -> str:
    """Return the first 32 hex digits of the SHA-256 of the PEM text's first certificate."""
    body = certificate_pem.partition("-----BEGIN CERTIFICATE-----")[2].partition("-----")[0]
    return hashlib.sha256(base64.b64decode(body)).hexdigest()[:32]


def create_client_context(pinned_pem: str | None) -> ssl.SSLContext:
    if pinned_pem is None:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=pinned_pem)
    # The certificate is pinned, so skip the checks of its host names and validity dates. The local
    # clock may be wrong.
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN | _NO_CHECK_TIME
    return context
