"""The promises, checked against the ledger once a schedule has been played."""

import math
from collections import Counter

import trpc
from trpc._errors import ProtocolError
from trpc._protocol import messages

from .schedule import MIB, SMALL_MESSAGE_LIMIT, TICK
from .service import Planned

# The mock clock stands still while tasks run, so promptness is exact but for rounding.
_ROUNDING = 1e-9
# A timeout lets a scope whose deadline is this near have the last word.
_TIMEOUT_SLACK = 0.02
_STREAM_TAKEN = "an earlier attempt has taken its stream"


def check(schedule, ledger):
    """Adds to the ledger's violations."""
    seen = f"{ledger.faults_seen} of {ledger.faults_raised} reached the program"
    ledger.expect(ledger.faults_seen == ledger.faults_raised, "faults surface", seen)
    _check_answers(ledger)
    _check_order(schedule, ledger)
    _check_one_way_calls(schedule, ledger)
    for batch in ledger.batches:
        _check_batch(schedule, ledger, batch)
    for call, history in zip(schedule.calls, ledger.calls, strict=True):
        if history.outcome is not None:  # the others have been reported as hung
            _CallCheck(schedule, ledger, call, history).check()


def _check_answers(ledger):
    servers = {link for _, link, kind, _ in ledger.messages if kind == messages.WELCOME}
    answers = Counter(
        (link, id)
        for _, link, kind, id in ledger.messages
        if link in servers and kind in (messages.RESULT, messages.END, messages.ERROR)
    )
    for (_, id), count in answers.items():
        ledger.expect(count == 1, "ends once", f"the id {id} was answered {count} times")


def _check_order(schedule, ledger):
    for client in range(len(schedule.client_options)):
        starts = sorted(
            (history.runs[0].place, history.place, call.number)
            for call, history in zip(schedule.calls, ledger.calls, strict=True)
            if history.runs and call.client == client and call.size <= MIB
        )
        sends = [place for _, place, _ in starts]
        numbers = [number for _, _, number in starts]
        ledger.expect(sends == sorted(sends), "order of starts", f"they started as {numbers}")


def _check_one_way_calls(schedule, ledger):
    """One that was accepted runs, or else the client's exit or its log counts it."""
    is_disturbed = ledger.cuts or len(ledger.lives) > 1
    missing = 0
    for client, left in ledger.left.items():
        made = [
            (call, history)
            for call, history in zip(schedule.calls, ledger.calls, strict=True)
            if call.client == client and call.kind == "one-way"
        ]
        dropped = ledger.dropped[client]
        ledger.expect(dropped <= len(made), "one-way", f"{dropped} of {len(made)} were dropped")
        needless = dropped > sum(history.outcome != "result" for _, history in made)
        ledger.expect(is_disturbed or not needless, "one-way", "a live server's were dropped")
        # A server that has taken a call up may still end before the call starts.
        taken_up = left - schedule.delay * TICK
        ends_later = any(life.ending and life.end_of_grace >= taken_up for life in ledger.lives)
        if client not in ledger.crashed and not ends_later and not schedule.server_patience:
            missing += sum(
                history.outcome == "result" and not history.runs and call.timeout is None
                for call, history in made
            )
    counted = ledger.dropped.total() + ledger.logged_as_lost
    is_counted = missing <= counted or ledger.faults_raised
    ledger.expect(is_counted, "one-way", f"{missing} never ran, and {counted} were reported")


def _check_batch(schedule, ledger, batch):
    def expect(condition, detail):
        ledger.expect(condition, "batches", f"{batch.numbers} {detail}")

    run, callers = batch.run, batch.callers
    expect(len(callers) <= schedule.batching["max_size"], "is too large")
    expect(all(caller.stopped >= run.started for caller in callers), "has a caller that had left")
    last_left = max(caller.stopped for caller in callers)
    expect(run.stopped <= last_left, "outlived its callers")
    if run.how == "cancelled":
        is_crash = ledger.lives[run.life].ending == "crash"
        expect(run.stopped >= last_left or is_crash, "was cancelled while a caller waited")
    is_run_again = any(caller.batches[-1] is not batch for caller in callers)
    may_run_again = schedule.batching["idempotent"] and run.how == "raised"
    expect(may_run_again or not is_run_again, "was run again")


