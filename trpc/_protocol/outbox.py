"""What is to be sent: small messages in batches, and large ones a little at a time beside them."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from .._codec import Parcel, SharedBuffer, keep_freed_heap
from .._errors import ProtocolError
from .._limits import KIB, LARGE, WORTH_SHARING
from .chunk_window import ChunkWindow
from .messages import ABANDON, BULK, CHUNK, ITEM, ITEMS, pack_frame

CHUNK_SIZE = 512 * KIB
# From this size on, a chunk is a frame by itself, which saves copying it behind its message.
_WORTH_A_FRAME = 64 * KIB
_FULL_FRAME = 256 * KIB
_MESSAGES_PER_FRAME = 256

# With its attachment. A memoryview is the sender's own memory, to be read before the next `take`.
Frame = tuple[bytes | memoryview, SharedBuffer | None]


class Carrier(Protocol):
    """A link's way to attach memory to a frame, if it has one."""

    def share(self, size: int) -> SharedBuffer | None: ...

    def carries(self, shared: SharedBuffer) -> bool: ...


@dataclass(slots=True)
class _Queued:
    """A large message, or a small one that may not overtake it."""

    id: int | None
    message: list[Any]
    size: int  # what it counts against the budget
    data: bytes | memoryview = b""
    parcel: Parcel | None = None
    steps: Iterator[None] | None = None
    announced: bool = False


