"""The calling side. A call passes through these modules in this order:

- `proxy` turns `client.method(...)` into a call object, and `verbs` are that object's methods.
- `caller` does what the verbs mean: timeouts, middleware, and waiting in a task or a thread.
- `channel` keeps a connection, and holds calls until they can be sent. It is the usual
  `destination`; the others are pools and groups.
- `end` sends them on the present connection, and gives each its answer.
"""

from .caller import Caller
from .channel import Channel, ConnectionStatistics
from .destination import Destination
from .proxy import Client, ClientConnection, Proxy, client_block, connect, connection
from .verbs import Call, StreamCall

__all__ = [
    "Call",
    "Caller",
    "Channel",
    "Client",
    "ClientConnection",
    "ConnectionStatistics",
    "Destination",
    "Proxy",
    "StreamCall",
    "client_block",
    "connect",
    "connection",
]
