"""A Monarch actor in one process on this host. Monarch starts that process itself."""

import functools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from monarch.actor import Actor, endpoint, this_host

from ..catalog import Subject
from ..client import Client


class Service(Actor):
    @endpoint
    async def echo(self, value: object) -> object:
        return value


@functools.cache
def _start_actor() -> Any:
    return this_host().spawn_procs({"processes": 1}).spawn("service", Service)


class MonarchClient(Client):
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def echo(self, value: object) -> Any:
        return self._actor.echo.call_one(value).get()


@asynccontextmanager
async def connect(subject: Subject, address: str) -> AsyncIterator[Client]:
    yield MonarchClient(_start_actor())
