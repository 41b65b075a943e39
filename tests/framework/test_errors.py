import asyncio
import copy
import json
import pathlib
import sys
import traceback

import pytest

import trpc

from .probe import Probe, client_of, collect, offering


class Fussy(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}: {detail}")
        self.code = code


@trpc.register(name="tests.errors.RegisteredFussy")
class RegisteredFussy(Fussy):
    pass


class Bag(Exception):
    def __getattr__(self, name):
        return {}[name]


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


async def error_from(error, method="task"):
    """What the caller gets when a handler raises this. The next call must work."""

    def thread():
        raise error

    async def task():
        thread()

    async with client_of(offering(task, thread)) as client:
        with pytest.raises(trpc.RPCError) as caught:
            await client[method]()
        assert await client.echo(1) == 1
        assert trpc.connection(client).statistics().connections_made == 1
    return caught.value


def test_the_errors_form_the_promised_tree():
    errors = [getattr(trpc, name) for name in trpc.__all__ if name.startswith("RPC")]
    errors = set(errors) - {trpc.RPCClient, trpc.RPCServer}
    assert len(errors) == 10
    for error in errors:
        made = error("text")
        assert isinstance(made, trpc.RPCError)
        assert (str(made), made.cause, made.traceback) == ("text", None, None)
    assert issubclass(trpc.RPCStreamingError, trpc.RPCRemoteError)
    assert issubclass(trpc.RPCMethodNotFound, trpc.RPCRemoteError)
    assert issubclass(trpc.RPCTimeout, TimeoutError)
    assert issubclass(trpc.RPCConnectionLost, ConnectionError)


@pytest.mark.parametrize("method", ["task", "thread"])
async def test_a_handlers_error_arrives_with_its_cause_and_traceback(backend, method):
    error = await error_from(ValueError("bad value", 3), method)
    assert isinstance(error, trpc.RPCRemoteError)
    assert "bad value" in str(error)
    assert (type(error.cause), error.cause.args) == (ValueError, ("bad value", 3))
    assert "raise error" in error.traceback
    assert error.traceback.rstrip() in "".join(traceback.format_exception(error))


async def test_an_exception_whose_constructor_takes_other_arguments_fails_its_call_alone(backend):
    stand_in = (await error_from(Fussy(7, detail="why"))).cause
    assert not isinstance(stand_in, Fussy)
    assert "Fussy: code 7: why" in str(stand_in)
    rebuilt = (await error_from(RegisteredFussy(7, detail="why"))).cause
    assert (type(rebuilt), rebuilt.code, str(rebuilt)) == (RegisteredFussy, 7, "code 7: why")


async def test_a_subclass_of_a_built_in_error_is_not_rebuilt_as_its_base():
    cause = (await error_from(json.JSONDecodeError("bad", "{", 0))).cause
    assert type(cause) is not ValueError
    assert "json.decoder.JSONDecodeError" in str(cause)


@pytest.mark.parametrize(
    "base",
    [Exception, RuntimeError, KeyError, FileNotFoundError, MemoryError, SyntaxError, UnicodeError],
)
async def test_a_stand_in_derives_from_the_nearest_built_in_base(base):
    original = type("Own", (type("Nearer", (base,), {}),), {"__module__": "lib"})("why")
    cause = (await error_from(original)).cause
    relayed = (await error_from(cause)).cause
    for stand_in in (cause, relayed, copy.copy(cause)):
        assert isinstance(stand_in, trpc.RemoteException)
        assert isinstance(stand_in, base)
        assert (stand_in.type_name, str(stand_in)) == ("lib.Own", f"lib.Own: {original}")
    assert (
        f"trpc.RemoteException: lib.Own: {original}" in traceback.format_exception_only(cause)[-1]
    )


async def test_a_stand_in_never_passes_for_an_exit_or_a_group():
    for base, arguments in [(SystemExit, [1]), (ExceptionGroup, ["many", [ValueError()]])]:
        cause = (await error_from(type("Own", (base,), {})(*arguments), "thread")).cause
        assert type(cause) is trpc.RemoteException


async def test_an_error_keeps_an_everyday_value_among_its_arguments():
    cause = (await error_from(FileNotFoundError(2, "gone", pathlib.Path("a")))).cause
    assert cause.filename == pathlib.Path("a")


async def test_nothing_is_imported_on_the_word_of_an_error():
    cause = (await error_from(type("Error", (Exception,), {"__module__": "this"})())).cause
    assert "this.Error" in str(cause)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "error",
    [
        ValueError(object()),
        ValueError("x" * 5_000_000),
        ValueError(bytes(100_000)),
        ValueError("\udc80"),
        KeyError(lambda: None),
        StopAsyncIteration(),
        SystemExit(3),
        ExceptionGroup("several", [ValueError(1), Fussy(1, detail="")]),
    ],
    ids=["object", "long", "buffer", "surrogate", "lambda", "stop", "exit", "group"],
)
@pytest.mark.parametrize("method", ["task", "thread"])
async def test_an_awkward_built_in_error_keeps_its_type(backend, error, method):
    arrived = await error_from(error, method)
    assert isinstance(arrived, trpc.RPCRemoteError)
    assert type(arrived.cause) is type(error)


@pytest.mark.parametrize(
    "error",
    [
        Unprintable(),
        asyncio.CancelledError(),
        StopIteration(),
        SyntaxError("m", ("f", 1, "2", "text")),
    ],
)
@pytest.mark.parametrize("method", ["task", "thread"])
async def test_a_strange_error_is_named_and_fails_its_call_alone(backend, error, method):
    arrived = await error_from(error, method)
    assert isinstance(arrived, trpc.RPCRemoteError)
    assert type(error).__name__ in str(arrived)


