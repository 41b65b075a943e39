"""What happens to a group in one run. Times are in ticks, and a tuple has a value for each rank."""

import random
from dataclasses import dataclass

STRAGGLER_TIMEOUT = 300
# A step that outlasts straggler_timeout. Any other takes a few ticks.
LONG_STEP = 1000
IN_TURN = ("plain", "batched", "idempotent", "generator")
STREAMS = ("generator", "async_generator")


@dataclass(frozen=True)
class Call:
    number: int
    method: str
    at: int
    durations: tuple  # of its handler, or of each of its steps
    ballast: tuple  # in bytes
    #: What goes wrong on each rank. Middleware may have it "turned away", and a handler "raises",
    #: is "overloaded", "returns an error" for its item, or "ends early".
    mishaps: tuple
    held: tuple  # by the server's middleware
    is_one_way: bool
    timeout: int | None
    cancel_after: int | None
    items: int
    items_wanted: int | None
    window: int | None

    @property
    def is_long(self):
        return LONG_STEP in self.durations


@dataclass(frozen=True)
class Fault:
    what: str  # kill, drain or stall
    rank: int
    at: int
    length: int


@dataclass(frozen=True)
class Schedule:
    seed: int
    size: int
    delay: int
    batch_size: int
    batch_wait: int
    has_middleware: bool
    options: dict
    calls: list
    faults: list
    #: When the block is left. With None, that is once every caller has ended.
    exit_at: int | None


def plan(seed):
    rng = random.Random(seed)
    size, has_middleware = rng.choice((2, 2, 3)), rng.random() < 0.4
    methods = rng.sample((*IN_TURN, "coroutine", "async_generator"), rng.randint(1, 4))
    span = rng.choice((1, 10, 40))
    options = {"one_thread": rng.random() < 0.8}
    for name, values in [
        ("max_in_flight", (1, 2, 4)),
        ("max_calls", (2, 4)),
        ("max_buffered_bytes", (1000, 150_000)),
        ("max_stream_threads", (1, 2)),
    ]:
        if rng.random() < 0.2:
            options[name] = rng.choice(values)
    calls = [
        _plan_call(rng, number, rng.choice(methods), rng.randrange(span), size, has_middleware)
        for number in range(rng.randint(2, 9))
    ]
    what = rng.choice(("kill", "drain", "stall", "stall"))
    fault = Fault(what, rng.randrange(size), rng.randrange(span + 20), rng.randint(1, 20))
    return Schedule(
        seed,
        size,
        delay=rng.choice((0, 0, 1, 2)),
        batch_size=rng.choice((2, 3, 8)),
        batch_wait=rng.choice((0, 0, 5)),
        has_middleware=has_middleware,
        options=options,
        calls=calls,
        faults=[fault] * (rng.random() < 0.3),
        exit_at=rng.randrange(span + 20) if rng.random() < 0.25 else None,
    )


def _plan_call(rng, number, method, at, size, has_middleware):
    def for_each_rank(*choices):
        return tuple(rng.choice(choices) for _ in range(size))

    def sometimes(chance, value):
        return value if rng.random() < chance else None

    mishaps = ["raises", "overloaded"] + ["turned away"] * has_middleware
    if method in STREAMS:
        mishaps.append("ends early")
    elif method in ("batched", "idempotent"):
        mishaps[1] = "returns an error"
    mishap = sometimes(0.25, rng.choice(mishaps))
    is_one_way = method not in STREAMS and rng.random() < 0.15
    return Call(
        number,
        method,
        at,
        durations=for_each_rank(0, 0, 1, 4, *[LONG_STEP] * 2 * (rng.random() < 0.1)),
        ballast=for_each_rank(0, 0, 2000, 200_000) if rng.random() < 0.3 else (0,) * size,
        mishaps=for_each_rank(mishap, mishap, None),
        held=for_each_rank(0, 0, 1, 3),
        is_one_way=is_one_way,
        timeout=None if is_one_way else sometimes(0.2, rng.randint(1, 20)),
        cancel_after=None if is_one_way else sometimes(0.25, rng.randint(0, 20)),
        items=rng.randint(0, 4),
        items_wanted=sometimes(0.4, rng.randint(0, 3)),
        window=sometimes(0.5, rng.randint(1, 2)),
    )
