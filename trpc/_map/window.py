"""The items of a map that have been read, and whose results the user has not yet taken."""

from collections import deque
from typing import Any

from .._runtime import Condition, Job, Runtime


class Outcome:
    """How one item's call has ended."""

    __slots__ = ("error", "has_begun", "has_ended", "value")

    def __init__(self) -> None:
        self.has_begun = self.has_ended = False
        self.value: Any = None
        self.error: BaseException | None = None


class Window(Job[None]):
    """As a job, it is done when no more outcomes will come. Its error is that of the items.

    It takes no lock, so Ctrl-C can interrupt the user's thread anywhere. Each count has one writer.
    """

    #: The loop on which the calls run.
    runtime: Runtime | None = None

    def __init__(self, limit: int, *, ordered: bool) -> None:
        super().__init__()
        self._limit = limit
        self._ordered = ordered
        self._waiting_in_order: deque[Outcome] = deque()
        self._opened = self._made_ready = 0
        self.items_read = 0
        self.ready: deque[Outcome] = deque()
        #: For whoever reads the items. The user waits on `changed`.
        self.room_changed = Condition()
        #: Done once no more results can be taken. Its error says why.
        self.closed = Job[None]()

    def has_room(self) -> bool:
        # In this order, and the reverse in `end`, a race can only make the window seem fuller.
        unread = self.items_read - self._made_ready + len(self.ready)
        return unread < self._limit and not self.closed.is_done

    def is_readable(self) -> bool:
        return bool(self.ready) or self.is_done

    def have_all_ended(self) -> bool:
        return self._made_ready == self._opened

    def open(self) -> Outcome:
        outcome = Outcome()
        self._opened += 1
        if self._ordered:
            self._waiting_in_order.append(outcome)
        return outcome

    def end(self, outcome: Outcome) -> None:
        outcome.has_ended = True
        if not self._ordered:
            self.ready.append(outcome)
            self._made_ready += 1
        while self._waiting_in_order and self._waiting_in_order[0].has_ended:
            self.ready.append(self._waiting_in_order.popleft())
            self._made_ready += 1
        if self.ready:
            self.changed.notify()

    def take(self) -> Outcome | None:
        try:
            outcome = self.ready.popleft()
        except IndexError:
            return None
        self.room_changed.notify()
        return outcome

    def close(self, reason: BaseException) -> None:
        """Drop the results, and wake all who wait. For any thread."""
        self.closed.finish(self.closed.error or reason)
        self.ready = deque(maxlen=0)  # the loop may be in the middle of an `end`
        self.finish()
