"""`unix://`: listening and dialling."""

import os
import socket
from collections.abc import Callable
from typing import Any

from .._errors import RPCAuthError
from .._runtime import Runtime
from .address import Address
from .base import Link, TransportSettings
from .greeting import Greeting
from .shared_memory import Budget
from .stream import StreamDialer, StreamListener
from .unix_link import UnixLink


def _check_user(link: UnixLink, address: Address) -> None:
    """A name without a file has no permissions to keep other users out."""
    credentials = link.peer_credentials() if address.is_abstract else None
    if credentials is not None and credentials[1] not in (0, os.geteuid()):
        raise RPCAuthError(f"the peer at {address} belongs to another user")


class UnixListener(StreamListener[UnixLink]):
    def __init__(self, address: Address, settings: TransportSettings) -> None:
        super().__init__(address, settings)
        self._budget = Budget(settings.max_shared_memory)

    def _make_link(self, sock: socket.socket, origin: Any) -> UnixLink:
        return UnixLink(self._runtime, sock, self._budget)

    async def _greet(self, link: UnixLink) -> None:
        _check_user(link, self._binding.address)
        await Greeting(link, self._binding.address, self._key).as_server()


class UnixDialer(StreamDialer):
    _why_it_hangs_up = "it is another user's, or no trpc server of this scheme (is it on ipc://?)"

    def __init__(self, address: Address, settings: TransportSettings) -> None:
        super().__init__(address, settings)
        self._budget = Budget(settings.max_shared_memory)

    async def _connect(
        self, runtime: Runtime, key: bytes | None, on_reached: Callable[[], None]
    ) -> Link:
        sock = socket.socket(socket.AF_UNIX)
        link = UnixLink(runtime, sock, self._budget)
        try:
            sock.connect(self._address.socket_name)
            on_reached()
            _check_user(link, self._address)
            await Greeting(link, self._address, key).as_client()
        except BaseException:
            link.close()
            raise
        return link
