"""A group's promises, checked against the ledger of a run."""

from collections import Counter

import trpc

from .schedule import STREAMS

_REFUSALS = ("overloaded", "turned away")
_BATCHED = ("batched", "idempotent")


def check(schedule, ledger):
    _check_order(schedule, ledger)
    _check_loss(schedule, ledger)
    for call, history in zip(schedule.calls, ledger.calls, strict=True):
        runs = _count_runs(ledger, call.number)
        _check_runs(call, history, runs, ledger)
        _check_values(call, history, schedule, ledger)
        if history.error is not None:
            _check_error(call, history.error, runs, schedule, ledger)


def _has_fatal_fault(schedule):
    return any(fault.what != "stall" for fault in schedule.faults)


def _count_runs(ledger, number):
    """For each rank, how often it has begun the call."""
    return [
        sum(
            number in numbers and kind != "cleanup" and not step
            for _, (kind, numbers, step) in deeds
        )
        for deeds in ledger.deeds
    ]


def _check_order(schedule, ledger):
    """A call that a rank's own code refuses is the only one that it may skip."""
    refused = {call.number for call in schedule.calls if set(call.mishaps) & set(_REFUSALS)}
    # An exit does not wait for a long step, so the ranks may stop at different points of it.
    is_cut_short = (
        ledger.loss
        or _has_fatal_fault(schedule)
        or (schedule.exit_at and any(call.is_long for call in schedule.calls))
    )
    orders = [
        [
            (kind, kept, step)
            for at, (kind, numbers, step) in deeds
            if kind != "async" and (kept := [number for number in numbers if number not in refused])
            if not is_cut_short or at < ledger.stopping
        ]
        for deeds in ledger.deeds
    ]
    longest = max(orders, key=len)
    for order in orders:
        expected = longest[: len(order)] if is_cut_short else longest
        ledger.expect(order == expected, "same order", orders)
    for deeds in ledger.deeds:
        begun = Counter(numbers for _, (kind, numbers, step) in deeds if step == 0)
        closed = Counter(numbers for _, (kind, numbers, _) in deeds if kind == "cleanup")
        ledger.expect(begun == closed, "nothing left", f"generators: {begun}, closed: {closed}")


def _check_loss(schedule, ledger):
    """A group is lost if a rank ends, or is slow to finish a call that failed or was cancelled."""
    if _has_fatal_fault(schedule):
        return
    may_drop = any(call.is_one_way and any(call.mishaps) for call in schedule.calls)
    ledger.expect(ledger.loss or may_drop or not ledger.exit_error, "clean exit", ledger.exit_error)
    if ledger.loss is None:
        return

    def is_in_trouble(call):
        history = ledger.calls[call.number]
        if call.method == "generator":  # closing one is no trouble
            return any(call.mishaps) or isinstance(history.error, trpc.RPCTimeout)
        has_left = history.outcome in ("cancelled", "left") or history.ended >= ledger.exit_began
        return any(call.mishaps) or has_left or isinstance(history.error, trpc.RPCTimeout)

    suspects = [call for call in schedule.calls if f"finish {call.method!r}" in str(ledger.loss)]
    if suspects and suspects[0].method in _BATCHED:
        has_reason = any(map(is_in_trouble, suspects)) and any(call.is_long for call in suspects)
    else:
        has_reason = any(is_in_trouble(call) and call.is_long for call in suspects)
    ledger.expect(has_reason, "lost for a reason", ledger.loss)


def _check_runs(call, history, runs, ledger):
    ledger.expect(max(runs) <= 1 or call.method == "idempotent", "runs once", (call, runs))
    was_undisturbed = ledger.stopping >= ledger.exit_began and not (
        ledger.loss or ledger.exit_error
    )
    if history.outcome == "result" and (was_undisturbed or not call.is_one_way):
        has_run = [n or mishap in _REFUSALS for n, mishap in zip(runs, call.mishaps, strict=True)]
        ledger.expect(all(has_run), "no call lost", (call, runs))


def _check_values(call, history, schedule, ledger):
    ranks, number = range(schedule.size), call.number
    rows = [[[rank, number, step] for rank in ranks] for step in range(len(history.received))]
    ledger.expect(history.received == rows, "values", (call, history))
    if history.outcome != "result" or call.is_one_way:
        return
    if call.method in STREAMS:
        items = min(call.items, 1) if set(call.mishaps) == {"ends early"} else call.items
        return ledger.expect(len(rows) == items, "values", (call, history))
    is_right = [value[:2] for value in history.result] == [[rank, number] for rank in ranks]
    ledger.expect(is_right and not any(call.mishaps), "values", (call, history))
    batches = [value[2:] for value in history.result]
    ledger.expect(batches == batches[:1] * schedule.size, "same batches", batches)


def _check_error(call, error, runs, schedule, ledger):
    says_never_ran = (
        isinstance(error, trpc.RPCOverloaded)
        or getattr(error, "may_have_run", None) is False
        or (isinstance(error, trpc.RPCTimeout) and "queue" in str(error))
    )
    is_safe = call.method == "idempotent" or not (says_never_ran and any(runs))
    ledger.expect(is_safe, "no false retry", (call, error, runs))
    if isinstance(error, trpc.RPCTimeout):
        has_reason = call.timeout is not None
    elif isinstance(error, trpc.RPCCancelled | trpc.RPCConnectionLost):
        ended = ledger.calls[call.number].ended
        has_reason = ended >= min(ledger.stopping, ledger.exit_began)
    else:
        # A batch that raises, or that differs between the ranks, fails all of its calls.
        spoils_a_batch = any(
            other.method == "batched" and {"raises", "turned away"} & set(other.mishaps)
            for other in schedule.calls
        )
        has_reason = (
            any(call.mishaps)
            or (call.method == "batched" and spoils_a_batch)
            or (isinstance(error, trpc.RPCOverloaded) and "max_stream_threads" in str(error))
            or ledger.calls[call.number].ended >= ledger.stopping
        )
    ledger.expect(has_reason, "fails alone", (call, error))
    if len(set(call.mishaps)) == 1 and call.mishaps[0] in _REFUSALS and "planned" in str(error):
        is_lost = isinstance(error, trpc.RPCConnectionLost)
        ledger.expect(is_lost or isinstance(error, trpc.RPCOverloaded), "may retry", (call, error))
