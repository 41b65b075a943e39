"""A quick batch of schedules, and proof that the checks catch a product that is broken."""

from contextlib import suppress

import pytest
import trio

from trpc._batching import queue
from trpc._client.attempt import Attempt
from trpc._client.end import ClientEnd
from trpc._connection.stream import Inlet
from trpc._protocol import ServerWire, Window, events
from trpc._protocol.messages import END
from trpc._runtime.on_trio import _Nursery as TrioNursery
from trpc._server.call import ServerCall
from trpc._server.end import ServerEnd

from .checks import check
from .sabotage import sabotage_test
from .schedule import plan
from .simulate import simulate
from .world import play

# A call that was built, and then interrupted.
pytestmark = pytest.mark.filterwarnings("ignore:the call of", "ignore:coroutine")


def test_a_batch_of_schedules_keeps_every_promise():
    ledgers = [simulate(seed) for seed in range(250)]
    assert sum(ledger.faults_seen for ledger in ledgers) > 10
    calls = [call for ledger in ledgers for call in ledger.calls]
    assert {call.outcome for call in calls} == {"result", "error", "cancelled", "left"}


def test_a_seed_replays_its_run_exactly():
    def trace(seed):
        ledger = simulate(seed)
        messages = [(at, kind, id) for at, _, kind, id in ledger.messages]
        return messages, [(call.place, call.ended, call.runs) for call in ledger.calls]

    assert [trace(seed) for seed in range(15)] == [trace(seed) for seed in range(15)]


def forget_a_result(self, event, on_event=ClientEnd.on_event):
    if isinstance(event, events.Result):
        del self._attempts[event.id]
    else:
        on_event(self, event)


def answer_twice(self, id, send_end=ServerWire.send_end):
    send_end(self, id)
    self.outbox.put([END, id])


async def run_twice(self, *arguments, invoke=ServerCall._invoke):
    await invoke(self, *arguments)
    return await invoke(self, *arguments)


def ignore_a_cancel(self, event, on_event=ServerEnd.on_event):
    return None if isinstance(event, events.Cancel) else on_event(self, event)


def ignore_every_stop(self, reason):
    self.task and setattr(self.task, "scope", trio.CancelScope())


def put_an_item_first(self, payloads, put=Inlet.put):
    put(self, payloads)
    self._payloads.rotate()


async def start_the_last_first(self, task, run=ServerEnd._run_next_call):
    self._starting.rotate()
    await run(self, task)


def deny_sending(self, mark_sent=Attempt.mark_sent):
    mark_sent(self)
    if self.state == "sent":
        self.state = "being read"


def leave_a_task(self, on_ready=ClientEnd.on_ready):
    on_ready(self)
    trio.lowlevel.spawn_system_task(trio.sleep_forever)


def swallow_a_crash(self, body, name, context, spawn=TrioNursery._spawn):
    async def careless(task):
        with suppress(Exception):
            await body(task)

    return spawn(self, careless, name, context)


def ignore_credit(self):
    return True


def swap_the_rows(items, rows):
    return rows[::-1]


def keep_the_rows_in_place(items, rows):
    return rows


def tell_every_caller(self, error, items):
    return error


def never_cancel_a_batch(self):
    pass


SABOTAGES = [
    (queue, "_copy_each", swap_the_rows, "values"),
    (queue, "_copy_each", keep_the_rows_in_place, "values"),
    (queue.Queue, "_for_callers", tell_every_caller, "private errors"),
    (queue.Batch, "cancel", never_cancel_a_batch, "batches"),
    (ClientEnd, "on_event", forget_a_result, "ends once"),
    (ServerWire, "send_end", answer_twice, "ends once"),
    (ServerCall, "_invoke", run_twice, "runs once"),
    (Attempt, "mark_sent", deny_sending, "runs once"),
    (ServerEnd, "on_event", ignore_a_cancel, "cancelled"),
    (ServerCall, "cancel", ignore_every_stop, "cancelled"),
    (Inlet, "put", put_an_item_first, "prefix"),
    (ServerEnd, "_run_next_call", start_the_last_first, "order of starts"),
    (ClientEnd, "on_ready", leave_a_task, "nothing left"),
    (TrioNursery, "_spawn", swallow_a_crash, "faults surface"),
    (Window, "is_open", ignore_credit, "credit"),
]


test_a_broken_promise_is_caught = sabotage_test(SABOTAGES, range(300), plan, play, check)
