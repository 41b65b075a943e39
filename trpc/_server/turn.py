"""The calls that a group has sent in one turn. Every rank must run them, and in the same way."""

from .._runtime import Condition


class Turn:
    """Several calls in one turn are the items of one batch."""

    def __init__(self, size: int) -> None:
        self.not_arrived = size
        #: Those that have not been answered, whether they have arrived or not.
        self.unanswered = size
        self.changed = Condition()

    def note_answer(self) -> None:
        self.unanswered -= 1
        self.changed.notify()
