"""A quick batch of a group's schedules, and proof that the checks catch a group that is broken."""

from trpc._members.group import broadcast
from trpc._members.group.order import Order
from trpc._server.call import CALLER_LEFT, ServerCall

from ..sabotage import sabotage_test
from . import check, plan, play, simulate

# Those that `python -m tests.simulation` plays as groups.
SEEDS = range(9, 5000, 10)


def test_a_batch_of_schedules_keeps_every_promise():
    ledgers = [simulate(seed) for seed in SEEDS[:120]]
    assert 5 < sum(ledger.loss is not None for ledger in ledgers) < 60
    kinds = {kind for ledger in ledgers for _, (kind, _, _) in ledger.deeds[0]}
    assert kinds == {"plain", "batch", "step", "cleanup", "async"}


def test_a_seed_replays_its_run_exactly():
    def trace(seed):
        ledger = simulate(seed)
        return ledger.deeds, [(call.outcome, call.ended) for call in ledger.calls]

    assert [trace(seed) for seed in SEEDS[:10]] == [trace(seed) for seed in SEEDS[:10]]


def let_every_call_pass(self, ticket, *, needs_turn):
    pass


def cancel_in_a_turn(self):
    self.cancel(CALLER_LEFT)


def suspect_every_stream(self, ticket, broadcast, *, is_suspect, finish=Order.finish, **options):
    finish(self, ticket, broadcast, is_suspect=True, **options)


def pass_on_a_refusal(error):
    return False


SABOTAGES = [
    (Order, "line_up_to_send", let_every_call_pass, "same order"),
    (ServerCall, "on_cancel", cancel_in_a_turn, "same order"),
    (Order, "finish", suspect_every_stream, "lost for a reason"),
    (broadcast, "_never_ran", pass_on_a_refusal, "no false retry"),
]


test_a_broken_promise_is_caught = sabotage_test(SABOTAGES, SEEDS, plan, play, check)
