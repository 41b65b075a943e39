"""One writer, any number of readers, each at its own position, in bounded memory."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Generic, Self, TypeVar

import anyio.lowlevel

from .._tasks import Wakeup

T = TypeVar("T")


class Feed(Generic[T]):
    """Keeps the last `capacity` items. `snapshot()` must sum up all that were ever published."""

    def __init__(self, snapshot: Callable[[], list[T]], capacity: int = 4096) -> None:
        self._snapshot = snapshot
        self._capacity = capacity
        self._recent: deque[T] = deque(maxlen=capacity)
        self._published = 0
        self._closed = False
        self._error: BaseException | None = None
        self._changed = Wakeup()

    def publish(self, items: Sequence[T]) -> None:
        self._recent.extend(items)
        self._published += len(items)
        self._changed.notify()

    def close(self, error: BaseException | None = None) -> None:
        """Readers get what is left, then the end or `error`."""
        self._closed = True
        self._error = error
        self._changed.notify()

    def reader(self) -> "FeedReader[T]":
        return FeedReader(self)


class FeedReader(Generic[T]):
    """Starts with a snapshot, and gets another whenever it has fallen too far behind."""

    def __init__(self, feed: Feed[T]) -> None:
        self._feed = feed
        self._position: int | None = None
        # A snapshot can be larger than a message, so it is handed out in parts.
        self._rest_of_snapshot: list[T] = []

    def read_nowait(self) -> list[T]:
        feed = self._feed
        if not self._rest_of_snapshot:
            position, self._position = self._position, feed._published
            if position is not None and (behind := feed._published - position) <= feed._capacity:
                return list(islice(reversed(feed._recent), behind))[::-1]
            self._rest_of_snapshot = feed._snapshot()
        part = self._rest_of_snapshot[: feed._capacity]
        del self._rest_of_snapshot[: feed._capacity]
        return part

    async def read(self, timeout: float | None = None) -> list[T]:
        """Wait for items. The list is empty after a timeout, and once the feed has ended."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        if items := self.read_nowait():
            return items
        feed = self._feed
        await feed._changed.wait_for(
            lambda: feed._closed or feed._published != self._position, timeout
        )
        items = self.read_nowait()
        if not items and feed._error is not None:
            raise feed._error
        return items

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[T]:
        # A read also comes back empty when another task took the items first.
        while not (items := await self.read()):
            if self._feed._closed:
                raise StopAsyncIteration
        return items
