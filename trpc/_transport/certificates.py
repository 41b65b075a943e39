"""From the files of certificates to the context that `tls=` takes."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

_Path = str | os.PathLike[str]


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
        with _reading(files, "are both in PEM format, and do they belong together?"):
            context.load_cert_chain(cert, key)
    return context


@contextmanager
def _reading(what: str, hint: str) -> Iterator[None]:
    """The errors of `ssl` name no file."""
    try:
        yield
    except ssl.SSLError as error:
        raise ValueError(f"cannot use {what}: {hint}") from error
    except OSError as error:
        raise OSError(error.errno, f"cannot read {what}: {error.strerror}") from None
