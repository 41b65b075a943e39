"""A bound on the TLS handshakes that a server has under way.

A stranger can make OpenSSL set aside a quarter of a megabyte for its handshake. So only a few run
at once, and a client that waits for its turn costs no more than one that has said nothing.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from .._runtime import Condition, Runtime
from .stream import FAIR_GREETING_SECONDS
from .stream_link import StreamLink

_MOST = 48


class Handshakes:
    """The newest client goes first, so that no caller queues behind a crowd of strangers.

    A handshake that has had fair time is ended to make room for it.
    """

    def __init__(self) -> None:
        self._running: dict[StreamLink, float] = {}  # oldest first, and when each began
        self._waiting: dict[Condition, None] = {}  # the listener's timeout bounds each wait

    @asynccontextmanager
    async def turn(self, runtime: Runtime, link: StreamLink) -> AsyncIterator[None]:
        await self._wait_for_room(runtime)
        self._running[link] = runtime.now()
        try:
            yield
        finally:
            self._running.pop(link, None)
            self._notify_newest()

    async def _wait_for_room(self, runtime: Runtime) -> None:
        changed = Condition()
        self._waiting[changed] = None
        try:
            # Each handshake costs a millisecond or more. With this, about one begins in a turn of
            # the loop, so calls go on, and the acceptor soon reaches whoever came last.
            await runtime.checkpoint()
            while not self._has_room() or self._newest() is not changed:
                if self._newest() is not changed:
                    await changed.wait_for(lambda: self._newest() is changed, runtime)
                    continue
                oldest, since = next(iter(self._running.items()))
                if (left := since + FAIR_GREETING_SECONDS - runtime.now()) > 0:
                    await changed.wait_for(self._has_room, runtime, left)
                else:
                    del self._running[oldest]
                    oldest.end_stream(ConnectionAbortedError("too many handshakes are under way"))
        finally:
            del self._waiting[changed]
            self._notify_newest()

    def _has_room(self) -> bool:
        return len(self._running) < _MOST

    def _newest(self) -> Condition | None:
        return next(reversed(self._waiting), None)

    def _notify_newest(self) -> None:
        if (newest := self._newest()) is not None:
            newest.notify()
