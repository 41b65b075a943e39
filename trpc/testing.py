"""A service and its client, joined in memory through the real codec and protocol.

There are no sockets and no clock but the loop's, so trio's MockClock works.
"""

from typing import Any

from ._blocking.client_block import ClientBlock
from ._client import Client, run_client
from ._limits import check_seconds
from ._methods import offered_by
from ._options import ClientSettings, ServerSettings, check_names
from ._runtime import Block, Nursery
from ._server import endpoints, serve
from ._transport import Address
from ._transport.memory import Network

__all__ = ["Network", "joined"]


class _Joined(ClientBlock[Client]):
    def __init__(
        self, service: object, network: Network, grace: float, options: dict[str, Any]
    ) -> None:
        super().__init__(network.address)
        self._network = network
        self._grace = grace
        self._server = serve(service, network.address, **ServerSettings.pick(options))
        self._settings = ClientSettings.parse(ClientSettings.pick(options))
        methods = endpoints(service)
        self._settings.admitted.add(methods.values())
        if methods.keys() == offered_by(type(service)).keys():  # not so for a dict or a module
            self._settings.admitted.service = type(service)

    async def _run(self, nursery: Nursery, block: Block[Client]) -> None:
        async with self._server:
            address = Address.parse(self._network.address)
            await run_client(address, self._settings, nursery, block, self._grace)


def joined(
    service: object, network: Network | None = None, *, grace: float = 30.0, **options: Any
) -> ClientBlock[Client]:
    """Serve `service`, and give a client of it: async for `async with`, an RPCClient for `with`.

    Pass a `network` to delay or cut the link. Each option goes to whichever of `serve` and
    `connect` takes it, or to both. A clean exit waits `grace` seconds for the one-way calls.
    """
    check_seconds("grace", grace)
    check_names(options, ServerSettings.names() | ClientSettings.names())
    return _Joined(service, network or Network(), grace, options)
