"""An xoscar actor in a pool of one process, reached as the processes of a pool reach each other.

That is on a Unix socket, and with uvloop, which xoscar picks where it is installed.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import xoscar
from xoscar.backends.router import Router

from .. import control
from ..catalog import Subject
from ..client import Client

# Only the pool's name: the client is in another network, and takes the route to the socket.
POOL = "127.0.0.1:7777"


class Service(xoscar.StatelessActor):
    async def echo(self, value: object) -> object:
        return value


async def serve(subject: Subject, folder: Path) -> None:
    async with await xoscar.create_actor_pool(POOL, n_process=0) as pool:
        await xoscar.create_actor(Service, address=POOL, uid="service")
        control.announce(pool.internal_address)
        await control.dismissal()


class XoscarClient(Client):
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def echo(self, value: object) -> Any:
        return await self._actor.echo(value)


@asynccontextmanager
async def connect(subject: Subject, address: str) -> AsyncIterator[Client]:
    Router.set_instance(Router([], None, mapping={POOL: address}))
    yield XoscarClient(await xoscar.actor_ref(address=POOL, uid="service"))
