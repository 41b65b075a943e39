import contextvars
import threading

import anyio
import pytest

import trpc

from .journal import Journal
from .probe import (
    Probe,
    blocking_client_of,
    client_of,
    collect,
    offering,
    record,
    retry_on,
    served,
    settle,
    upload,
)

both_sides = pytest.mark.parametrize("side", ["client", "server"])


def on(side, *middleware):
    options = {"middleware": list(middleware)}
    return options if side == "client" else {"server": options}


async def passing(request, proceed):
    return await proceed()


retrying = retry_on(trpc.RPCOverloaded)


def tracing(name, trace):
    async def middleware(request, proceed):
        trace.append((name, request.side, request.method, request.streaming))
        try:
            return await proceed()
        finally:
            trace.append(name)

    return middleware


def mapping(function):
    async def middleware(request, proceed):
        request.map_items(function)
        return await proceed()

    return middleware


@pytest.mark.parametrize("method", ["echo", "echo_in_thread", "count", "count_in_thread"])
async def test_middleware_nests_in_the_order_listed_around_calls_and_streams(backend, method):
    trace, streaming = [], method.startswith("count")
    a, b, c, d = (tracing(name, trace) for name in "abcd")
    async with client_of(Probe(), **on("client", a, b), **on("server", c, d)) as client:
        if streaming:
            assert await collect(client[method](2)) == [0, 1]
        else:
            assert await client[method](2) == 2
    sides = zip("abcd", ["client", "client", "server", "server"], strict=True)
    assert trace == [*[(name, side, method, streaming) for name, side in sides], *"dcba"]


@both_sides
async def test_middleware_changes_arguments_metadata_and_results(backend, side):
    async def changing(request, proceed):
        request.args = [request.args[0] + 1]
        request.kwargs["more"] = 10
        request.metadata["added"] = True
        return [await proceed()]

    def handler(number, more):
        return number + more, dict(trpc.current_call().metadata)

    given = {"given": (1, 2)}
    async with client_of(offering(handler), **on(side, changing)) as client:
        result = await client.handler(1).remote_async(metadata=given)
    assert result == [(12, {"given": (1, 2), "added": True})]
    assert given == {"given": (1, 2)}


async def test_metadata_belongs_to_one_call_and_must_have_text_keys(backend):
    async with client_of(Probe()) as client:
        assert await client.metadata().remote_async(metadata={"a": b"1"}) == {"a": b"1"}
        assert await client.metadata() == {}
        with pytest.raises(TypeError, match="str keys"):
            await client.metadata().remote_async(metadata={1: 2})
        with pytest.raises(trpc.RPCEncodeError, match=r"metadata\['a'\]"):
            await client.metadata().remote_async(metadata={"a": object()})


@both_sides
async def test_middleware_can_answer_or_refuse_without_the_handler(backend, side):
    async def guard(request, proceed):
        if request.args == ["cached"]:
            return "from the cache"
        raise PermissionError("no entry")

    expected = PermissionError if side == "client" else trpc.RPCRemoteError
    async with client_of(probe := Probe(), **on(side, guard)) as client:
        assert await client.note("cached") == "from the cache"
        with pytest.raises(expected, match="no entry"):
            await client.note("other")
        with pytest.raises(expected, match="no entry"):
            await collect(client.count())
    assert probe.journal.entries == []


@both_sides
@pytest.mark.parametrize("method", ["count", "count_in_thread"])
async def test_items_pass_through_inner_middleware_first(backend, side, method):
    chain = on(side, mapping(str), mapping(lambda number: number + 1))
    async with client_of(Probe(), **chain) as client:
        assert await collect(client[method](3)) == ["1", "2", "3"]


async def test_no_item_slips_past_middleware_when_its_stream_is_stopped(backend):
    journal, items = Journal(), []

    def secrets():
        yield "secret"
        journal.block("release")
        yield "secret"

    async def redacting(request, proceed):
        request.map_items(lambda item: "redacted")
        try:
            return await proceed()
        finally:
            journal.note("left")

    async with served(offering(secrets), **on("server", redacting)) as (server, client):
        with pytest.raises(trpc.RPCCancelled):
            async for item in client.secrets():
                items.append(item)
                server.shutdown_nowait()
                await journal.wait("left")
                journal.note("release")
    assert set(items) == {"redacted"}


@both_sides
async def test_middleware_can_try_a_call_or_a_stream_again(backend, side):
    attempts = []

    def flaky():
        attempts.append(None)
        if len(attempts) % 2:
            raise trpc.RPCOverloaded("not now")
        return len(attempts)

    async def flaky_stream():
        yield flaky()

    chain = on(side, retrying, mapping(lambda number: -number))
    async with client_of(offering(flaky, flaky_stream), **chain) as client:
        assert await client.flaky() == 2
        assert await collect(client.flaky_stream()) == [-4]


