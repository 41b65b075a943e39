"""The protocol, with no I/O and no clock: frames and commands in, frames and events out."""

from . import events
from .client import ClientSession
from .messages import Code, Failure, Joined, Mode
from .offer import Kind, Method, Offer
from .outbox import Carrier
from .server import ServerSession
from .session import Session, Window

__all__ = [
    "Carrier",
    "ClientSession",
    "Code",
    "Failure",
    "Joined",
    "Kind",
    "Method",
    "Mode",
    "Offer",
    "ServerSession",
    "Session",
    "Window",
    "events",
]
