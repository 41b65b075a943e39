"""The calls that a group has sent in one turn. Every rank must run them, and in the same way."""

from .._protocol import ServerWire
from .._runtime import Condition


class Turn:
    """Several calls in one turn are the items of one batch."""

    def __init__(self, size: int, wire: ServerWire) -> None:
        self.not_arrived = size
        #: Those that have not been answered, whether they have arrived or not.
        self.unanswered = size
        self.changed = Condition()
        #: The ids of those that the batch has taken.
        self.in_the_batch: set[int] = set()
        self._size = size
        self._wire = wire

    def note_answer(self, id: int) -> None:
        """Before the answer is sent."""
        if self._size > 1 and id not in self.in_the_batch:
            # The group has to know whether all ranks have left the same calls out of the batch.
            self._wire.report_queued(id, True)
        self.unanswered -= 1
        self.changed.notify()