@pytest.mark.parametrize("items_read", [0, 1])
async def test_a_retry_never_takes_a_spent_upload_for_a_whole_one(backend, items_read):
    totals = []

    async def flaky(numbers):
        if not totals:
            totals.append("refused")
            for _ in range(items_read):
                await anext(numbers)
            raise trpc.RPCOverloaded("not now")
        totals.append(sum(await collect(numbers)))
        return totals[-1]

    async with client_of(offering(flaky), **on("client", retrying)) as client:
        await record(outcomes := [], client.flaky(upload([1, 2, 3])))
    assert outcomes == [6] or isinstance(outcomes[0], trpc.RPCError)
    assert totals in (["refused"], ["refused", 6])


@both_sides
async def test_cancellation_passes_through_middleware(backend, side):
    trace = []
    async with client_of(probe := Probe(), **on(side, tracing("a", trace))) as client:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(record, [], client.hang())
            await probe.journal.wait("began")
            tasks.cancel_scope.cancel()
        async for _ in client.count_in_thread():
            break
        await probe.journal.wait("ended", 2)
    assert trace.count("a") == 2


@both_sides
async def test_deadlines_and_timeouts_pass_through_middleware(backend, side):
    async with client_of(Probe(), **on(side, passing)) as client:
        with anyio.fail_after(100):
            assert 50 < await client.time_left() <= 100
        with pytest.raises(trpc.RPCTimeout):
            await client.hang().remote_async(timeout=0.01)
        with pytest.raises(trpc.RPCTimeout):
            await collect(client.stall().remote_streaming(timeout=0.01))


async def test_a_timeout_covers_the_time_that_client_middleware_takes(backend):
    async def stuck(request, proceed):
        await anyio.sleep_forever()

    async with client_of(Probe(), **on("client", stuck)) as client:
        with anyio.fail_after(5), pytest.raises(trpc.RPCTimeout):
            await client.echo().remote_async(timeout=0.01)


async def test_server_middleware_that_gives_up_on_a_thread_answers_at_once(backend):
    probe = Probe()

    async def impatient(request, proceed):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(proceed)
            await probe.journal.wait("began")
            tasks.cancel_scope.cancel()
        return "gave up"

    async with client_of(probe, **on("server", impatient)) as client:
        await record(outcomes := [], client.hold_thread().remote_async(timeout=5))
        probe.journal.note("release")
        await probe.journal.wait("ended")
    assert outcomes == ["gave up"]
    assert ("cancelled", True) in probe.journal.entries


@both_sides
async def test_a_slow_reader_pauses_its_generator_through_middleware(backend, side):
    source = Journal()

    async def endless():
        while True:
            yield source.note("made")

    async with client_of(offering(endless), max_stream_items=10, **on(side, passing)) as client:
        async with client.endless():
            await source.wait("made", 10)
            await settle(client)
            assert source.count("made") == 10


@both_sides
async def test_calls_keep_their_order_through_middleware(backend, side):
    options = on(side, passing)
    options.setdefault("server", {})["num_workers"] = 1
    async with client_of(probe := Probe(), **options) as client:
        for number in range(100):
            await client.note_in_thread(number).remote_async(need_response=False)
        await client.note_in_thread(100)
    assert probe.journal.entries == list(range(101))


@both_sides
async def test_uploads_pass_through_middleware(backend, side):
    async with client_of(Probe(), **on(side, passing)) as client:
        assert await client.total_in_thread(upload([1, 2])) == 3
        assert await collect(client.double(upload([1, 2])).remote_streaming()) == [2, 4]


async def test_what_server_middleware_sets_in_the_context_reaches_a_thread(backend):
    user = contextvars.ContextVar("user")

    async def identify(request, proceed):
        user.set(request.metadata["user"])
        return await proceed()

    async with client_of({"who": lambda: user.get()}, **on("server", identify)) as client:
        assert await client.who().remote_async(metadata={"user": "root"}) == "root"


async def test_closing_the_client_ends_a_streams_middleware(backend, make_address):
    trace = []
    async with trpc.serve(Probe(), make_address("unix")) as server:
        async with trpc.connect(server.address, **on("client", tracing("a", trace))) as client:
            stream = client.stall().remote_streaming()
            await anext(stream)
        assert trace[-1] == "a"
        with pytest.raises(trpc.RPCCancelled):
            await anext(stream)


