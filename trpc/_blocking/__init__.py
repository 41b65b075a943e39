"""The API for threads, scripts and notebooks: the async one, on a loop in a thread of its own."""

from .client import RPCClient
from .operation import Operation
from .server import RPCServer

__all__ = ["Operation", "RPCClient", "RPCServer"]
