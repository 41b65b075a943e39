"""What one process of a pool runs, and whether it has room for more."""

from collections import Counter

from .._client import Attempt, Channel
from .._protocol import Kind, Mode

# The kinds of room that have a bound of their own. A batched method's room is its name.
_THREAD, _STREAM_THREAD, _TASK, _SESSION = range(4)
Room = int | str


class Seat:
    """An attempt's place: first in the pool's queue, and then on a member."""

    replica: "Replica | None" = None
    room: Room = _TASK
    is_abandoned = False

    def __init__(self, attempt: Attempt, number: int, *, is_suspect: bool) -> None:
        """Numbers follow the calls' arrival. A suspect was running when a member died."""
        self.attempt = attempt
        self.request = attempt.request
        self.number = number
        self.is_suspect = is_suspect


class Replica:
    """It counts a call until the server has ended it, even if its caller has left long before."""

    def __init__(self, channel: Channel, max_calls: float) -> None:
        """`max_calls` bounds those that are no streams."""
        self.channel = channel
        self.seats: dict[Seat, None] = {}
        self.load = 0
        #: Parts of the load: streams that are read, and whatever runs for callers who have left.
        self.streams = self.abandoned = 0
        self._calls = self._abandoned_threads = 0
        self.has_suspect = False
        self.has_answered = False
        self.busy_since = 0.0
        #: Whether its keeper must be woken when a count changes. Mostly a timer wakes it.
        self.is_watched = False
        self._max_calls = max_calls
        self._used: Counter[Room] = Counter()

    def can_start(self, seat: Seat) -> bool:
        channel, request = self.channel, seat.request
        end = channel.end
        if end is None or channel.state != "ready" or channel.backlog.count:
            return False
        if not end.can_send(seat.attempt.size) or (seat.is_suspect and self.has_suspect):
            return False
        if request.mode != Mode.STREAM and self._calls >= self._max_calls:
            return False
        room, size = self._room_for(request.method)
        return self._used[room] < size and self.load < end.wire.limits.max_calls

    def add(self, seat: Seat) -> None:
        """`load` itself is for `LeastBusy` to change."""
        if not self.seats:
            self.busy_since = self.channel.runtime.now()
        self.seats[seat] = None
        seat.replica, (seat.room, _) = self, self._room_for(seat.request.method)
        self._used[seat.room] += 1
        self.streams += seat.request.mode == Mode.STREAM
        self._calls += seat.request.mode != Mode.STREAM
        self.has_suspect |= seat.is_suspect
        self.notify()

    def remove(self, seat: Seat) -> None:
        del self.seats[seat]
        self._used[seat.room] -= 1
        self._calls -= seat.request.mode != Mode.STREAM
        if seat.is_abandoned:
            self.abandoned -= 1
            self._abandoned_threads -= seat.room == _THREAD
        else:
            self.streams -= seat.request.mode == Mode.STREAM
        self.clear_suspect(seat)
        self.notify()

    def abandon(self, seat: Seat) -> None:
        if seat.is_abandoned:
            return
        seat.is_abandoned = True
        self.abandoned += 1
        self._abandoned_threads += seat.room == _THREAD
        self.streams -= seat.request.mode == Mode.STREAM
        if self.is_watched or self.is_stuck():
            self.channel.changed.notify()

    def count_blocked(self) -> int:
        """The calls that it has been sent, and that need a thread there which is stuck."""
        if (end := self.channel.end) is None or not self.is_stuck():
            return 0
        rooms = [seat.room for seat in self.seats if not seat.is_abandoned]
        if not self._has_no_thread():
            return sum(room in end.wire.held_batches for room in rooms)
        return sum(room in (_THREAD, _SESSION) or isinstance(room, str) for room in rooms)

    def is_at_a_standstill(self) -> bool:
        """Whether all that it still runs is for callers who have left, or waits for such work."""
        end = self.channel.end
        has_any = self.abandoned or (end is not None and end.wire.held_threads)
        return bool(has_any) and self.load == self.abandoned + self.count_blocked()

    def clear_suspect(self, seat: Seat) -> None:
        if seat.is_suspect:
            self.has_suspect = seat.is_suspect = False

    def notify(self) -> None:
        if self.is_watched:
            self.channel.changed.notify()

    def is_stuck(self) -> bool:
        """Whether some method cannot run until work that was cancelled has ended."""
        end = self.channel.end
        return self._has_no_thread() or (end is not None and bool(end.wire.held_batches))

    def _has_no_thread(self) -> bool:
        """Whether every thread that our calls may use is held by a call that was cancelled."""
        if (end := self.channel.end) is None:
            return False
        threads, limits = end.wire.offer.threads, end.wire.limits
        usable = min(threads, self._max_calls, limits.max_calls, limits.max_in_flight)
        # A member cannot report a thread that holds the GIL, so our own count matters too.
        return end.wire.held_threads >= threads or self._abandoned_threads >= usable

    def silent_for(self, now: float) -> float:
        end = self.channel.end
        return now - max(self.busy_since, end.heard_at if end else 0) if self.load else 0

    def _room_for(self, name: str) -> tuple[Room, float]:
        """Which room a method's calls take, and how many it holds."""
        assert self.channel.end is not None
        wire = self.channel.end.wire
        method = wire.offer.method(name)
        if method.kind == Kind.FUNCTION:
            # Threads that were left behind by other clients' calls, or by calls that have answers.
            others = max(wire.held_threads - self._abandoned_threads, 0)
            return _THREAD, wire.offer.threads - others - len(self.channel.end.thread_users)
        if method.kind == Kind.BATCHED:
            is_blocked = wire.held_threads >= wire.offer.threads or name in wire.held_batches
            return name, 0 if is_blocked else 2 * method.batch_size  # one runs, and one is next
        if method.kind == Kind.GENERATOR:
            return _STREAM_THREAD, wire.offer.stream_threads
        if method.kind == Kind.SESSION:
            return _SESSION, wire.limits.max_calls
        return _TASK, wire.limits.max_in_flight
