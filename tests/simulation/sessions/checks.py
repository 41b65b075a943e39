"""The promises that can only be judged at the end. service.py checks the others as it runs."""

from ..service import Planned


def check(schedule, ledger):
    is_calm = all(event.what in ("enter", "intrude") for event in schedule.events)
    inner = {step.inner for session in schedule.calls for step in session.steps}
    for session, history in zip(schedule.calls, ledger.calls, strict=True):
        detail = f"session {session.number}: {history}"
        for opening in history.openings:
            is_once = opening.closes in (["resumed"], ["rolled back"])
            ledger.expect(is_once, "closed once", detail)
            ledger.expect(history.left_cleanly or "resumed" not in opening.closes, "commit", detail)
            ledger.expect(_is_in_order(schedule, session, opening), "in order", detail)
        used = [opening for opening in history.openings if opening.started or opening.has_finished]
        ledger.expect(len(used) <= 1, "opened once", detail)
        if history.outcome == "result":
            ledger.expect(used and used[0].has_finished, "clean exit", detail)
            has_all = used and {*history.one_way_steps} <= {*used[0].started}
            ledger.expect(has_all, "one-way calls", detail)
        has_limit = session.deadline is not None or any(
            step.timeout is not None or step.inner is not None for step in session.steps
        )
        has_middleware = schedule.client_middleware or schedule.server_middleware
        if is_calm and not (has_limit or has_middleware or session.number in inner):
            ledger.expect(_is_as_planned(session, history), "works", detail)


def _is_in_order(schedule, session, opening):
    """Other tasks, and a client's middleware, may send their calls later."""
    order = [
        step
        for step in opening.started
        if session.steps[step].method in ("function", "generator")
        and session.steps[step].how != "beside"
    ]
    return schedule.client_middleware or order == sorted(set(order))


def _is_as_planned(session, history):
    if session.raises and session.fails != "open":
        return type(history.error) is Planned
    return history.outcome == ("error" if session.fails else "result")
