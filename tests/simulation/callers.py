"""Makes one planned call in the way that a user would, and notes how it went."""

import math

import trio

import trpc

from .faults import side
from .schedule import LONG, TICK
from .service import Planned, index_of, parcel, pause, upload


async def make_call(client, call, schedule, ledger, scope):
    side.set(call.client)  # its middleware and its uploads run in a copy of this context
    history = ledger.calls[call.number]
    history.began = history.waiting_since = trio.current_time()
    history.place = ledger.next_place()
    if call.deadline is not None:
        scope.deadline = history.began + call.deadline * TICK
    arguments = [parcel(call, 0, call.size)]
    if call.uploads:
        window = schedule.limit("max_stream_items", call.client)
        arguments.append(upload(call, history, ledger, window))
    timeout = None if call.timeout is None else call.timeout * TICK
    outcome = "cancelled"
    with scope:
        try:
            history.was_connected = trpc.connection(client).state == "ready"
            remote = client["unary" if call.kind == "one-way" else call.kind](*arguments)
            if call.streams:
                outcome = await _read_stream(remote, call, history, timeout)
            else:
                value = await remote.remote_async(timeout, call.kind != "one-way", block=call.block)
                history.result = value and index_of(value, call, call.reply_size)
                outcome = "result"
        except (trpc.RPCError, Planned) as error:
            outcome, history.error = "error", error
        except KeyboardInterrupt:
            ledger.faults_seen += 1
    history.outcome = outcome
    history.ended = trio.current_time()


async def _read_stream(remote, call, history, timeout):
    async def wants_more(item):
        history.received.append(index_of(item, call, call.reply_size))
        if len(history.received) == call.stop_after:
            return False
        await pause(call.read_pause)
        history.waiting_since = trio.current_time()
        return True

    if call.reading == "bare":
        async for item in remote:
            if not await wants_more(item):
                return "left"
        return "result"
    stream = remote.remote_streaming(timeout, block=call.block, window=call.window)
    if call.reading == "block":
        async with stream:
            async for item in stream:
                if not await wants_more(item):
                    return "left"
        return "result"
    try:
        patience = 0
        while True:
            item = None
            with trio.move_on_after(patience * TICK):
                item = await anext(stream)
            if item is not None and not await wants_more(item):
                return "left"
            patience = 0 if item else {0: 1, 1: 2, 2: LONG}.get(patience, math.inf)
    except StopAsyncIteration:
        return "result"
    finally:
        stream.close()


async def retry_once(request, proceed):
    try:
        return await proceed()
    except trpc.RPCOverloaded:
        return await proceed()


def client_middleware(ledger):
    async def stamp(request, proceed):
        if request.args:
            number = request.metadata["stamp"] = request.args[0][0]
            ledger.calls[number].place = ledger.next_place()  # only now is it sent
        request.map_items(list)
        return await proceed()

    return stamp
