"""Certificates for tests, as files and as contexts."""

import datetime
import itertools
import os
import ssl
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import trpc._blocking.server
import trpc._server.server
from trpc._transport import bind

HOSTS = ("localhost", "127.0.0.1", "::1", "192.0.2.1", "192.0.2.2")
LAST_YEAR = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=365)


class Authority:
    def __init__(self, folder):
        import trustme  # not at the top: a GPU host loads this module, and lacks trustme

        self._authority = trustme.CA()
        self._folder = Path(folder)
        self._numbers = itertools.count()
        #: Its own certificate, for those who are to trust it.
        self.file = str(self._folder / "authority.pem")
        self._authority.cert_pem.write_to_path(self.file)

    def issue(self, *hosts, **details):
        """The path of a file with a certificate and its private key."""
        path = str(self._folder / f"{next(self._numbers)}.pem")
        certificate = self._authority.issue_cert(*hosts or HOSTS, **details)
        certificate.private_key_and_cert_chain_pem.write_to_path(path)
        return path


def server_context(certificate, clients_from=None):
    """Takes paths. Given an authority's, it requires that clients have certificates from it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    if clients_from is not None:
        context.load_verify_locations(clients_from)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def client_context(authority, certificate=None):
    """Takes paths."""
    context = ssl.create_default_context(cafile=authority)
    if certificate is not None:
        context.load_cert_chain(certificate)
    return context


@contextmanager
def default_certificate(authority, certificate):
    """Lets a test that is written for any transport use tls:// without options.

    Clients find the authority among the system's roots, and servers are given the certificate.
    """

    def bind_with_certificate(address, settings):
        if address.scheme == "tls" and settings.tls is None:
            settings = replace(settings, tls=server_context(certificate))
        return bind(address, settings)

    with (
        patch.dict(os.environ, SSL_CERT_FILE=authority, TEST_CERTIFICATE=certificate),
        patch.object(trpc._server.server, "bind", bind_with_certificate),
        patch.object(trpc._blocking.server, "bind", bind_with_certificate),
    ):
        yield