class Outbox:
    def __init__(self, carrier: Carrier) -> None:
        # Payload bytes that the peer has not yet acknowledged. Apart, so that a large transfer
        # leaves room for small calls.
        self.small_bytes = 0
        self.large_bytes = 0
        # Whether `take` has more to do without a word from the peer.
        self.copying = False
        # The ids whose large payloads `take` has read to the end. The driver empties it.
        self.read_ids: deque[int] = deque()
        # Those whose payloads changed as they were read. The driver must withdraw them.
        self.torn_ids: deque[int] = deque()
        # The driver's clock, by which chunks are timed. One that stands still keeps few in flight.
        self.clock: Callable[[], float] = lambda: 0.0
        self._carrier = carrier
        self._frames: list[Frame] = []
        self.messages: list[list[Any]] = []
        self._tail: list[bytes | memoryview] = []
        self._frame_size = 0
        self._window = ChunkWindow()
        self._queue: deque[_Queued] = deque()
        self._queued_ids: Counter[int | None] = Counter()
        self._attachment: SharedBuffer | None = None

    def put(self, message: list[Any], size: int = 0) -> None:
        """Send a message at once."""
        self.messages.append(message)
        self._frame_size += size
        if self._frame_size >= _FULL_FRAME or len(self.messages) >= _MESSAGES_PER_FRAME:
            self._seal()

    def put_in_turn(self, id: int | None, message: list[Any], size: int = 0) -> None:
        """Send a message after the earlier ones of its call; for None, after all earlier ones."""
        if self._queue and (id is None or id in self._queued_ids):
            self._enqueue(_Queued(id, message, 0))
        else:
            self.put(message, size)

    def put_payload(self, message: list[Any], payload: bytes | Parcel, last: bool = False) -> None:
        """Send `[kind, id, None, 0, ...]` with a payload. With `last`, it overtakes nothing."""
        size = len(payload)
        data: bytes | memoryview = b""
        if isinstance(payload, bytes):
            message[2] = payload
        elif size > LARGE:
            self.large_bytes += size
            self._enqueue(_Queued(message[1], message, size, parcel=payload))
            return
        elif payload.data_size >= WORTH_SHARING and not last and self._put_shared(message, payload):
            return
        else:
            # A shared buffer is used again once its parcel has gone.
            data = payload.data_view() if payload.shared is None else payload.data()
            message[2:4] = payload.body, len(data)
        self.small_bytes += size
        if self._queue and (last or message[1] in self._queued_ids):
            self._enqueue(_Queued(message[1], message, size, data))
            return
        if data:
            self._tail.append(data)
        self.put(message, size)

    def put_item(self, id: int, body: bytes) -> None:
        """Send an item that is only a body. A run of them shares one message."""
        size = len(body)
        if id in self._queued_ids:
            self.put_payload([ITEM, id, None, 0], body)
            return
        self.small_bytes += size
        if self.messages and (last := self.messages[-1])[0] == ITEMS and last[1] == id:
            last[2].append(body)
            self._frame_size += size + 5
            if self._frame_size >= _FULL_FRAME:
                self._seal()
        else:
            self.put([ITEMS, id, [body]], size)

    def is_idle(self) -> bool:
        return not (self.messages or self._frames or self._queue)

    def holds(self, id: int) -> bool:
        return id in self._queued_ids

    def withdraw(self, id: int) -> bool:
        """Forget what is still queued for a call. Returns whether there was anything."""
        if self._queued_ids.pop(id, None) is None:
            return False
        for queued in self._queue:
            if queued.id != id:
                continue
            if queued.parcel is None:
                self.small_bytes -= queued.size
            else:
                self.large_bytes -= queued.size
            if queued.announced:
                self.put([ABANDON])
            queued.steps = None  # it refers back, and holds the parcel's memory
        self._queue = deque(queued for queued in self._queue if queued.id != id)
        return True

    def acknowledge(self, chunks: int, small: int, large: int) -> None:
        if not (
            0 <= chunks <= self._window.in_flight
            and 0 <= small <= self.small_bytes
            and 0 <= large <= self.large_bytes
        ):
            raise ProtocolError("bytes were acknowledged that were never sent")
        if chunks:
            self._window.acknowledge(chunks, self.clock())
        self.small_bytes -= small
        self.large_bytes -= large

    def take(self, may_copy: bool = True) -> list[Frame]:
        """The frames that can go now, each with its attachment."""
        if (self._queue or self.copying) and (may_copy or not self.copying):
            self.copying = False
            while self._queue and self._advance(self._queue[0]):
                pass
        frames, self._frames = self._frames, []
        if self.messages:
            frames.append((pack_frame(self.messages, self._tail), None))
            self.messages, self._tail, self._frame_size = [], [], 0
        return frames

    def _put_shared(self, message: list[Any], parcel: Parcel) -> bool:
        """Send a small payload's data in shared memory, if that can be done at once."""
        if message[1] in self._queued_ids:
            return False
        shared = parcel.shared
        if shared is None or not self._carrier.carries(shared):
            if (shared := self._carrier.share(len(parcel))) is None:
                return False
            parcel.copy_at_once(shared.view)
        message[2:4] = parcel.body, -parcel.data_size
        self.small_bytes += len(parcel)
        self.messages.append(message)
        self._attachment = shared
        self._seal()
        return True

    def _enqueue(self, queued: _Queued) -> None:
        self._queue.append(queued)
        self._queued_ids[queued.id] += 1

    def _advance(self, head: _Queued) -> bool:
        if head.parcel is not None:
            head.steps = head.steps or self._transfer(head, head.parcel)
            for _ in head.steps:
                return False
        self._queue.popleft()
        self._queued_ids[head.id] -= 1
        if not self._queued_ids[head.id]:
            del self._queued_ids[head.id]
        if head.data:
            self._tail.append(head.data)
        self.messages.append(head.message)
        self._seal()
        if head.parcel is not None:
            self.read_ids.append(head.message[1])
        return True

    def _transfer(self, head: _Queued, parcel: Parcel) -> Iterator[None]:
        """Send a large payload ahead of its message, pausing wherever others must have a turn."""
        shared: SharedBuffer | None
        if parcel.common is not None and self._carrier.carries(shared := parcel.common):
            while not parcel.fill_common():
                self.copying = True
                yield
            yield from self._halt_if_torn(head, parcel)
        elif (shared := parcel.shared) is None and (shared := self._carrier.share(len(parcel))):
            for _ in parcel.copy_into(shared.view):
                self.copying = True
                yield
            yield from self._halt_if_torn(head, parcel)
        if shared is not None and self._carrier.carries(shared):
            if self.messages:
                self._seal()
            self._attachment = shared
            self.messages.append([BULK, parcel.data_size, len(parcel.body), True])
            return
        keep_freed_heap()
        head.announced = True
        self.put([BULK, parcel.data_size, len(parcel.body), False])
        for chunk in parcel.slices(CHUNK_SIZE):
            self._window.spend(len(chunk), self.clock())
            if len(chunk) < _WORTH_A_FRAME:
                self._tail.append(chunk)
                self.put([CHUNK, len(chunk)], len(chunk))
            else:
                self.messages.append([CHUNK, -len(chunk)])
                self._seal()
                self._frames.append((chunk, None))
            if self._frames:
                # The driver reads the chunk now, before the check for a write that follows.
                self.copying = True
                yield
            while self._window.is_full():
                yield
        if self.messages:
            self._seal()  # which copies the last chunk
        yield from self._halt_if_torn(head, parcel)

    def _halt_if_torn(self, head: _Queued, parcel: Parcel) -> Iterator[None]:
        if parcel.has_changed():
            self.torn_ids.append(head.message[1])
            while True:
                yield

    def _seal(self) -> None:
        self._frames.append((pack_frame(self.messages, self._tail), self._attachment))
        self.messages = []
        self._tail = []
        self._frame_size = 0
        self._attachment = None
