"""A service and its client, joined in memory through the real codec and protocol.

There are no sockets and no clock but the loop's, so trio's MockClock works.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ._client import Client, client_block
from ._options import ClientSettings, ServerSettings, check_names
from ._server import endpoints, serve
from ._transport import Address
from ._transport.memory import Network

__all__ = ["Network", "joined"]


@asynccontextmanager
async def joined(
    service: object, network: Network | None = None, **options: Any
) -> AsyncIterator[Client]:
    """Serve `service`, and give a client of it. Pass a `network` to delay or cut the link.

    Each option goes to whichever of `serve` and `connect` takes it, or to both.
    """
    network = network or Network()
    check_names(options, ServerSettings.names() | ClientSettings.names())
    async with serve(service, network.address, **ServerSettings.pick(options)):
        settings = ClientSettings.parse(ClientSettings.pick(options))
        settings.admitted.add(endpoints(service).values())
        async with client_block(Address.parse(network.address), settings) as client:
            yield client
