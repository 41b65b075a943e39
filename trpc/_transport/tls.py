"""`tls://`: listening, dialling, and saying why a handshake failed."""

import errno
import os
import socket
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import anyio

from .._errors import ProtocolError, RPCAuthError
from .._limits import KIB
from .._runtime import Runtime, run_in_thread
from . import forks
from .address import Address
from .base import Link, TransportSettings
from .greeting import Greeting
from .handshakes import Handshakes
from .stream import StreamDialer, StreamListener
from .tls_link import TlsLink

# Ample for a chain of certificates. OpenSSL keeps what a client has sent until its handshake ends.
_LONGEST_CLIENT_GREETING = 32 * KIB
# Then the host's next address is tried, or the same one afresh.
_LONGEST_CONNECT = 3.0

_WHOM_IT_TRUSTS = {
    "client": "a client trusts the system's authorities, unless --tls-ca or tls= names one",
    "server": "a server trusts the authorities that its --tls-ca or tls= names",
}
_WRONG_PURPOSE = "is not meant for a {0}; issue it with extendedKeyUsage={0}Auth"

# What the alert of a peer means, by the end of OpenSSL's name for it.
_ALERTS = {
    "CERTIFICATE_EXPIRED": "the {own}'s certificate has expired",
    "CERTIFICATE_REVOKED": "the {own}'s certificate has been revoked",
    "UNKNOWN_CA": "the {own}'s certificate comes from an authority that it does not trust",
    "CERTIFICATE_REQUIRED": "the {own} has no certificate; give it one",
    "BAD_CERTIFICATE": "the {own}'s certificate names another host, or is not valid yet",
    "UNSUPPORTED_CERTIFICATE": "the {own}'s certificate " + _WRONG_PURPOSE.format("{own}"),
    "DECRYPT_ERROR": "the {own}'s certificate was not signed by the authority that it names",
    "PROTOCOL_VERSION": "they have no version of TLS in common",
    "HANDSHAKE_FAILURE": "one of them lacks a certificate, or they have no cipher in common",
}
_NOT_TLS = {"WRONG_VERSION_NUMBER", "HTTP_REQUEST", "UNKNOWN_PROTOCOL", "PACKET_LENGTH_TOO_LONG"}

_loading_locks: dict[int, threading.Lock] = {}


def check_context(address: Address, context: ssl.SSLContext | None, *, is_server: bool) -> None:
    if context is None:
        if is_server:
            raise ValueError(
                f"{address} needs a certificate; pass tls=, an ssl.SSLContext that has loaded one"
            )
    elif is_server and (context.protocol == ssl.PROTOCOL_TLS_CLIENT or context.check_hostname):
        raise ValueError(
            f"the context for {address} is a client's; make a server's with "
            "ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)"
        )
    elif is_server and context.post_handshake_auth:
        raise ValueError(
            f"the context for {address} would not ask clients for their certificates; turn its "
            "post_handshake_auth off"
        )
    elif not is_server and context.protocol == ssl.PROTOCOL_TLS_SERVER:
        raise ValueError(
            f"the context for {address} is a server's; make a client's with "
            "ssl.create_default_context()"
        )


