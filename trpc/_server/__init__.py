"""The serving side: a nursery that owns every reader and handler."""

from .context import CallContext, current_call
from .endpoints import endpoint, endpoints
from .peer import Peer
from .server import Server, ServerStatistics, serve
from .session_method import session

__all__ = [
    "CallContext",
    "Peer",
    "Server",
    "ServerStatistics",
    "current_call",
    "endpoint",
    "endpoints",
    "serve",
    "session",
]
