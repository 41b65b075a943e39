"""The calling side. A call passes through these modules in this order:

- `proxy` turns `client.method(...)` into a call object, and `verbs` are that object's methods.
- A verb makes a `request`, which never changes.
- The `caller` does what the verb means: timeouts, middleware, encoding, and waiting.
- A `destination` takes the encoded request. It is a pool, a group, or the `channel` to one server.
- The channel outlives its connections, and holds each `attempt` until one of them can send it.
- `end` is the client's end of the present connection. It gives each attempt its answer.
"""

from .attempt import Attempt
from .caller import Caller
from .channel import Channel, ConnectionStatistics
from .destination import Destination
from .proxy import Client, Proxy, client_block, run_client
from .request import CallRequest, Encoded, Values
from .verbs import Call, SessionCall, StreamCall

__all__ = [
    "Attempt",
    "Call",
    "CallRequest",
    "Caller",
    "Channel",
    "Client",
    "ConnectionStatistics",
    "Destination",
    "Encoded",
    "Proxy",
    "SessionCall",
    "StreamCall",
    "Values",
    "client_block",
    "run_client",
]