@contextmanager
def _explaining_refusals(own: str, peer: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        why = error.verify_message.rstrip(".")
        if "issuer" in why or "self" in why or "signature" in why:
            why = f"it comes from an authority that the {own} does not trust ({why})"
            why += f"; {_WHOM_IT_TRUSTS[own]}"
        elif "purpose" in why:
            why = "it " + _WRONG_PURPOSE.format("server" if own == "client" else "client")
        raise RPCAuthError(f"the certificate of the {peer} was refused: {why}") from None
    except (ssl.SSLZeroReturnError, ssl.SSLEOFError):
        raise ConnectionResetError("the peer hung up during the handshake") from None
    except ssl.SSLError as error:
        reason = getattr(error, "reason", None) or str(error)
        if reason in _NOT_TLS:
            raise ProtocolError("the peer does not speak TLS (is it on tcp://?)") from None
        _, is_alert, alert = reason.partition("_ALERT_")
        why = (alert or reason).replace("_", " ").lower()
        if not is_alert:
            raise RPCAuthError(f"the TLS handshake with the {peer} failed: {why}") from None
        why = _ALERTS.get(alert, why).format(own=own)
        raise RPCAuthError(f"the {peer} refused the {own}: {why}") from None


class TlsListener(StreamListener[TlsLink]):
    def __init__(self, address: Address, settings: TransportSettings) -> None:
        super().__init__(address, settings)
        assert settings.tls is not None
        self._context = settings.tls
        self._requires_certificate = settings.tls.verify_mode == ssl.CERT_REQUIRED
        self._handshakes = Handshakes()
        # By the name that it was given, which is what clients will look for in its certificate.
        self.address = str(replace(self._binding.address, place=address.name or address.place))

    def _make_link(self, sock: socket.socket, origin: Any) -> TlsLink:
        link = TlsLink(self._runtime, sock, self._settings.heartbeat_timeout)
        link.peer_address = origin[0].removeprefix("::ffff:")  # IPv4, on a socket that takes both
        link.greeting_allowance = _LONGEST_CLIENT_GREETING
        return link

    async def _greet(self, link: TlsLink) -> None:
        await link.read_ahead(1)  # a stranger that says nothing takes no turn
        async with self._handshakes.turn(self._runtime, link):
            with _explaining_refusals("server", "client"):
                await link.shake_hands(self._context, None)
                link.peer_certificate = link.certificate()
                if self._requires_certificate and link.peer_certificate is None:
                    raise RPCAuthError("it showed no certificate; has the context been changed?")
                address = self._binding.address
                await Greeting(link, address, self._key, link.channel_binding()).as_server()


def _default_context() -> ssl.SSLContext:
    """Loading the system's roots takes tens of milliseconds and a megabyte, so clients share it."""
    # A lock for each process, since a fork may come while another thread holds its parent's.
    with _loading_locks.setdefault(forks.pid, threading.Lock()):
        return _load_roots(os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR"))


@lru_cache(maxsize=1)
def _load_roots(*where_they_are: str | None) -> ssl.SSLContext:
    return ssl.create_default_context()


class TlsDialer(StreamDialer):
    _why_it_hangs_up = (
        "it is no trpc server of this scheme (is it on tcp://, or a port-forward with nothing "
        "behind it?)"
    )

    def __init__(self, address: Address, settings: TransportSettings) -> None:
        super().__init__(address, settings)
        self._context = settings.tls

    async def _connect(
        self, runtime: Runtime, key: bytes | None, on_reached: Callable[[], None]
    ) -> Link:
        address = self._address
        if self._context is None:
            self._context = await run_in_thread(runtime, "loading of roots", _default_context)
        link = await self._reach(runtime)
        try:
            on_reached()
            # A busy server may take as long as it likes, for as long as its host answers.
            async with runtime.open_nursery() as nursery:
                nursery.start(link.end_if_silent, "watcher of the network")
                with _explaining_refusals("client", f"server at {address}"):
                    await link.shake_hands(self._context, address.name or address.place)
                    await Greeting(link, address, key, link.channel_binding()).as_client()
        except BaseException:
            link.close()
            raise
        return link

    async def _reach(self, runtime: Runtime) -> TlsLink:
        """Connect to the first of the host's addresses that answers."""
        *others, last = (
            await run_in_thread(runtime, "name lookup", self._address.look_up)
            if self._address.needs_lookup
            else [self._address]
        )
        for address in others:
            with suppress(OSError):  # the last one's error stands for all
                return await self._reach_one(runtime, address)
        return await self._reach_one(runtime, last)

    async def _reach_one(self, runtime: Runtime, address: Address) -> TlsLink:
        timeout = self._settings.heartbeat_timeout
        link = TlsLink(runtime, socket.socket(address.family), timeout)
        try:
            with anyio.move_on_after(min(timeout, _LONGEST_CONNECT)):
                await link.connect(address.place, address.port)
                return link
            raise TimeoutError(errno.ETIMEDOUT, "nobody answers")
        except BaseException:
            link.close()
            raise
