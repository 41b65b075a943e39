"""What both ends of a connection share: the handshake, streams and their credit, the goodbye.

The driver gives a wire each frame with `receive`, and then calls `next_event` until that
returns None. Messages are read one event at a time, so what the driver does about one event, such
as cancelling a call, holds for the next. Commands put messages in the outbox, from which the
driver takes frames. A wire never calls the driver.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar

from .._codec import Parcel, Received
from .._errors import ProtocolError
from .._limits import LARGE, MIB, Limits
from . import events, messages
from .events import Event
from .inbox import Inbox
from .messages import ABANDON, ACK, BULK, CHUNK, CREDIT, GOODBYE, ITEM, ITEMS, Failure
from .outbox import CHUNK_SIZE, Carrier, Outbox
from .states import CONNECTION, ConnectionState

Readers = dict[int, Callable[..., Event | None]]


class Window:
    """A stream's credit. The totals only grow, so one thread can spend while another grants."""

    __slots__ = ("bytes_granted", "bytes_spent", "items_granted", "items_spent")

    def __init__(self, items: int = 0, size: int = 0) -> None:
        self.items_granted = items
        self.bytes_granted = size
        self.items_spent = 0
        self.bytes_spent = 0

    def is_open(self) -> bool:
        return self.items_spent < self.items_granted and self.bytes_spent < self.bytes_granted

    def spend(self, size: int) -> None:
        self.items_spent += 1
        self.bytes_spent += size


