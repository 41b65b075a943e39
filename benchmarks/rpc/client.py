"""What a workload asks of a subject's client, and the values that travel."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

import anyio
import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.int64]
Small = dict[str, Any]
Pending = TypeVar("Pending")

IN_FLIGHT = 64


def small(index: int) -> Small:
    """A dict like the one that carries a token."""
    return {"index": index, "token": 1234, "text": "hello", "logprob": -0.25, "done": False}


def smalls(count: int) -> Iterator[Small]:
    return (small(index) for index in range(count))


def last(items: Iterable[Small]) -> Small:
    return deque(items, maxlen=1)[0]


class Client:
    """The methods are async so that each workload is written once.

    Those of a blocking library never suspend, and run with no event loop.
    """

    async def echo(self, value: Any) -> Any:
        raise NotImplementedError

    async def echo_in_thread(self, value: Small) -> Small:
        """Echo through a plain `def` handler, where the library tells the two kinds apart."""
        raise NotImplementedError

    async def echo_many(self, count: int) -> Small:
        """Echo `smalls(count)` with IN_FLIGHT calls under way, and give the last one's answer."""
        raise NotImplementedError

    async def read_stream(self, count: int) -> Small:
        """Read `smalls(count)` from one remote generator, and give the last item."""
        raise NotImplementedError

    async def echo_array(self, array: Array, /) -> Array:
        raise NotImplementedError


async def echo_from_tasks(echo: Callable[[Small], Awaitable[Small]], count: int) -> Small:
    values = smalls(count)
    final: Small = {}

    async def caller() -> None:
        for value in values:
            answer = await echo(value)
            if value["index"] == count - 1:
                final.update(answer)

    async with anyio.create_task_group() as callers:
        for _ in range(IN_FLIGHT):
            callers.start_soon(caller)
    return final


def echo_through_window(
    send: Callable[[Small], Pending], wait: Callable[[Pending], Small], count: int
) -> Small:
    window: deque[Pending] = deque()
    for value in smalls(count):
        if len(window) == IN_FLIGHT:
            wait(window.popleft())
        window.append(send(value))
    return last(map(wait, window))
