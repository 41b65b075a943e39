"""Transports move frames, and report that a peer came or went."""

from . import memory, tls, unix
from .address import Address, get_unique_ipc_addr
from .base import Arrival, Dialer, Link, Listener, TransportSettings
from .certificates import read_tls
from .keys import Key, read_key

__all__ = [
    "Address",
    "Arrival",
    "Dialer",
    "Key",
    "Link",
    "Listener",
    "TransportSettings",
    "bind",
    "check_settings",
    "get_unique_ipc_addr",
    "make_dialer",
    "read_key",
    "read_tls",
]


def check_settings(address: Address, settings: TransportSettings, *, is_server: bool) -> None:
    """Raises ValueError for settings that cannot work at this address."""
    if settings.key is not None and address.scheme in ("inproc", "memory"):
        raise ValueError(f"{address} never leaves this process and takes no key; drop the key")
    if address.scheme == "tls":
        tls.check_context(address, settings.tls, is_server=is_server)
    elif settings.tls is not None:
        raise ValueError(
            f"{address} does not use TLS; use tls://HOST:PORT, or drop the TLS options"
        )
    if address.has_port and not address.port and not is_server:
        raise ValueError(f"cannot connect to {address}; use the server's `address`")


def bind(address: Address, settings: TransportSettings) -> Listener:
    """Take the address now. Nobody is answered until the listener is started."""
    check_settings(address, settings, is_server=True)
    if address.scheme == "tls":
        return tls.TlsListener(address, settings)
    if address.scheme == "unix":
        return unix.UnixListener(address, settings)
    if address.scheme == "memory":
        return memory.MemoryListener(address)
    from .zmq_listener import ZmqListener

    return ZmqListener(address, settings)


def make_dialer(address: Address, settings: TransportSettings) -> Dialer:
    check_settings(address, settings, is_server=False)
    if address.scheme == "tls":
        return tls.TlsDialer(address, settings)
    if address.scheme == "unix":
        return unix.UnixDialer(address, settings)
    if address.scheme == "memory":
        return memory.MemoryDialer(address)
    from .zmq_dialer import ZmqDialer

    return ZmqDialer(address, settings)
