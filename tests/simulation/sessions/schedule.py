"""From a seed to a plan. Times are in ticks, and few, so that things often happen at once."""

import random
from dataclasses import dataclass

from ..schedule import Event

_DEEPEST = 2
METHODS = ["function", "function", "coroutine", "generator", "async_generator", "batched"]


@dataclass(frozen=True)
class Step:
    """A call in a session's block, or a session within it."""

    method: str  # one of METHODS, or "session"
    how: str  # awaited, one-way, or beside: in a task that may outlast the block
    ticks: int
    timeout: int | None
    inner: int | None


@dataclass(frozen=True)
class Session:
    number: int
    kind: str  # the method that opens it
    open_ticks: int
    close_ticks: int
    fails: str | None  # the generator's step that raises: open or close
    raises: bool  # whether its block does
    deadline: int | None
    client_patience: int | None  # when that side's middleware gives up, and tries again
    server_patience: int | None
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Schedule:
    seed: int
    pool_size: int  # 0 for one server with two clients
    delay: int
    num_workers: int
    max_in_flight: int
    one_thread: bool
    is_idempotent: bool
    client_middleware: bool
    server_middleware: bool
    calls: tuple[Session, ...]
    events: tuple[Event, ...]


def plan(seed):
    rng = random.Random(seed)
    pool_size, sessions, events = rng.choice([0, 0, 1, 2]), {}, []

    def seldom(chance, most):
        return rng.randint(0, most) if rng.random() < chance else None

    def ticks():
        return rng.choice([0, 0, 1, 2, 4])

    def add_event(at, what, whom):
        events.append(Event(at=at, steps=rng.choice([0, rng.randrange(12)]), what=what, whom=whom))

    def add_step(depth):
        if depth < _DEEPEST and rng.random() < 0.2:
            how = rng.choice(["awaited", "awaited", "beside"])
            return Step("session", how, 0, None, add_session(depth + 1))
        method = rng.choice(METHODS)
        ways = ["awaited", "beside", *["one-way"] * (not method.endswith("generator"))]
        how = rng.choice(ways)
        return Step(method, how, ticks(), None if how == "one-way" else seldom(0.2, 3), None)

    def add_steps(depth):
        steps = [add_step(depth) for _ in range(rng.randrange(5 - depth))]
        if rng.random() < 0.15:  # plain methods that have to wait for each other
            place = rng.randint(0, len(steps))
            steps[place:place] = [Step("function", "one-way", ticks(), None, None)] * 3
        return tuple(steps)

    def add_session(depth):
        sessions[number := len(sessions)] = None
        sessions[number] = Session(
            number,
            kind=rng.choice(["plain", "with_await", "with_nursery"]),
            open_ticks=ticks(),
            close_ticks=ticks(),
            fails=rng.choice([None] * 10 + ["open", "close"]),
            raises=rng.random() < 0.15,
            deadline=seldom(0.1, 12),
            client_patience=seldom(0.15, 12),
            server_patience=seldom(0.15, 12),
            steps=add_steps(depth),
        )
        return number

    for _ in range(rng.randint(1, 3)):
        add_event(at := rng.randrange(6), "enter", number := add_session(0))
        if rng.random() < 0.25:
            add_event(at + rng.randrange(12), "cancel", number)
    faults = ["kill", "drain", "cut", "close", *(["roll"] * 2 if pool_size else ["intrude"] * 2)]
    for _ in range(rng.choice([0, 1, 1, 2])):
        add_event(rng.randrange(20), rng.choice(faults), rng.randrange(6))
    return Schedule(
        seed,
        pool_size,
        delay=rng.choice([0, 0, 1]),
        num_workers=rng.choice([1, 2, 4]),
        max_in_flight=rng.choice([2, 64, 64]),
        one_thread=bool(pool_size) and rng.random() < 0.2,
        is_idempotent=rng.random() < 0.3,
        client_middleware=rng.random() < 0.3,
        server_middleware=rng.random() < 0.3,
        calls=tuple(sessions.values()),
        events=tuple(sorted(events, key=lambda event: event.at)),
    )
