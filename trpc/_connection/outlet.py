"""The sending end of a stream, which reads a generator while the stream has credit."""

import math
import operator
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable
from itertools import count
from typing import Any

from .._codec import Parcel
from .._limits import COPIED_AT_ONCE
from .._protocol import Window
from .._runtime import Condition, Runtime, Task, interruptible, protected, run_on_loop
from .base import Connection
from .devices import wait_for_device
from .failures import torn
from .stream import Pacer, Stream


class Outlet:
    """Its pump runs in a task or in a thread. Off the connection's loop, it posts its items."""

    def __init__(self, connection: Connection[Any], id: int, subject: str) -> None:
        self.changed = Condition()
        self.is_open = True
        #: Whether a plain generator takes each step that it has credit for, even once closed.
        self.uses_all_credit = False
        self._being_read: Parcel | None = None  # a large item, which is locked meanwhile
        self._is_torn = False
        self._connection = connection
        self._id = id
        self._subject = subject
        self._window: Window = connection.wire.outgoing.get(id) or Window()
        self._last_size = 0  # the first item waits for no room, or later calls would start first
        self._posted: deque[bytes | Parcel] = deque()  # within the window
        self._is_post_due = False
        connection.outlets[id] = self

    @property
    def has_sent(self) -> bool:
        return self._window.items_spent > 0

    def close(self) -> None:
        """On the loop. The pump stops before its next item."""
        self.is_open = False
        self._connection.outlets.pop(self._id, None)
        self.changed.notify()

    def on_item_read(self, *, is_torn: bool) -> None:
        self._is_torn |= is_torn
        if (item := self._being_read) is not None:
            self._being_read = None
            item.unlock()
        self.changed.notify()

    @protected
    async def pump(
        self,
        source: AsyncIterable[Any],
        runtime: Runtime,
        transform: Callable[[Any], Any] | None = None,
        task: Task | None = None,
    ) -> bool:
        """Send what `source` yields, and close it here. Returns whether it came to its end.

        `task` is this one, if its cancellation may come some time after `close`.
        """
        iterator = aiter(source)
        try:
            has_ended = await self._send_items(iterator, runtime, transform)
            if not has_ended and task is not None:
                # A task is cancelled once. Better here than in the middle of the source's cleanup.
                task.cancel()
                await runtime.checkpoint()
            return has_ended
        finally:
            if self._being_read is not None:  # the generator's cleanup may change its last item
                self.on_item_read(is_torn=False)
                self.close()
                self._connection.wire.stop_sending(self._id)
                self._connection.on_room()
            if isinstance(iterator, AsyncGenerator):
                await iterator.aclose()
            elif isinstance(iterator, Stream):
                iterator._close_passed_on()

    @interruptible
    async def _send_items(
        self, iterator: AsyncIterator[Any], runtime: Runtime, transform: Callable[[Any], Any] | None
    ) -> bool:
        connection, pacer = self._connection, Pacer(runtime)
        send = self._send if runtime is connection.runtime else self._post
        encode = connection.encoder.encode
        while True:
            if not self._may_go_on():
                await self.changed.wait_for(self._may_go_on, runtime)
            if self._is_torn:
                raise torn(self._subject)
            if not self.is_open:
                return False
            try:
                item = await anext(iterator)
            except StopAsyncIteration:
                return True
            if self.is_open:
                item = encode(item if transform is None else transform(item), self._subject)
                if type(item) is Parcel and item.needs_device:
                    item.snapshot()
                    await wait_for_device(runtime, item)
                if not self._window.is_open():  # middleware may run two generators on one stream
                    if type(item) is Parcel:
                        item.snapshot()
                    await self.changed.wait_for(self._may_go_on, runtime)
                send(item)
            del item
            if pacer.is_due():
                await runtime.checkpoint()
                # Not left to the sender: the generator may block the loop before that runs.
                self._flush()
                pacer.restart()

    def pump_in_thread(
        self,
        source: Iterable[Any],
        transform: Callable[[Any], Any] | None = None,
        run: Callable[[Callable[[], Any]], Any] = operator.call,
    ) -> bool:
        """The same, for a plain generator. `run` may take each step to another thread."""
        runtime, iterator = self._connection.runtime, iter(source)
        pacer, encode = Pacer(runtime), self._connection.encoder.encode

        def send_next() -> bool:
            try:
                item = next(iterator)
            except StopIteration:
                return False
            if self.is_open:
                item = encode(item if transform is None else transform(item), self._subject)
                if type(item) is Parcel and item.needs_device:
                    item.wait_for_device()
                if not self._window.is_open():
                    self.changed.block_until(self._may_go_on)
                self._post(item)
            return True

        try:
            for step in count():
                self.changed.block_until(self._may_go_on)
                is_owed = self.uses_all_credit and step < self._window.items_granted
                if not (self.is_open or is_owed):
                    break
                if not run(send_next):
                    return True
                if pacer.is_due():
                    # A thread that ran on would keep the GIL from the loop that sends its items.
                    run_on_loop(runtime, self._flush)
                    pacer.restart()
            return False
        finally:
            if close := getattr(iterator, "close", None):
                run(close)

    def _may_go_on(self) -> bool:
        return (
            not self.is_open
            or self._is_torn
            or (
                self._window.is_open()
                and self._being_read is None
                and (
                    not self._last_size or self._connection.wire.has_room_for_item(self._last_size)
                )
            )
        )

    def _pay_for(self, payload: bytes | Parcel, most_to_copy: float) -> bytes | Parcel:
        self._last_size = size = len(payload)
        if isinstance(payload, Parcel):
            if size <= most_to_copy:
                payload.snapshot(self._connection.link.share)
            else:
                self._being_read = payload
                payload.lock()
        self._window.spend(size)
        return payload

    @protected
    def _send(self, payload: bytes | Parcel) -> None:
        if self.is_open:
            self._connection.wire.send_item(self._id, self._pay_for(payload, COPIED_AT_ONCE))
            self._connection.flush_soon()

    @protected
    def _post(self, payload: bytes | Parcel) -> None:
        if self.is_open:
            self._posted.append(self._pay_for(payload, math.inf))
            if not self._is_post_due:
                self._is_post_due = True
                self._connection.runtime.post(self._send_posted)

    def _send_posted(self) -> None:
        self._is_post_due = False
        for _ in range(len(self._posted)):
            self._connection.wire.send_item(self._id, self._posted.popleft())
        self._connection.flush_soon()

    @protected
    def _flush(self) -> None:
        self._connection.runtime.run(self._connection.flush)