def test_every_verb_of_a_blocking_client_runs_its_middleware_in_the_callers_context():
    user = contextvars.ContextVar("user")

    async def identify(request, proceed):
        request.metadata["user"] = user.get()
        request.map_items(str)
        return await proceed()

    async def in_a_loop():
        return await client.metadata()

    user.set("root")
    with blocking_client_of(Probe(), **on("client", identify)) as client:
        assert client.metadata().remote(metadata={"a": 1}) == {"a": 1, "user": "root"}
        assert client.metadata().remote_future().result() == {"user": "root"}
        assert list(client.count(2).remote_streaming()) == ["0", "1"]
        assert anyio.run(in_a_loop, backend="trio") == {"user": "root"}
        assert client.total(n for n in range(4)).remote_future().result() == 6


def test_a_blocking_clients_futures_are_cancelled_and_time_out_through_middleware():
    with blocking_client_of(probe := Probe(), **on("client", passing)) as client:
        future = client.hang().remote_future()
        probe.journal.block("began")
        assert future.cancel()
        probe.journal.block("ended")
        assert type(client.hang().remote_future(timeout=0.01).exception()) is trpc.RPCTimeout
        values = [1]
        future = client.echo(values).remote_future()
        values.append(2)
        assert future.result() == [1]


def test_middleware_that_is_no_list_of_functions_is_refused(make_address):
    with pytest.raises(TypeError, match="a list of async functions"):
        trpc.connect(make_address("unix"), middleware=passing)


@both_sides
@pytest.mark.parametrize("method", ["refusing", "refusing_in_thread"])
@pytest.mark.parametrize(
    "error", [trpc.RPCOverloaded("not now"), trpc.RPCCancelled("gone", may_have_run=False)]
)
async def test_an_error_after_an_item_does_not_invite_a_retry(backend, side, method, error):
    async def retry_once(request, proceed):
        try:
            return await proceed()
        except (trpc.RPCOverloaded, trpc.RPCCancelled):
            return await proceed()

    def refusing_in_thread():
        yield from (1, 2)
        raise error.with_traceback(None)

    async def refusing():
        for item in refusing_in_thread():
            yield item

    items = []
    async with client_of(offering(refusing, refusing_in_thread), **on(side, retry_once)) as client:
        with pytest.raises(trpc.RPCStreamingError, match=type(error).__name__):
            async for item in client[method]():
                items.append(item)
    assert items == [1, 2]


async def test_a_clients_item_hook_runs_in_its_middlewares_context_and_its_error_goes_there(
    backend,
):
    name, seen = contextvars.ContextVar("name"), []

    async def naming(request, proceed):
        name.set("the middleware's")
        request.map_items(lambda number: (name.get(), 1 // (2 - number)))
        try:
            return await proceed()
        except ZeroDivisionError:
            raise KeyError("translated") from None

    async with client_of(probe := Probe(), **on("client", naming)) as client:
        with pytest.raises(KeyError, match="translated"):
            async for item in client.count():
                seen.append(item)
        await probe.journal.wait("ended")
    assert seen == [("the middleware's", 0), ("the middleware's", 1)]


@pytest.mark.parametrize("middleware", [[], [passing]], ids=["without", "with"])
def test_unsent_futures_are_bounded_with_middleware_as_without(middleware):
    options = {"max_in_flight": 1, "max_buffered_bytes": 10_000, "middleware": middleware}
    with blocking_client_of(probe := Probe(), **options) as client:
        futures = [client.hear("go").remote_future()]

        def flood():
            for _ in range(200):
                futures.append(client.echo(bytes(1000)).remote_future())
                client.echo().remote_future(block=False).exception()  # the loop has caught up

        flooder = threading.Thread(target=flood)
        flooder.start()
        while trpc.connection(client).statistics().calls_waiting < 10:
            client.echo().remote_future(block=False).exception()
        flooder.join(0.1)
        assert len(futures) == 11
        probe.journal.note("go")
        flooder.join()
        assert [future.result() for future in futures[1:]] == [bytes(1000)] * 200


async def test_a_shutdown_cancels_middleware_whose_thread_has_ended(backend):
    journal, outcomes = Journal(), []

    async def lingering(request, proceed):
        await proceed()
        journal.note("returned")
        await anyio.sleep_forever()

    options = {"middleware": [lingering], "thread_timeout": 3600}
    async with (
        served(Probe(), server=options) as (server, client),
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(record, outcomes, client.echo_in_thread())
        await journal.wait("returned")
        await server.shutdown()
    assert type(outcomes[0]) is trpc.RPCCancelled