async def test_an_error_whose_attributes_raise_fails_its_call_alone(backend):
    async def task():
        raise Bag("full")

    async with client_of(offering(task)) as client:
        with pytest.raises(trpc.RPCRemoteError, match="Bag: full"):
            await client.task()
        assert await client.echo(1) == 1


async def test_a_handler_that_returns_a_lambda_fails_its_call_alone(backend, address):
    async with client_of(offering() | {"code": lambda: {"f": [lambda: 1]}}, address) as client:
        with pytest.raises(trpc.RPCEncodeError) as caught:
            await client.code()
        assert await client.echo(1) == 1
    for part in ("the result of 'code'", "function", "value['f'][0]", "send data instead"):
        assert part in str(caught.value)


async def test_an_argument_that_cannot_be_sent_is_located_and_nothing_runs(backend):
    async with client_of(probe := Probe()) as client:
        with pytest.raises(trpc.RPCEncodeError, match=r"object at args\[0\]\[1\].*trpc\.register"):
            await client.note([1, object()])
        with pytest.raises(trpc.RPCEncodeError, match=r"kwargs\['stop'\]"):
            await collect(client.count(stop=object()).remote_streaming())
        assert await client.echo(1) == 1
    assert probe.journal.entries == []


async def test_an_item_that_cannot_be_sent_is_a_streaming_error_and_closes_its_generator(backend):
    closed, items = [], []

    async def stream():
        try:
            yield 1
            yield object()
        finally:
            closed.append(True)

    async with client_of(offering(stream)) as client:
        with pytest.raises(trpc.RPCStreamingError, match="type object"):
            async for item in client.stream():
                items.append(item)
        assert (items, closed) == ([1], [True])


async def test_a_value_that_cannot_be_rebuilt_fails_its_call_alone(backend):
    class Brittle:
        pass

    trpc.register(Brittle, f"tests.errors.Brittle.{backend}", lambda _: 0, lambda n: 1 / n)

    async def stream():
        yield Brittle()
        yield "after the hole"

    async with client_of(offering(stream) | {"make": Brittle}) as client:
        for awaitable in (client.echo(Brittle()), client.make(), collect(client.stream())):
            with pytest.raises(trpc.RPCEncodeError, match="ZeroDivisionError"):
                await awaitable
        assert trpc.connection(client).statistics().connections_made == 1
        assert await client.echo(1) == 1


async def test_a_verb_that_does_not_fit_the_method_is_a_streaming_error(backend):
    async with client_of(probe := Probe()) as client:
        with pytest.raises(trpc.RPCStreamingError, match="'count' is a stream") as awaited:
            await client.count()
        with pytest.raises(trpc.RPCStreamingError, match="'note' is not a stream") as streamed:
            await collect(client.note("ran"))
    assert awaited.value.traceback and streamed.value.traceback
    assert probe.journal.entries == []


async def test_an_unknown_method_is_not_found_and_the_nearest_is_named(backend):
    async with client_of(Probe()) as client:
        with pytest.raises(trpc.RPCMethodNotFound, match=r"not found.*'echo'") as caught:
            await client.ecko()
        with pytest.raises(trpc.RPCMethodNotFound, match="not found"):
            await collect(client.zzz())
    assert caught.value.traceback


async def test_arguments_that_do_not_fit_are_a_remote_type_error(backend):
    async with client_of(Probe()) as client:
        for awaitable in (
            client.echo(1, 2),
            client.echo_in_thread(x=1),
            collect(client.count(1, 2)),
        ):
            with pytest.raises(trpc.RPCRemoteError, match="argument") as caught:
                await awaitable
            assert type(caught.value.cause) is TypeError


async def test_a_handler_may_refuse_a_call_but_a_nested_calls_errors_arrive_wrapped(backend):
    async def refuse():
        raise trpc.RPCOverloaded("come back later")

    async with client_of(offering(refuse)) as inner:
        with pytest.raises(trpc.RPCOverloaded, match="come back later"):
            await inner.refuse()

        async def relay(method, timeout=None):
            await inner[method]().remote_async(timeout)

        async with client_of(offering(relay)) as outer:
            for arguments, cause in [
                (["refuse"], trpc.RPCOverloaded),
                (["hang", 0.01], trpc.RPCTimeout),
                (["nothing"], trpc.RPCMethodNotFound),
                (["fail"], trpc.RPCRemoteError),
            ]:
                with pytest.raises(trpc.RPCRemoteError) as caught:
                    await outer.relay(*arguments)
                assert cause is trpc.RPCRemoteError or type(caught.value) is trpc.RPCRemoteError
                assert isinstance(caught.value.cause, cause)
    assert type(caught.value.cause.cause) is ValueError


async def test_a_key_error_in_the_body_of_connect_is_caught_by_except_key_error(backend, address):
    mine = KeyError("mine")
    with pytest.raises(KeyError) as caught:
        async with trpc.serve(Probe(), address) as server, trpc.connect(server.address) as client:
            await client.hang().remote_async(need_response=False)
            stream = client.stall().remote_streaming()
            await anext(stream)
            raise mine
    assert caught.value is mine
    assert mine.__context__ is None


@pytest.mark.parametrize("error", [ExceptionGroup("mine", [KeyError()]), SystemExit(2)])
async def test_any_other_error_of_the_body_leaves_as_itself_too(backend, error):
    with pytest.raises(type(error)) as caught:
        async with client_of(Probe()):
            raise error
    assert repr(caught.value) == repr(error)  # trio copies a group on its way out of a scope


async def test_a_plain_handlers_stop_iteration_arrives_as_itself(backend):
    async with client_of({"first": lambda: next(iter(()))}) as client:
        with pytest.raises(trpc.RPCRemoteError, match="raised StopIteration") as caught:
            await client.first()
    assert type(caught.value.cause) is StopIteration
