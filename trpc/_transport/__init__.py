"""Transports move frames, and report that a peer came or went."""

from . import memory, unix
from .address import Address, get_unique_ipc_addr
from .base import Arrival, Dialer, Link, Listener, TransportSettings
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
    "get_unique_ipc_addr",
    "make_dialer",
    "read_key",
]


def _check_key(address: Address, settings: TransportSettings) -> None:
    if settings.key is not None and address.scheme in ("inproc", "memory"):
        raise ValueError(f"{address} never leaves this process and takes no key; drop the key")


def bind(address: Address, settings: TransportSettings) -> Listener:
    """Take the address now. Nobody is answered until the listener is started."""
    _check_key(address, settings)
    if address.scheme == "unix":
        return unix.UnixListener(address, settings)
    if address.scheme == "memory":
        return memory.MemoryListener(address)
    from .zmq_listener import ZmqListener

    return ZmqListener(address, settings)


def make_dialer(address: Address, settings: TransportSettings) -> Dialer:
    _check_key(address, settings)
    if address.scheme == "unix":
        return unix.UnixDialer(address, settings)
    if address.scheme == "memory":
        return memory.MemoryDialer(address)
    if address.scheme == "tcp" and not address.port:
        raise ValueError(f"cannot connect to {address}; use the server's `address`")
    from .zmq_dialer import ZmqDialer

    return ZmqDialer(address, settings)
