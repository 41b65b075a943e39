"""A line in which tasks wait for their turn."""

from collections import OrderedDict

from .condition import Condition


class Line:
    """First come, first served. Unlike a lock's, a place can be taken before its task has started.

    Each place is the condition on which its task waits, and is notified when it has become the
    first. Whoever lets tasks join bounds their number.
    """

    def __init__(self) -> None:
        self._places: OrderedDict[Condition, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, place: Condition) -> bool:
        return place in self._places

    def join(self, place: Condition) -> None:
        """One that is in the line already keeps its place."""
        self._places[place] = None

    def is_first(self, place: Condition) -> bool:
        return next(iter(self._places), None) is place

    def leave(self, place: Condition) -> None:
        was_first = self.is_first(place)
        self._places.pop(place, None)
        if was_first:
            self.notify_first()

    def notify_first(self) -> None:
        if self._places:
            next(iter(self._places)).notify()
