"""What happened in one run, as callers, handlers and the wire saw it."""

import math
from collections import Counter
from dataclasses import dataclass, field

import trio


class Violation(AssertionError):
    """A promise was broken. `promise` is its short name."""

    def __init__(self, promise, detail):
        super().__init__(f"{promise}: {detail}")
        self.promise = promise


@dataclass(slots=True)
class Run:
    """One run of a handler, or of the generator behind a stream argument."""

    started: float
    place: int  # in the order of all starts and sends
    life: int | None = None
    stopped: float = math.inf
    how: str | None = None  # returned, raised or cancelled
    cleanups: int = 0
    yielded: int = 0
    received: list = field(default_factory=list)
    saw_end: bool = False
    given_up: float = math.inf  # when the server's middleware stops waiting for it
    batches: list = field(default_factory=list, repr=False)  # those that its item was in


@dataclass(slots=True)
class Batch:
    """One run of the batched function."""

    run: Run
    numbers: list  # of the calls
    callers: list = field(repr=False, compare=False)  # their handlers' runs


@dataclass(slots=True)
class History:
    """One call."""

    began: float = math.inf
    was_connected: bool = False
    place: int | None = None
    ended: float = math.inf
    outcome: str | None = None  # result, error, cancelled, or left: in the middle of a stream
    result: object = None
    error: BaseException | None = None
    received: list = field(default_factory=list)
    waiting_since: float = 0.0
    runs: list = field(default_factory=list)
    sources: list = field(default_factory=list)
    server_retries: int = 0
    gives_up: float = math.inf  # when the server's middleware does, on the latest attempt


@dataclass(slots=True)
class Lifetime:
    started: float
    ending: str | None = None
    stopping: float = math.inf
    end_of_grace: float = math.inf


class Ledger:
    def __init__(self, schedule):
        self.calls = [History() for _ in schedule.calls]
        self.batches = []
        self.lives = []
        self.cuts = []
        self.closed = {}  # when each client was
        self.left = {}  # when each client's block ended
        self.dropped = Counter()  # the one-way calls that each client's exit said it had dropped
        self.logged_as_lost = 0
        self.crashed = set()  # the clients that were closed by a crash
        # Each Ctrl-C and each crash must reach the program, once.
        self.faults_raised = self.faults_seen = 0
        self.running = Counter()  # handlers, by peer and by server
        self.messages = []  # (time, link, kind, id) for each that was sent
        self.violations = []
        self._places = 0

    def next_place(self):
        self._places += 1
        return self._places

    def new_run(self, life=None):
        return Run(trio.current_time(), self.next_place(), life)

    def expect(self, condition, promise, detail):
        """It does not raise: inside a handler, that would only be a call's error."""
        if not condition:
            self.violations.append(Violation(promise, detail))
