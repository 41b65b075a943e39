"""One connection, on either side: a link, the `Wire` that speaks over it, and two tasks.

The reader gives each frame to the wire, and each of the wire's events to `on_event`. Any task
sends by putting a message in the wire's outbox, and then flushing in one of three ways:

- `flush` writes to the socket at once.
- `flush_soon` wakes the sender, so that all that is made in this turn of the loop shares a frame.
- `flush_or_batch` does the first for a turn's first message, and the second for the rest.

The sender also copies large payloads, a little in each turn, and takes over from a full socket.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from .._codec import Decoder, Encoder, Received
from .._errors import ProtocolError
from .._options import Settings
from .._protocol import Code, Failure, Wire, events
from .._runtime import Condition, Nursery, Runtime, Task, Waiter
from .._transport import Arrival, Link
from .devices import DeviceQueue
from .failures import describe
from .stream import Inlet

logger = logging.getLogger("trpc")

S = TypeVar("S", bound=Wire)

# With this many messages batched we flush, so that the peer can work on them while we make more.
_CALLS_PER_FRAME = 16
_COPY_SECONDS = 0.0005
_IDLE_SECONDS = 5.0


class StreamSender(Protocol):
    """What a connection knows of an `Outlet`."""

    changed: Condition

    def on_item_read(self, *, is_torn: bool) -> None: ...

    def close(self) -> None: ...


class Connection(ABC, Generic[S]):
    """Its methods run on the loop, but for those that say otherwise."""

    encoder: Encoder
    decoder: Decoder
    nursery: Nursery
    device_queue: DeviceQueue | None

    def __init__(self, runtime: Runtime, link: Link, wire: S, settings: Settings) -> None:
        self.runtime = runtime
        self.link = link
        self.wire = wire
        self.is_closed = False
        self.close_reason: BaseException | None = None
        self.heard_at = 0.0  # when the last frame came
        self.changed = Condition()
        self.outlets: dict[int, StreamSender] = {}
        self.inlets: dict[int, Inlet] = {}
        self._settings = settings
        self._sender: Waiter | None = None
        self._is_flush_due = False
        self._is_trimming = False
        wire.outbox.clock = runtime.now

    @abstractmethod
    def malformed(self, error: ProtocolError) -> Exception:
        """The error for whoever was to get a value that turned out to be junk."""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The connection's nursery. Leaving it closes the link, and cancels and joins its tasks."""
        async with self.runtime.open_nursery() as self.nursery:
            try:
                if await self.link.open(self.nursery, self.flush_soon):
                    self.nursery.start(partial(self._close_after, self._read), "reader")
                    self.nursery.start(partial(self._close_after, self._send), "sender")
                    self.flush()
                else:
                    self.close()
                yield
            except Exception as error:
                self.runtime.on_crash(error)  # while the peer can still be told
            finally:
                self.close()

    def close(self, reason: BaseException | None = None) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.close_reason = reason
            self.link.close()
            self.wire.close()
            self.changed.notify()
            self.on_closed()

    def on_closed(self) -> None:
        for outlet in list(self.outlets.values()):
            outlet.close()

    def say_goodbye(self, failure: Failure) -> None:
        self.wire.say_goodbye(failure)
        self.flush()

    def drop(self, error: Exception) -> None:
        """Hang up on a peer that cannot be trusted any further, and tell it why."""
        self.say_goodbye(describe(Code.PROTOCOL, f"the peer dropped the connection: {error}"))
        self.close(error)

    def flush(self, *, may_copy: bool = False) -> None:
        if self.is_closed:
            return
        outbox = self.wire.outbox
        try:
            for frame, attachment in outbox.take(may_copy):
                if isinstance(frame, bytes):
                    self.link.send(frame, attachment)
                else:
                    self.link.send_borrowed(frame)
        except Exception as error:  # out of memory, say
            # Part of a message may be out, so nothing can follow. Other connections go on.
            logger.exception("cannot send; closing the connection")
            self.runtime.post(self.close, error)
            return
        while outbox.read_ids:
            self.on_payload_read(outbox.read_ids.popleft())
        while outbox.torn_ids:
            self.on_payload_torn(outbox.torn_ids.popleft())
        if outbox.copying:
            self.flush_soon()

    def flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            if self._sender is not None:
                self._sender.wake()

    def flush_or_batch(self, are_more_likely: bool) -> None:
        if not self._is_flush_due:
            self.flush()
            if are_more_likely:
                self.flush_soon()
        elif len(self.wire.outbox.messages) >= _CALLS_PER_FRAME:
            self.flush()

    def decode(self, payload: bytes | Received) -> Any:
        """For any thread."""
        try:
            return self.decoder.decode(payload)
        except ProtocolError as error:
            self.runtime.run(self.drop, error)
            raise self.malformed(error) from None

    def attach(self, inlet: Inlet, id: int, window: int | None = None) -> None:
        limits = self.wire.limits
        items = min(limits.max_stream_items, window or limits.max_stream_items)
        grant = partial(self.runtime.run, self.grant, id)
        inlet.gpu_decoder = self.decoder if self.decoder.is_for_gpu else None
        inlet.attach(self.decode, grant, items, limits.max_stream_bytes)
        self.inlets[id] = inlet

    def on_event(self, event: events.Event) -> Awaitable[None] | None:
        """Each end adds its own. It may return something that the reader must await first."""
        match event:
            case events.Items():
                self.inlets[event.id].put(event.payloads)
            case events.Credit() if event.id in self.outlets:
                self.outlets[event.id].changed.notify()
            case events.Room():
                self.on_room()
            case events.Ready():
                self.on_ready()
        return None

    def on_ready(self) -> None:
        wire, settings = self.wire, self._settings
        self.encoder = Encoder(wire.limits, settings.admitted)
        self.decoder = Decoder(wire.limits, settings.tensor_device, settings.admitted)
        self.device_queue = DeviceQueue(self.runtime) if self.decoder.is_for_gpu else None

    def on_room(self) -> None:
        for outlet in self.outlets.values():
            outlet.changed.notify()

    def on_payload_read(self, id: int) -> None:
        """The last of a large payload has been read from its sender's memory."""
        if (outlet := self.outlets.get(id)) is not None and not self.wire.outbox.holds(id):
            outlet.on_item_read(is_torn=False)

    def on_payload_torn(self, id: int) -> None:
        """A large payload was written to while it was read. It must be withdrawn."""
        self.wire.outbox.withdraw(id)
        self.flush_soon()
        if (outlet := self.outlets.get(id)) is not None:
            outlet.on_item_read(is_torn=True)
        self.on_room()

    def grant(self, id: int, items: int, size: int) -> None:
        self.wire.grant(id, items, size)
        self.flush()

    async def _close_after(self, work: Callable[[], Awaitable[None]], task: Task) -> None:
        """A program may cancel all of asyncio's tasks, and a connection needs both of these."""
        try:
            await work()
        except Exception as error:
            self.runtime.on_crash(error)  # while the peer can still be told
        finally:
            self.close(ConnectionAbortedError("one of its tasks was cancelled"))

    async def _read(self) -> None:
        while not self.is_closed:
            try:
                arrivals = await self.link.receive()
            except (OSError, ProtocolError) as error:
                self.close(error.with_traceback(None))
                return
            self.heard_at = self.runtime.now()
            while (event := self._next_event(arrivals)) is not None:
                if (pause := self.on_event(event)) is not None:
                    await pause
            if not self._is_flush_due and not self.wire.outbox.is_idle():
                self.flush()
            if self.wire.recycler.blocks and not self._is_trimming:
                self._is_trimming = True
                self.nursery.start(self._trim, "trimmer of received memory")

    async def _trim(self, task: Task) -> None:
        """Give the memory of large payloads back to the system once it has been idle a while."""
        while self.wire.recycler.blocks:
            await self.runtime.waiter().wait(_IDLE_SECONDS)
            self.wire.recycler.drop_idle()
        self._is_trimming = False

    def _next_event(self, arrivals: list[Arrival]) -> events.Event | None:
        """Whatever goes wrong with a peer's frames fails that peer, and crashes no task."""
        wire = self.wire
        try:
            while (event := wire.next_event()) is None and arrivals:
                wire.receive(*arrivals.pop(0))
        except Exception as error:
            if not isinstance(error, ProtocolError):  # out of memory, say
                logger.exception("cannot take a frame; closing the connection")
            self.drop(error)
            return None
        return event

    async def _send(self) -> None:
        outbox = self.wire.outbox
        while not self.is_closed:
            if self._is_flush_due:
                await self.runtime.checkpoint()
            else:
                self._sender = self.runtime.waiter()
                await self._sender.wait()
            end_of_turn = self.runtime.now() + _COPY_SECONDS
            self.flush(may_copy=True)
            while outbox.copying and not self.is_closed and self.runtime.now() < end_of_turn:
                self.flush(may_copy=True)
            self._is_flush_due = outbox.copying or bool(outbox.messages)
            await self.link.drain()
