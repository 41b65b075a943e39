"""A pool's queue. A call waits here until a member can start it, and is then sent at once.

No call waits that some member could start. So a new call only has to look for a member if no call
of its method waits, and a member that gains room only looks at the oldest call of each method.
"""

from collections import OrderedDict
from collections.abc import Iterator

from .least_busy import LeastBusy
from .replica import Replica, Seat

# A method, and whether its calls in this line have been on a member before, and are suspects.
_Key = tuple[str, bool, bool]


class CallQueue:
    """The calls' waiting tasks bound it."""

    def __init__(self) -> None:
        #: The members that get new calls.
        self.rotation = LeastBusy[Replica]()
        #: The bytes of the calls that wait.
        self.size = 0
        self._lines: dict[_Key, OrderedDict[Seat, None]] = {}
        self._keys: dict[Seat, _Key] = {}
        self._to_serve: dict[Replica, None] = {}
        self._unsorted: dict[_Key, None] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Seat]:
        return iter(list(self._keys))

    def join(self, seat: Seat, *, has_moved: bool) -> None:
        key = seat.request.method, has_moved, seat.is_suspect
        if key not in self._lines and not self._to_serve:
            replica = self.rotation.find(lambda replica: replica.can_start(seat))
            if replica is not None:
                return self._start(seat, replica)
        line = self._lines.setdefault(key, OrderedDict())
        # Calls that move come back in any order, and many at once, so they are sorted later.
        if has_moved and line and seat.number < next(reversed(line)).number:
            self._unsorted[key] = None
        line[seat] = None
        self._keys[seat] = key
        self.size += seat.attempt.size
        if self._to_serve:  # it came while a call was being sent, and no member has seen it
            self._to_serve.update(dict.fromkeys(self.rotation))

    def leave(self, seat: Seat) -> None:
        """For a seat that waits. The next in its line may fit where it did not."""
        was_first = next(iter(self._lines[self._keys[seat]])) is seat
        if self._remove(seat) and was_first:
            for replica in self.rotation:
                self.serve(replica)

    def release(self, seat: Seat) -> None:
        """For a seat on a member, which has ended the call."""
        replica = seat.replica
        assert replica is not None
        self.rotation.release(replica)
        replica.remove(seat)
        self.serve(replica)

    def serve(self, replica: Replica) -> None:
        """Give a member the oldest calls that it can start."""
        if not self._lines:
            return
        is_serving = bool(self._to_serve)  # sending a call can make room, which leads back here
        self._to_serve[replica] = None
        while self._to_serve and not is_serving:
            replica = next(iter(self._to_serve))
            if (seat := self._oldest_for(replica)) is None:
                del self._to_serve[replica]
            else:
                self._remove(seat)
                self._start(seat, replica)

    def _oldest_for(self, replica: Replica) -> Seat | None:
        while self._unsorted:
            key, _ = self._unsorted.popitem()
            for seat in sorted(self._lines.get(key, ()), key=lambda seat: seat.number):
                self._lines[key].move_to_end(seat)
        oldest = None
        for line in self._lines.values() if replica in self.rotation else ():
            seat = next(iter(line))
            if (oldest is None or seat.number < oldest.number) and replica.can_start(seat):
                oldest = seat
        return oldest

    def _remove(self, seat: Seat) -> bool:
        """Returns whether others wait in its line."""
        key = self._keys.pop(seat)
        self.size -= seat.attempt.size
        del self._lines[key][seat]
        if not self._lines[key]:
            del self._lines[key]
        return key in self._lines

    def _start(self, seat: Seat, replica: Replica) -> None:
        self.rotation.charge(replica)
        replica.add(seat)
        replica.channel.submit(seat.attempt)
