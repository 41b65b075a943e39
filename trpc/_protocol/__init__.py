"""The protocol, with no I/O and no clock: frames and commands in, frames and events out."""

from . import events
from .client import ClientWire
from .messages import Code, Failure, Joined, Mode
from .offer import Kind, Method, Offer
from .outbox import Carrier
from .server import ServerWire
from .wire import Window, Wire

__all__ = [
    "Carrier",
    "ClientWire",
    "Code",
    "Failure",
    "Joined",
    "Kind",
    "Method",
    "Mode",
    "Offer",
    "ServerWire",
    "Window",
    "Wire",
    "events",
]
