"""What a seed stands for. Times are whole ticks, and few, so that events often coincide."""

import random
from dataclasses import dataclass

from .faults import CRASH_SITES

TICK = 1 / 64  # a power of two keeps sums of times exact
MIB = 1 << 20
SMALL_MESSAGE_LIMIT = 2000
# Longer than all else in a schedule: a handler that works so long has to be cancelled.
LONG = 64
_KINDS = (*("unary",) * 4, *("one-way", "stream") * 2, "stream", "upload", "duplex")


@dataclass(slots=True)
class Call:
    number: int
    client: int
    at: int
    kind: str  # unary, one-way, batched, stream, upload, duplex or missing
    size: int  # of the argument
    reply_size: int  # of the result, or of each item
    work: int  # before the result, or before each item
    cleanup: int
    raises: bool
    block: bool
    cancel: int | None = None  # these three count from `at`
    deadline: int | None = None  # of a scope around the call
    timeout: int | None = None
    items: int = 0
    reading: str | None = None  # bare, block, or hasty: with reads that get cancelled
    window: int | None = None
    read_pause: int = 0
    stop_after: int | None = None  # items; then whoever reads leaves
    upload_size: int = 0
    upload_pause: int = 0
    upload_raises: bool = False
    in_batch: str | None = None  # what its item does: succeeds, fails, or spoils the whole batch

    @property
    def uploads(self):
        return self.kind in ("upload", "duplex")

    @property
    def streams(self):
        return self.kind in ("stream", "duplex")


@dataclass(slots=True)
class Life:
    """One server at the address. The last has no ending, and outlasts the calls."""

    gap: int
    length: int = 0
    steps: int = 0
    ending: str | None = None  # leave, cancel, shutdown or fail
    grace: int = 0


@dataclass(slots=True, order=True)
class Event:
    at: int
    what: str  # call, cancel, close, cut, heal, crash or interrupt
    whom: int | str  # for a crash its site, and for an interrupt how many steps later it comes
    steps: int  # of the scheduler, to let pass first: it moves the event within its instant


@dataclass(slots=True)
class Schedule:
    seed: int
    delay: int
    server_options: dict
    client_options: list
    server_middleware: bool
    server_patience: int | None  # after which another middleware gives up on an attempt
    server_retries: bool  # by a third, when an attempt has raised or was given up
    batching: dict  # the options of the batched method
    client_middleware: bool
    client_retries: bool  # by another middleware, when a call is refused
    lives: list
    calls: list
    events: list

    def limit(self, name, client):
        """What that client and the server agree on."""
        sides = (self.server_options, self.client_options[client])
        return min(options.get(name, float("inf")) for options in sides)


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def pick(self, *choices):
        return choices[int(self.random() * len(choices))]

    def below(self, end):
        return int(self.random() * end)

    def steps(self):
        return self.pick(0, 0, 0, 0, 1, 2, 3, 5)


