"""A quick batch of a pool's schedules, and proof that the checks catch a pool that is broken."""

from trpc._members.dispatch import Dispatch
from trpc._members.keeper import Keeper
from trpc._members.pool import Pool
from trpc._members.queue import CallQueue
from trpc._members.replica import Replica

from ..sabotage import sabotage_test
from . import check, plan, play, simulate

# Those that `python -m tests.simulation` gives to pools, so that it can replay them.
SEEDS = range(8, 10_000, 10)


def test_a_batch_of_schedules_keeps_every_promise():
    ledgers = [simulate(seed) for seed in SEEDS[:150]]
    calls = [call for ledger in ledgers for call in ledger.calls]
    assert {call.outcome for call in calls} == {"result", "error", "cancelled", "left"}
    assert any(len(call.runs) > 1 for call in calls)
    assert any(ledger.exit_error for ledger in ledgers)
    assert any(ledger.first_stuck < ledger.closing for ledger in ledgers)


def test_a_seed_replays_its_run_exactly_with_its_threads():
    def trace(seed):
        return [(call.place, call.ended, call.runs) for call in simulate(seed).calls]

    assert [trace(seed) for seed in SEEDS[:15]] == [trace(seed) for seed in SEEDS[:15]]


def move_every_call(self, seat, runs):
    return seat.replica is not None and not seat.attempt.upload_ids and runs < 3


def move_no_call(self, seat, runs):
    return False


def deny_having_run(self, seat, runs, may_move=Dispatch._may_move):
    seat.attempt.error.may_have_run = False
    return may_move(self, seat, runs)


def serve_nobody_after_a_call(self, seat):
    self.rotation.release(seat.replica)
    seat.replica.remove(seat)


def serve_the_newest(self, seat, *, has_moved, join=CallQueue.join):
    join(self, seat, has_moved=has_moved)
    if seat in self._keys:
        self._lines[self._keys[seat]].move_to_end(seat, last=False)


def see_endless_room(self, name, room_for=Replica._room_for):
    return room_for(self, name)[0], 1000


def forget_the_suspect(self, seat, add=Replica.add):
    add(self, seat)
    self.has_suspect = False


def never_replace(self, member):
    pass


async def skip_on_start(self, channel):
    return None


def count_no_one_way_calls(self):
    return 0


SABOTAGES = [
    (Dispatch, "_may_move", move_every_call, "runs once"),
    (Dispatch, "_may_move", move_no_call, "true errors"),
    (Dispatch, "_may_move", deny_having_run, "may_have_run"),
    (CallQueue, "release", serve_nobody_after_a_call, "no idle room"),
    (CallQueue, "join", serve_the_newest, "order of starts"),
    (Replica, "_room_for", see_endless_room, "room"),
    (Replica, "add", forget_the_suspect, "suspects"),
    (Pool, "_replace_stuck", never_replace, "recovers"),
    (Keeper, "_prepare", skip_on_start, "on_start"),
    (Pool, "_count_one_way_calls", count_no_one_way_calls, "one-way"),
]


test_a_broken_promise_is_caught = sabotage_test(SABOTAGES, SEEDS, plan, play, check)
