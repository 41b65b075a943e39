"""What a seed stands for in a pool. Times are in ticks."""

import math
from dataclasses import dataclass

from ..schedule import LONG, TICK, Dice

BATCH_SIZE = 2
# Long enough for a member to count as unresponsive.
_LONG_STALL = 6 * LONG
_MIXES = (
    ("plain",),
    ("plain", "plain", "other_plain", "coroutine"),
    ("coroutine", "coroutine", "stream", "upload"),
    ("coroutine", "batched"),
    ("plain", "plain_batched", "generator"),
    ("plain", "coroutine", "stream", "generator", "batched", "upload"),
)


@dataclass(slots=True)
class Call:
    number: int
    method: str
    work: float  # before the result, or before each item. Only a plain function works for ever
    is_one_way: bool = False
    block: bool = True
    raises: bool = False
    kills: bool = False  # its member
    cleanup: int = 0
    timeout: int | None = None
    deadline: int | None = None  # of a scope around the call
    items: int = 0
    stop_after: int | None = None

    @property
    def streams(self):
        return self.method in ("stream", "generator")

    @property
    def room(self):
        return "plain" if self.method == "other_plain" else self.method


@dataclass(slots=True)
class Event:
    at: int
    what: str  # call, cancel, kill, stall, drain, roll, resize, add or remove
    whom: int  # a call, a size, or which of the processes that live at that time
    steps: int  # of the scheduler, to let pass first
    ticks: int | None = None  # of a stall, or of a grace


@dataclass(slots=True)
class Schedule:
    seed: int
    size: int
    is_owned: bool
    can_overlap: bool
    delay: int
    start_time: int
    options: dict  # of the pool
    server_options: dict
    on_start: int | None  # how long it takes
    spoilt_start: int | None  # the process for which it raises
    calls: list
    events: list
    end: int | None  # of the block. With None, it waits for all calls and changes
    is_cancelled: bool  # whether a cancellation ends the block

    def has(self, *whats):
        return any(event.what in whats for event in self.events)

    def is_idempotent(self, call):
        return call.method in self.options["idempotent"]


def plan(seed):
    dice = Dice(seed)
    span, size, is_owned = dice.pick(1, 2, 4, 8), dice.pick(1, 1, 2, 2, 3), dice.chance(0.8)
    methods, one_way = dice.pick(*_MIXES), dice.pick(0, 0.2, 0.2, 0.9)
    calls = [_call(dice, n, methods, one_way, is_owned) for n in range(3 + dice.below(7))]
    events = []
    for call in calls:
        events.append(Event(at := dice.below(span), "call", call.number, dice.steps() // 3))
        if dice.chance(0.15):
            events.append(Event(at + dice.below(6), "cancel", call.number, dice.steps()))
    events += [_event(dice, span, is_owned) for _ in range(dice.pick(0, 1, 1, 1, 2, 3))]
    options = {"idempotent": [method for method in methods if dice.chance(0.5)]}
    for name, chance, values in (
        ("max_per_member", 0.25, (1, 2)),
        ("max_in_flight", 0.1, (1, 2, 3)),
        ("connect_timeout", 0.08, (0, TICK, 3 * TICK)),
        ("restart", 0.08 * is_owned, (False,)),
        ("grace", 0.2 * is_owned, (0, 2 * TICK)),
        ("stuck_timeout", 1, (2 * TICK, 2.0)),
    ):
        if dice.chance(chance):
            options[name] = dice.pick(*values)
    server_options = {"num_workers": dice.pick(1, 1, 2)}
    for name in ("max_calls", "max_stream_threads"):
        if dice.chance(0.1):
            server_options[name] = dice.pick(1, 2)
    on_start = dice.pick(0, 2) if dice.chance(0.2) else None
    return Schedule(
        seed=seed,
        size=size,
        is_owned=is_owned,
        can_overlap=dice.chance(0.6),
        delay=dice.pick(0, 0, 0, 1, 2),
        start_time=dice.pick(0, 0, 1, 3),
        options=options,
        server_options=server_options,
        on_start=on_start,
        spoilt_start=size + dice.below(2) if on_start is not None and dice.chance(0.3) else None,
        calls=calls,
        events=sorted(events, key=lambda event: event.at),
        end=dice.below(span + 5) if dice.chance(0.35) else None,
        is_cancelled=dice.chance(0.1),
    )


def _event(dice, span, is_owned):
    changes = ("roll", "resize") if is_owned else ("add", "remove")
    what = dice.pick("kill", "kill", "drain", "drain", "stall", *changes, *changes)
    event = Event(dice.below(span + 3), what, dice.below(3), dice.steps())
    if what == "stall":
        event.ticks = dice.pick(2, _LONG_STALL)
    elif what == "drain":
        event.ticks = dice.pick(0, 2, 2 * LONG)
    elif what in ("roll", "resize"):
        event.ticks = dice.pick(None, None, 0, 2)
    return event


def _call(dice, number, methods, one_way, is_owned):
    call = Call(number, dice.pick(*methods), work=dice.pick(0, 1, 1, 2, 3, 3, 5, LONG))
    call.raises, call.block = dice.chance(0.05), dice.chance(0.95)
    if dice.chance(0.12):
        call.timeout = dice.below(7)
    if dice.chance(0.06):
        call.deadline = dice.below(7)
    if call.streams or call.method == "upload":
        call.items = dice.below(4)
        call.stop_after = 1 if call.streams and dice.chance(0.25) else None
    else:
        call.is_one_way = dice.chance(one_way)
    if call.method in ("coroutine", "stream"):
        call.kills, call.cleanup = dice.chance(0.04), dice.pick(0, 0, 0, 0, 2)
    if call.room == "plain" and is_owned and not call.is_one_way and dice.chance(0.06):
        call.work, call.timeout = math.inf, 1 + dice.below(6)
    return call