def plan(seed):
    dice = Dice(seed)
    span = dice.pick(1, 2, 4, 8)
    clients = dice.pick(1, 1, 1, 1, 2)
    has_large = dice.chance(0.03)
    kinds = _KINDS + ("batched",) * dice.pick(0, 0, 0, 3, 30)
    calls = [_call(dice, n, kinds, clients, span, has_large) for n in range(3 + dice.below(5))]
    events = [Event(call.at, "call", call.number, dice.steps() // 3) for call in calls]
    for call in calls:
        if call.cancel is not None:
            events.append(Event(call.at + call.cancel, "cancel", call.number, dice.steps()))
    for client in range(clients):
        if dice.chance(0.2):
            events.append(Event(dice.below(span + 6), "close", client, dice.steps()))
    at = 0
    for _ in range(dice.pick(0, 0, 0, 0, 1, 1, 2)):
        at += dice.below(span + 5)
        events.append(Event(at, "cut", 0, dice.steps()))
        at += dice.pick(0, 1, 3)
        events.append(Event(at, "heal", 0, 0))
        at += 1
    if dice.chance(0.05):
        events.append(Event(dice.below(span), "crash", dice.pick(*CRASH_SITES), dice.steps()))
    elif dice.chance(0.08):
        later = dice.below(dice.pick(30, 200, 600))
        events.append(Event(dice.pick(*events).at, "interrupt", later, dice.steps()))
    lives = [_life(dice, span) for _ in range(dice.pick(0, 0, 0, 0, 1, 1, 1, 2))]
    client_options = [_limits(dice) for _ in range(clients)]
    if dice.chance(0.05):
        client_options[0]["connect_timeout"] = dice.pick(0, 1, 3) * TICK
    return Schedule(
        seed=seed,
        delay=dice.pick(0, 0, 1, 1, 2),
        server_options=_limits(dice) | ({"max_calls": 2} if dice.chance(0.1) else {}),
        client_options=client_options,
        server_middleware=dice.chance(0.2),
        server_patience=dice.pick(1, 2, 4) if dice.chance(0.12) else None,
        server_retries=dice.chance(0.15),
        batching={
            "max_size": dice.pick(1, 2, 3, 8),
            "max_wait": dice.pick(0, 0, 1, 3) * TICK,
            "idempotent": dice.chance(0.5),
        },
        client_middleware=(has_middleware := dice.chance(0.2)),
        client_retries=has_middleware and dice.chance(0.5),
        lives=[*lives, Life(dice.pick(0, 0, 0, 2))],
        calls=calls,
        events=sorted(events),
    )


def _limits(dice):
    choices = (
        ("max_in_flight", 0.2, (1, 2, 3)),
        ("max_buffered_bytes", 0.15, (1, 100, 700)),
        ("max_stream_items", 0.3, (1, 2, 3)),
        ("max_stream_bytes", 0.1, (1, 400)),
        ("max_message_size", 0.03, (SMALL_MESSAGE_LIMIT,)),
    )
    return {name: dice.pick(*values) for name, chance, values in choices if dice.chance(chance)}


def _life(dice, span):
    ending = dice.pick("leave", "cancel", "shutdown", "shutdown", "shutdown", "fail", "fail")
    grace = dice.pick(0, 1, 2, 6) if ending == "shutdown" else 0
    return Life(dice.pick(0, 0, 0, 2), 1 + dice.below(span + 6), dice.steps(), ending, grace)


def _call(dice, number, kinds, clients, span, has_large):
    def size():
        if has_large and dice.chance(0.2):
            return dice.pick(MIB + 1, 2 * MIB + 1, 3 * MIB)  # the last two wait for credit
        return dice.pick(0, 0, 0, 0, 40, 300, 3000)

    kind = dice.pick(*kinds)
    call = Call(
        number=number,
        client=dice.below(clients),
        at=dice.below(span) + dice.pick(0, 0, 0, 0, 0, 0, 4, 8),
        kind="missing" if dice.chance(0.005) else kind,
        size=size(),
        reply_size=size(),
        work=dice.pick(0, 0, 0, 1, 1, 2),
        cleanup=dice.pick(0, 0, 0, 0, 0, 0, 1, 3),
        raises=dice.chance(0.05),
        block=dice.chance(0.9),
    )
    if dice.chance(0.2):
        call.cancel = dice.below(7)
    if dice.chance(0.1):
        call.deadline = dice.below(9)
    if dice.chance(0.1):
        call.timeout = dice.below(9)
    if dice.chance(0.1):
        call.work = LONG
    if call.kind == "batched":
        call.in_batch = dice.pick(*("succeeds",) * 4, "fails", "spoils")
    if call.streams or call.uploads:
        call.items = dice.below(5)
        call.read_pause = dice.pick(0, 0, 0, 1, 2)
        call.stop_after = 1 + dice.below(3) if dice.chance(0.25) else None
    if call.streams:
        call.reading = dice.pick("bare", "block", "block", "hasty")
        if call.reading == "bare":  # it has no verb to take options
            call.timeout, call.block = None, True
        elif dice.chance(0.2):
            call.window = dice.pick(1, 2)
    if call.uploads:
        call.upload_size = size()
        call.upload_pause = dice.pick(0, 0, 0, 1, 2)
        call.upload_raises = dice.chance(0.1)
    return call
