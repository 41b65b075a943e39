"""The router's handlers for the endpoints of its workers' engines.

Such an endpoint may change the engine, so a call goes to another worker only if it has not run.
"""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping
from typing import Any

import trpc

from .attempts import Attempts
from .membership import Membership


def forwarder(members: Membership, method: Mapping[str, Any]) -> Callable[..., Any]:
    """A handler that sends each call of `method`, as `describe` lists it, to the least busy."""
    name = method["name"]

    def new_attempts() -> Attempts:
        attempts = Attempts(members, max_migrations=None)
        attempts.restrict(lambda remote: name in remote.capabilities.endpoints, f"lacks {name!r}")
        return attempts

    async def call(*args: Any, **kwargs: Any) -> Any:
        attempts = new_attempts()
        while True:
            with attempts.book((), 1) as (remote, _):
                return await remote.client[name](*args, **kwargs)
            _check_can_repeat(name, *args, *kwargs.values())

    async def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        attempts = new_attempts()
        has_begun = False
        while True:
            with attempts.book((), 1) as (remote, _):
                async with remote.client[name](*args, **kwargs).remote_streaming() as items:
                    async for item in items:
                        has_begun = True
                        yield item
                return
            if has_begun:
                raise ConnectionError(f"the stream {name!r} broke off: its worker was overloaded")
            _check_can_repeat(name, *args, *kwargs.values())

    handler: Callable[..., Any] = stream if method["stream"] else call
    handler.__name__, handler.__doc__ = name, method["doc"]
    return handler


def _check_can_repeat(name: str, *arguments: object) -> None:
    """A stream among the arguments has been read in part, and cannot be sent again."""
    if any(isinstance(each, AsyncIterable) for each in arguments):
        raise trpc.RPCOverloaded(f"the worker chosen for {name!r} refused it: call again")
