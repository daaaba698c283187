"""TLS to the broker."""

import ssl
from pathlib import Path

from router.errors import InputError

STRICT_REFUSALS = ("key usage", "key identifier", "basic constraints", "invalid ca certificate")
"""What OpenSSL says under the strict checks that Python makes from 3.13 on."""


def tls_context(ca_file: Path | None, cert: Path | None, key: Path | None) -> ssl.SSLContext:
    if key and not cert:
        raise InputError("--key-file needs --cert-file")
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(f"{ca_file}: not a usable CA file: {error.strerror}") from None
    if cert:
        try:
            context.load_cert_chain(cert, key, password="")
        except OSError as error:
            raise InputError(
                f"{cert}: not a usable certificate and key: {error.strerror}"
            ) from None
    return context


def with_cure(failure: str) -> str:
    said = failure.lower()
    if "certificate verify failed" in said and any(each in said for each in STRICT_REFUSALS):
        return (
            f"{failure}. Make the CA's certificate again, from the same key, adding"
            " `-addext keyUsage=critical,keyCertSign,cRLSign` to `openssl req`;"
            " docs/operations.md has the whole recipe"
        )
    return failure