class Wire:
    """The protocol at one end of a connection. It raises ProtocolError to drop the peer."""

    state: ConnectionState

    def __init__(self, limits: Limits, carrier: Carrier) -> None:
        # Our own, and after the handshake what both sides have agreed on.
        self.limits = limits
        self.outbox = Outbox(carrier)
        self.outgoing: dict[int, Window] = {}
        self.incoming: dict[int, Window] = {}
        self.is_ready = False
        self.said_goodbye = False
        self.dropped_replies = 0
        self._inbox = Inbox()
        self.recycler = self._inbox.recycler
        self._unread: deque[list[Any]] = deque()  # of one frame
        self._frame_has_bytes = False
        self._unacknowledged_chunks = 0
        self._unacknowledged_small = 0
        self._acknowledge_at = 0
        # At most how many of the unacknowledged bytes are calls': of small payloads, of large ones.
        self._call_bytes = [0, 0]

    def receive(self, frame: bytes | memoryview, attachment: memoryview | None = None) -> None:
        if self.state == "closed":
            return
        if self._inbox.bare_size:
            self._inbox.add_bare_chunk(frame, attachment)
            self._count_chunk(len(frame))
            return
        batch, tail = messages.unpack_frame(frame)
        self._unread.extend(batch)
        if tail is not None or attachment is not None:
            self._frame_has_bytes = True
            self._inbox.open_frame(tail, attachment)

    def next_event(self) -> Event | None:
        while self._unread:
            kind, *fields = self._unread.popleft()
            state = CONNECTION[self.state].get(kind)
            if state is not None:
                self.state = state
                if (event := self._readers[kind](self, *fields)) is not None:
                    return event
            elif self.state != "closed":
                raise ProtocolError(f"a message of kind {kind} is out of place")
        if self._frame_has_bytes and self.state != "closed":
            self._frame_has_bytes = False
            self._inbox.close_frame()
        return None

    def close(self) -> None:
        """Ignore all that follows, and let go of what was half received."""
        self.state = "closed"
        self._inbox.close()
        self.outgoing.clear()
        self.incoming.clear()

    def has_room(self, size: int) -> bool:
        """Whether max_buffered_bytes admits another call. The last may overshoot."""
        outbox = self.outbox
        used = outbox.large_bytes if size > LARGE else outbox.small_bytes
        return used < self.limits.max_buffered_bytes

    def has_room_for_item(self, size: int) -> bool:
        """Calls do not count here: those that queue may wait for a handler that needs this item."""
        outbox = self.outbox
        used = outbox.large_bytes if size > LARGE else outbox.small_bytes
        return used - self._call_bytes[size > LARGE] < self.limits.max_buffered_bytes

    def send_item(self, id: int, payload: bytes | Parcel) -> None:
        """Send an item that the stream's window has paid for, unless the stream has ended."""
        if id not in self.outgoing:
            return
        if type(payload) is bytes:
            self.outbox.put_item(id, payload)
        else:
            self.outbox.put_payload([ITEM, id, None, 0], payload)

    def stop_sending(self, id: int) -> bool:
        """Drop a stream's queued and future items. Returns whether that has made room."""
        self.outgoing.pop(id, None)
        return self.outbox.withdraw(id)

    def grant(self, id: int, items: int, size: int) -> None:
        """Raise a stream's credit to these totals."""
        if (window := self.incoming.get(id)) is None:
            return
        items = max(0, items - window.items_granted)
        size = max(0, size - window.bytes_granted)
        window.items_granted += items
        window.bytes_granted += size
        self.outbox.put([CREDIT, id, items, size])

    def release(self, size: int, *, is_run: bool = False) -> bool:
        """Give a payload's bytes back to the sender's budget. Returns whether an ACK is due."""
        if size > LARGE and not is_run:
            self.outbox.put([ACK, 0, 0, size])
            return True
        self._unacknowledged_small += size
        if self._unacknowledged_small < self._acknowledge_at:
            return False
        self.outbox.put([ACK, 0, self._unacknowledged_small, 0])
        self._unacknowledged_small = 0
        return True

    def say_goodbye(self, failure: Failure) -> None:
        """Announce the end, behind all that is queued. The peer answers by hanging up."""
        if not self.said_goodbye:
            self.said_goodbye = True
            self.outgoing.clear()
            self.outbox.put_in_turn(None, [GOODBYE, *failure], LARGE)

    def _greet(self, kind: int, *more: Any) -> None:
        self.outbox.put([kind, messages.PROTOCOL, messages.VERSION, self.limits.by_name(), *more])

    def _first_window(self, items: int) -> Window:
        limits = self.limits
        return Window(min(limits.max_stream_items, items or 2**62), limits.max_stream_bytes)

    def _on_greeting(self, _protocol: str, _version: int, limits: dict[Any, Any]) -> Event:
        try:
            self.limits = self.limits.agree(limits)
        except ValueError as error:
            raise ProtocolError(f"in the handshake, {str(error)[:200]}") from None
        # An ACK of its own for each shared payload would cost as much as sharing saves.
        self._acknowledge_at = min(4 * MIB, self.limits.max_buffered_bytes // 2)
        self.is_ready = True
        return events.Ready()

    def _on_goodbye(self, *failure: Any) -> Event:
        return events.Goodbye(Failure(*failure))

    def _on_item(self, id: int, body: bytes | None, data_size: int) -> Event | None:
        payload = self._inbox.take_payload(body, data_size, self.limits.max_message_size)
        self.release(len(payload))
        return self._deliver(id, [payload], len(payload))

    def _on_items(self, id: int, bodies: list[Any]) -> Event | None:
        if set(map(type, bodies)) != {bytes}:
            raise ProtocolError("a run of items is not a list of bodies")
        sizes = list(map(len, bodies))
        if max(sizes) > min(LARGE, self.limits.max_message_size):
            raise ProtocolError(f"a payload of {max(sizes)} bytes is outside the limits")
        self.release(sum(sizes), is_run=True)
        return self._deliver(id, bodies, sum(sizes))

    def _deliver(self, id: int, payloads: list[bytes | Received], size: int) -> Event | None:
        window = self.incoming.get(id)
        if window is None:
            self.dropped_replies += len(payloads)
            return None
        last = len(payloads[-1])  # if the window was open for that one, it was for all
        window.items_spent += len(payloads) - 1
        window.bytes_spent += size - last
        if not window.is_open():
            raise ProtocolError(f"stream {id} overstepped its credit")
        window.spend(last)
        return events.Items(id, payloads)

    def _on_credit(self, id: int, items: int, size: int) -> Event | None:
        if items < 0 or size < 0:
            raise ProtocolError("credit cannot be taken back")
        if (window := self.outgoing.get(id)) is None:
            return None
        window.items_granted += items
        window.bytes_granted += size
        return events.Credit(id)

    def _on_ack(self, chunks: int, small: int, large: int) -> Event | None:
        was_full = not (self.has_room(0) and self.has_room(LARGE + 1))
        self.outbox.acknowledge(chunks, small, large)
        self._cap_call_bytes()
        return events.Room() if was_full else None

    def _cap_call_bytes(self) -> None:
        """An ACK does not say whose bytes it covers. But calls cannot have more than are left."""
        small, large = self._call_bytes
        self._call_bytes = [
            min(small, self.outbox.small_bytes),
            min(large, self.outbox.large_bytes),
        ]

    def _on_bulk(self, data_size: int, body_size: int, attached: bool) -> None:
        self._inbox.begin_bulk(data_size, body_size, attached, self.limits.max_message_size)

    def _on_chunk(self, size: int) -> None:
        if size >= 0:
            self._inbox.add_chunk(size)
            self._count_chunk(size)
        elif self._unread:
            raise ProtocolError("a message stands between a chunk and its announcement")
        else:
            self._inbox.bare_size = -size

    def _count_chunk(self, size: int) -> None:
        self._unacknowledged_chunks += size
        if self._unacknowledged_chunks >= CHUNK_SIZE:
            self.outbox.put([ACK, self._unacknowledged_chunks, 0, 0])
            self._unacknowledged_chunks = 0

    def _on_abandon(self) -> None:
        self._inbox.abandon_bulk()

    _readers: ClassVar[Readers] = {
        messages.HELLO: _on_greeting,
        GOODBYE: _on_goodbye,
        ITEM: _on_item,
        ITEMS: _on_items,
        CREDIT: _on_credit,
        ACK: _on_ack,
        BULK: _on_bulk,
        CHUNK: _on_chunk,
        ABANDON: _on_abandon,
    }
