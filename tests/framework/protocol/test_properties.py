"""Seeded schedules of commands and frames between two wires, held to a model of each call."""

import random
from dataclasses import dataclass, field
from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from trpc._limits import LARGE, MIB
from trpc._protocol import Code, Failure, Mode

from ..codec.trips import seeded
from .ends import exchange, identify, payload, ready_ends

SIZES = [4] * 20 + [100] * 10 + [300_000, LARGE, LARGE + 1, 3 * MIB]


@dataclass
class Flow:
    """The items of a stream, in either direction."""

    sent: list = field(default_factory=list)
    arrived: list = field(default_factory=list)
    read: int = 0
    has_ended: bool = False


@dataclass
class Call:
    mode: int
    arguments: tuple
    streams: int
    is_cancelled: bool = False
    has_arrived: bool = False
    is_held: bool = False
    answer: tuple | None = None
    outcome: tuple | None = None


class Schedule:
    def __init__(self, seed, attaches, limits):
        self.random = random.Random(seed)
        self.client, self.server = ready_ends(attaches, **limits)
        self.limits = self.client.wire.limits
        self.calls = {}
        self.flows = {}
        self.started = []
        self._numbers = count()

    def run(self, steps):
        commands = [self.call, self.cancel, self.answer, self.release, self.end_upload]
        commands += [self.call, self.close_upload] + [self.send_item, self.read, self.deliver] * 5
        for _ in range(steps):
            self.random.choice(commands)()
            self.take_events()
        while self.wind_up():
            pass

    def wind_up(self):
        passed = exchange(self.client, self.server)
        self.take_events()
        return any([passed, self.release(), self.answer()])

    def pick(self, ids):
        return self.random.choice(ids) if (ids := list(ids)) else None

    def either_end(self):
        return self.random.choice([self.client, self.server])

    def value_for(self, end):
        size = self.random.choice(SIZES)
        return (next(self._numbers), size) if end.wire.has_room(size) else None

    def call(self):
        if self.client.wire.has_slot() and (value := self.value_for(self.client)):
            mode = self.random.choice([Mode.UNARY, Mode.STREAM, Mode.ONE_WAY])
            streams = 0 if mode == Mode.ONE_WAY else self.random.randrange(3)
            id = self.client.wire.start_call("m", payload(*value), mode, None, streams)
            self.calls[id] = Call(mode, value, streams)
            self.flows |= {stream: Flow() for stream in range(id, id + 1 + streams)}

    def cancel(self):
        if (id := self.pick(self.client.wire.calls)) is not None:
            self.calls[id].is_cancelled = True
            self.client.wire.cancel(id)

    def release(self):
        if (id := self.pick(id for id, call in self.calls.items() if call.is_held)) is None:
            return False
        self.calls[id].is_held = False
        self.server.wire.release_call(self.calls[id].arguments[1])
        return True

    def answer(self):
        wire = self.server.wire
        if (id := self.pick(wire.calls)) is None:
            return False
        call = self.calls[id]
        if self.random.random() < 0.3:
            call.answer = "error", Failure(Code.RAISED, str(id))
            wire.send_error(id, call.answer[1])
        elif call.mode == Mode.UNARY:
            call.answer = "result", (next(self._numbers), self.random.choice(SIZES))
            wire.send_result(id, payload(*call.answer[1]))
        else:
            call.answer = ("end",)
            wire.send_end(id)
        return True

    def send_item(self):
        end = self.either_end()
        windows = end.wire.outgoing
        id = self.pick(id for id, window in windows.items() if window.is_open())
        if id is not None and (value := self.value_for(end)):
            windows[id].spend(value[1])
            self.flows[id].sent.append(value)
            end.wire.send_item(id, payload(*value))

    def read(self):
        wire = self.either_end().wire
        if (id := self.pick(wire.incoming)) is not None:
            flow = self.flows[id]
            flow.read = self.random.randint(flow.read, len(flow.arrived))
            size = sum(size for _, size in flow.arrived[: flow.read])
            limits = self.limits
            wire.grant(id, flow.read + limits.max_stream_items, size + limits.max_stream_bytes)

    def end_upload(self):
        outgoing = self.client.wire.outgoing
        if (id := self.pick(id for id in outgoing if outgoing[id].items_granted)) is not None:
            self.client.wire.end_stream(id)

    def close_upload(self):
        if (id := self.pick(self.server.wire.incoming)) is not None:
            self.server.wire.close_stream(id)

    def deliver(self):
        source, target = self.random.sample([self.client, self.server], 2)
        source.flush()
        for _ in range(self.random.randint(0, len(source.sent))):
            source.deliver_one(target)

    def take_events(self):
        for kind, id, *fields in self.server.take_events():
            if kind == "call":
                call = self.calls[id]
                assert not call.has_arrived
                assert (identify(fields[1]), fields[2]) == (call.arguments, call.mode)
                call.has_arrived = call.is_held = True
                self.started.append(id)
            elif kind == "item":
                self.take_item(id, *fields)
            elif kind == "end":
                self.flows[id].has_ended = True
                assert self.flows[id].arrived == self.flows[id].sent
            elif kind == "cancel":
                assert self.calls[id].is_cancelled
        for kind, id, *fields in self.client.take_events():
            if kind == "item":
                assert self.calls[id].outcome is None and not self.calls[id].is_cancelled
                self.take_item(id, *fields)
            elif kind in ("result", "error", "end"):
                call = self.calls[id]
                assert call.outcome is None and not call.is_cancelled
                call.outcome = (kind, *(map(identify, fields) if kind == "result" else fields))
                assert self.flows[id].arrived == self.flows[id].sent

    def take_item(self, id, arrived):
        flow = self.flows[id]
        assert not flow.has_ended
        unread = flow.arrived[flow.read :]
        assert len(unread) < self.limits.max_stream_items
        assert sum(size for _, size in unread) < self.limits.max_stream_bytes
        flow.arrived.append(identify(arrived))
        assert flow.arrived == flow.sent[: len(flow.arrived)]


limits = st.fixed_dictionaries(
    {
        "max_in_flight": st.sampled_from([4, 1, 4096]),
        "max_buffered_bytes": st.sampled_from([256 * MIB, 1, 1000, 2 * MIB]),
        "max_stream_items": st.sampled_from([3, 1, 4096]),
        "max_stream_bytes": st.sampled_from([4 * MIB, 1, 150]),
    }
)


@seeded(50)
@given(st.integers(), st.booleans(), limits)
def test_every_call_ends_once_with_its_own_answer_and_nothing_is_left(seed, attaches, limits):
    schedule = Schedule(seed, attaches, limits)
    schedule.run(steps=300)
    calls = schedule.calls
    for call in calls.values():
        assert call.is_cancelled or (call.has_arrived and call.outcome == call.answer)
    small = [id for id in schedule.started if calls[id].arguments[1] <= LARGE]
    assert small == [id for id in calls if calls[id].arguments[1] <= LARGE]
    for wire in (schedule.client.wire, schedule.server.wire):
        assert wire.calls == wire.incoming == wire.outgoing == {}
        assert wire.outbox.is_idle()
        assert wire.outbox.large_bytes == 0
        assert wire.has_room(0)
