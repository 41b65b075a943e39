"""From the files of certificates to the context that `tls=` takes."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

_Path = str | os.PathLike[str]
_HAS_EXPIRED = 10  # OpenSSL's X509_V_ERR_CERT_HAS_EXPIRED


def read_tls(
    cert: _Path | None = None, key: _Path | None = None, ca: _Path | None = None, *, server: bool
) -> ssl.SSLContext | None:
    """A context for `tls=`, from PEM files. None if no file is given.

    `cert` is this side's certificate, and `key` its private key, unless that is in the same file.
    `ca` holds the authorities to trust. Given that, a server requires clients' certificates, and a
    client trusts those authorities in place of the system's.
    """
    if cert is None and key is None and ca is None:
        return None
    if cert is None and (server or key is not None):
        raise ValueError(f"{'a server' if server else 'a private key'} needs its TLS certificate")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    if ca is not None:
        with _reading(f"the authorities in {os.fspath(ca)!r}", "is it in PEM format?"):
            context.load_verify_locations(ca)
        context.verify_mode = ssl.CERT_REQUIRED
    elif not server:
        context.load_default_certs()
    if cert is not None:
        files = f"the certificate {os.fspath(cert)!r} with its key in {os.fspath(key or cert)!r}"
        hint = "are both in PEM format, and do they belong together?"
        if key is None and _lacks_key(cert):
            hint = "that file has no private key; give --tls-key, or key= to read_tls"
        with _reading(files, hint):
            # Without a function to ask, OpenSSL would prompt on the terminal.
            context.load_cert_chain(cert, key, partial(_refuse_encrypted, key or cert))
        if server and _has_expired(context):
            raise ValueError(
                f"the certificate {os.fspath(cert)!r} has expired, so clients would refuse it; "
                "renew it, or check this host's clock"
            )
    return context


def _lacks_key(cert: _Path) -> bool:
    if not (os.path.isfile(cert) and os.access(cert, os.R_OK)):  # a pipe can be read only once
        return False
    content = Path(cert).read_bytes()
    return b"CERTIFICATE-----" in content and b"PRIVATE KEY-----" not in content


def _refuse_encrypted(key: _Path) -> NoReturn:
    raise ValueError(
        f"the private key in {os.fspath(key)!r} is encrypted; decrypt it with "
        f"`openssl pkey -in {os.fspath(key)} -out plain.key`, and give that file as the key"
    )


def _has_expired(server: ssl.SSLContext) -> bool:
    """`ssl` does not show a context's own certificate, so a client in memory has to judge it."""
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname = False
    client.verify_mode = ssl.CERT_NONE
    try:
        # The client comes to trust this very certificate, since we may not have its authority's.
        client.load_verify_locations(cadata=_fetch_certificate(client, server))
        client.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        client.verify_mode = ssl.CERT_REQUIRED
        _fetch_certificate(client, server)
    except ssl.SSLError as error:  # any other fault is for real clients to judge
        return getattr(error, "verify_code", None) == _HAS_EXPIRED
    return False


def _fetch_certificate(client: ssl.SSLContext, server: ssl.SSLContext) -> bytes | None:
    to_client, to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
    near = client.wrap_bio(to_client, to_server)
    far = server.wrap_bio(to_server, to_client, server_side=True)
    for side in (near, far):
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    near.do_handshake()  # in TLS 1.3, a client is done after one round trip
    return near.getpeercert(binary_form=True)


@contextmanager
def _reading(what: str, hint: str) -> Iterator[None]:
    """The errors of `ssl` name no file."""
    try:
        yield
    except ssl.SSLError as error:
        raise ValueError(f"cannot use {what}: {hint}") from error
    except OSError as error:
        raise OSError(error.errno, f"cannot read {what}: {error.strerror}") from None
