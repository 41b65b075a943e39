"""What each session's caller and its generator saw."""

from dataclasses import dataclass, field

from .. import ledger


@dataclass
class Opening:
    """One run of a generator that has reached its `yield`."""

    closes: list = field(default_factory=list)  # resumed, rolled back, or the name of an error
    has_finished: bool = False  # the code after its `yield`
    started: list = field(default_factory=list)  # the numbers of its steps
    running: int = 0  # its calls, and the sessions within it
    is_in_thread: bool = False


@dataclass
class History:
    was_entered: bool = False
    left_cleanly: bool = False
    outcome: str | None = None  # result, error or cancelled
    error: BaseException | None = None
    one_way_steps: list = field(default_factory=list)
    openings: list = field(default_factory=list)


class Ledger(ledger.Ledger):
    def __init__(self, schedule):
        super().__init__(schedule)
        self.calls = [History() for _ in schedule.calls]