def _after(start, ticks):
    return math.inf if ticks is None else start + ticks * TICK


class _CallCheck:
    def __init__(self, schedule, ledger, call, history):
        self.schedule = schedule
        self.ledger = ledger
        self.call = call
        self.history = history
        self.run = history.runs[-1] if history.runs else None
        self.delay = schedule.delay * TICK
        self.is_one_way = call.kind == "one-way"
        self.closed = ledger.closed.get(call.client, math.inf)
        self.has_crashed = call.client in ledger.crashed
        self.cancelled = _after(history.began, call.cancel)
        self.deadline = _after(history.began, call.deadline)
        # On a stream, it bounds the wait for each item instead.
        self.timeout = _after(history.began, None if call.streams else call.timeout)

    def expect(self, condition, promise, detail):
        if not condition:
            self.ledger.expect(False, promise, f"call {self.call.number}: {detail}")

    def check(self):
        history = self.history
        for runs, most in ((history.runs, 1 + history.server_retries), (history.sources, 1)):
            self.expect(len(runs) <= most, "runs once", f"it ran {len(runs)} times")
            self.expect(all(run.cleanups == 1 for run in runs), "nothing left", "it never ended")
        latest = min(self.cancelled, self.deadline, self.timeout + _TIMEOUT_SLACK)
        self.expect(history.ended <= latest, "prompt caller", "it outstayed a cancel or deadline")
        if history.outcome == "result":
            self._check_result()
        elif history.outcome == "error":
            self._check_error(history.error)
        self._check_prefixes()
        for run in history.runs:
            self._check_handler(run)
        for source in history.sources:
            self.expect(source.stopped <= history.ended, "cancelled", "its upload outlived it")

    def _check_result(self):
        call, history, run = self.call, self.history, self.run
        if self.is_one_way:
            is_disturbed = self.ledger.cuts or len(self.ledger.lives) > 1 or self.has_crashed
            may_be_dropped = is_disturbed or call.timeout is not None
            self.expect(run or may_be_dropped, "one-way", "it was accepted, and never ran")
            return
        self.expect(run and run.how == "returned", "values", "it succeeded, unlike its handler")
        if call.streams:
            self.expect(len(history.received) == call.items, "prefix", "it ended short")
        else:
            self.expect(history.result == 0, "values", f"its result is {history.result}")
            self.expect(call.in_batch in (None, "succeeds"), "batches", "its error was lost")

    def _check_prefixes(self):
        history, run = self.history, self.run
        source = history.sources[0] if history.sources else None
        for received, sender in ((history.received, run), (run.received if run else [], source)):
            yielded = list(range(sender.yielded if sender else 0))
            self.expect(received == yielded[: len(received)], "prefix", f"{received} of {yielded}")
        if run and run.saw_end:
            is_whole = source and source.how == "returned" and len(run.received) == source.yielded
            self.expect(is_whole, "prefix", "the handler took a part of an upload for the whole")

    def _check_error(self, error):
        history, run = self.history, self.run
        self.expect(self._is_explained(error), "true errors", f"nothing explains {error!r}")
        if isinstance(error, trpc.RPCOverloaded) or not getattr(error, "may_have_run", True):
            self.expect(run is None, "runs once", f"it ran, though {error!r} invites a retry")
        # A large item may be halfway across when middleware gives up.
        was_cut_short = "GaveUp" in str(error) or _STREAM_TAKEN in str(error)
        if (
            isinstance(error, trpc.RPCRemoteError)
            and self.call.streams
            and run
            and not was_cut_short
        ):
            unsendable = "Planned" not in str(error)
            is_whole = len(history.received) == run.yielded - unsendable
            self.expect(is_whole, "prefix", "the error overtook an item")
        if isinstance(error, trpc.RPCCancelled) and run and self.closed > history.ended:
            made = run.stopped + self.call.cleanup * TICK
            was_made = run.how != "cancelled" and made < self.ledger.lives[run.life].end_of_grace
            self.expect(not was_made, "drains", "a reply that had been made was dropped")

    def _is_explained(self, error):
        call, history, run = self.call, self.history, self.run
        endings = {life.ending for life in self.ledger.lives if life.stopping <= history.ended}
        match error:
            case Planned():
                return history.sources and history.sources[0].how == "raised"
            case trpc.RPCMethodNotFound():
                return call.kind == "missing"
            case trpc.RPCRemoteError() if run and run.how == "raised" and "Planned" in str(error):
                return isinstance(error, trpc.RPCStreamingError) == call.streams
            case trpc.RPCRemoteError() if "GaveUp" in str(error):
                return history.gives_up <= history.ended
            case trpc.RPCRemoteError() if _STREAM_TAKEN in str(error):
                return call.uploads and history.server_retries
            case trpc.RPCStreamingError():
                return call.streams and self._is_too_large(call.reply_size)
            case trpc.RPCEncodeError() if "has spent their stream" in str(error):
                return self.schedule.client_retries and self._may_be_refused()
            case trpc.RPCEncodeError():
                return self._is_too_large(max(call.size, call.reply_size, call.upload_size))
            case trpc.RPCTimeout():
                due = _after(history.waiting_since, call.timeout)
                return history.ended >= due - _ROUNDING
            case trpc.RPCOverloaded():
                return self._may_be_refused() or not call.block
            case trpc.RPCCancelled():
                return self.closed <= history.ended or endings - {"fail"}
            case trpc.RPCConnectionLost() if not isinstance(error.cause, ProtocolError):
                options = self.schedule.client_options[call.client]
                gave_up = history.began + options.get("connect_timeout", math.inf)
                causes = [*self.ledger.cuts, gave_up - _ROUNDING]
                causes += [self.closed] * self.has_crashed
                return endings & {"fail", "crash"} or min(causes) <= history.ended
        return False

    def _is_too_large(self, size):
        limit = self.schedule.limit("max_message_size", self.call.client)
        return limit == SMALL_MESSAGE_LIMIT < size

    def _may_be_refused(self):
        """A full server makes a one-way call wait instead."""
        return "max_calls" in self.schedule.server_options and not self.is_one_way

    def _check_handler(self, run):
        history, life = self.history, self.ledger.lives[run.life]
        self.expect(
            not history.was_connected or life.started <= history.began,
            "one life",
            "it was made for one server, and ran on the next",
        )
        is_new = run is history.runs[0] and run.started > life.stopping
        # A one-way call that a full server has taken up keeps its claim to a place.
        may_have_waited = self.is_one_way and "max_calls" in self.schedule.server_options
        is_new &= not (may_have_waited and history.began <= life.stopping)
        self.expect(not is_new, "drains", "it started during a shutdown")
        # When each reason to stop arose, and by when the server has to know.
        reasons = [
            (life.end_of_grace, life.end_of_grace),
            (run.given_up, run.given_up),
            (self.timeout, self.timeout + self.delay),
        ]
        if self.is_one_way:
            if self.call.size > MIB:  # its time left is counted from its arrival
                reasons[-1] = (self.timeout, math.inf)
        else:
            reasons += [(cut, cut) for cut in self.ledger.cuts if cut > run.started]
            reasons += [(cut, math.inf) for cut in self.ledger.cuts if cut == run.started]
            reasons += [(at, at + self.delay) for at in (history.ended, self.closed, self.deadline)]
        known = min(at for _, at in reasons)
        self.expect(run.stopped <= known + _ROUNDING, "cancelled", f"it ran on past {known}")
        if run.how == "cancelled":
            arose = min(at for at, _ in reasons)
            # A Ctrl-C in its own task ends the server only once its cleanup has run.
            cleaned = _after(run.stopped, self.call.cleanup)
            own_fault = self._has_bad_item() or (
                life.ending == "crash" and cleaned >= life.stopping
            )
            self.expect(run.stopped >= arose - _ROUNDING or own_fault, "spared", "needless cancel")

    def _has_bad_item(self):
        call = self.call
        return call.upload_raises or self._is_too_large(max(call.reply_size, call.upload_size))
