"""The server's middleware: one that retries, around one that gives up, around one that watches."""

import trio

from .schedule import TICK
from .service import Planned


class GaveUp(Exception):
    """An attempt outlasted the middleware's patience."""


def server_middleware(schedule, ledger):
    def history_of(request):
        return ledger.calls[request.args[0][0]]

    async def retry(request, proceed):
        try:
            return await proceed()
        except (Planned, GaveUp):
            history = history_of(request)
            if any(run.yielded for run in history.runs):  # the reader would get its items twice
                raise
        history.server_retries += 1
        return await proceed()

    async def give_up(request, proceed):
        if not request.args:
            return await proceed()
        with trio.move_on_after(schedule.server_patience * TICK) as scope:
            history_of(request).gives_up = scope.deadline
            return await proceed()
        raise GaveUp

    async def watch_items(request, proceed):
        request.map_items(list)
        return await proceed()

    chain = {
        retry: schedule.server_retries,
        give_up: schedule.server_patience,
        watch_items: schedule.server_middleware,
    }
    return [middleware for middleware, is_planned in chain.items() if is_planned]
