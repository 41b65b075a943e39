"""A handler's exception arrives as an RPCRemoteError that is also of the exception's own class."""

import abc
import copy
import dataclasses
import errno
import gc
import json
import logging
import os
import pickle
import time
import traceback
import weakref
from contextlib import asynccontextmanager

import pydantic
import pytest

import trpc
import trpc.testing
from trpc._batching.errors import only_the_type
from trpc._codec.mixed_errors import remote_error

from .probe import blocking_client_of, client_of, collect, offering
from .test_errors import RegisteredFussy, error_from

OUR_FOLDER = os.path.dirname(trpc.__file__) + os.sep


def registered(cls):
    return trpc.register(cls, f"tests.own_exceptions.{cls.__name__}")


class Coded(LookupError):
    by_code = {}  # noqa: RUF012

    def __init_subclass__(cls, *, code):
        cls.by_code[code] = cls


@registered
class Missing(Coded, code=404):
    @property
    def what(self):
        return self.args[0]


class Sealing(type):
    def __new__(cls, name, bases, members):
        if any(isinstance(base, Sealing) for base in bases):
            raise RuntimeError("sealed")
        return super().__new__(cls, name, bases, members)


@registered
class Sealed(ValueError, metaclass=Sealing):
    pass


@registered
class Abstract(ValueError, metaclass=abc.ABCMeta):
    pass


@registered
@dataclasses.dataclass
class Problems(Exception):
    """It cannot be hashed, is false while empty, and has a `cause` and a `traceback` of its own."""

    problems: list

    def __len__(self):
        return len(self.problems)

    cause = traceback = property(lambda self: "its own")


class Slotted(Exception):
    __slots__ = ("code",)

    def __new__(cls, code):
        return super().__new__(cls)

    def __init__(self, code):
        self.code = code


trpc.register(Slotted, "tests.own_exceptions.Slotted", lambda error: error.code, Slotted)


@pytest.mark.parametrize(
    ("raised", "attributes"),
    [
        (ValueError("bad", 3), []),
        (KeyError("key"), []),
        (FileNotFoundError(errno.ENOENT, "gone", "a.txt"), ["errno", "strerror", "filename"]),
        (BlockingIOError(errno.EAGAIN, "later", 5), ["errno", "characters_written"]),
        (TimeoutError("slow"), ["errno"]),
        (ConnectionResetError(errno.ECONNRESET, "reset"), ["errno"]),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ["object", "start", "reason"]),
        (ModuleNotFoundError("none", name="lib"), ["name"]),
        (SyntaxError("bad", ("f.py", 1, 2, "text")), ["filename", "lineno"]),
        (MemoryError("full"), []),
        (RegisteredFussy(7, detail="why"), ["code"]),
        (Missing("page"), ["what"]),
        (Abstract("bad"), []),
        (Problems([]), ["problems"]),
        (Slotted(7), ["code"]),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_an_error_behaves_as_its_own_class_over_any_number_of_hops(raised, attributes):
    first = await error_from(raised)
    second = await error_from(first)
    for error in (first, second, copy.copy(first), copy.copy(second)):
        assert isinstance(error, type(raised))
        assert isinstance(error, trpc.RPCRemoteError)
        assert not isinstance(error, trpc.RPCTimeout | trpc.RPCConnectionLost)
        assert str(error).startswith("'task' raised ")
        assert error and error in {error}
        assert "raise error" in error.traceback
        for name in ["args", *attributes]:
            assert getattr(error, name) == getattr(raised, name)
    assert type(first.cause) is type(second.cause.cause) is type(raised)
    assert second.cause.traceback == first.traceback
    assert Coded.by_code == {404: Missing}


async def test_an_unregistered_or_sealed_class_is_caught_as_its_nearest_base():
    unregistered = await error_from(json.JSONDecodeError("bad", "{", 0))
    for error in (unregistered, await error_from(unregistered)):
        assert isinstance(error, ValueError)
        assert isinstance(error, trpc.RemoteException)
        assert error.type_name == "json.decoder.JSONDecodeError"
    sealed = await error_from(Sealed("bad"))
    assert isinstance(sealed, ValueError)
    assert type(sealed.cause) is Sealed


@pytest.mark.parametrize(
    "raised",
    [
        trpc.RPCTimeout("another call's"),
        trpc.RPCConnectionLost("another call's", may_have_run=False),
        ExceptionGroup("several", [ValueError()]),
        StopIteration(),
        type("Own", (StopAsyncIteration,), {})(),
        SystemExit(1),
        GeneratorExit(),
    ],
    ids=repr,
)
async def test_our_errors_groups_and_what_steers_python_arrive_only_as_a_cause(raised):
    error = await error_from(raised, "thread")
    assert type(error) is type(await error_from(error)) is trpc.RPCRemoteError


async def test_an_errors_own_attributes_do_not_hide_what_makes_it_an_error():
    raised = ValueError("bad")
    vars(raised).update(_plain_class=1, unmixed=2, cause=3, traceback=4)
    error = await error_from(await error_from(raised))
    assert isinstance(error, ValueError)
    assert error.cause.cause.cause == 3


async def test_an_unknown_method_is_no_attribute_error():
    async with client_of(offering()) as client:
        with pytest.raises(trpc.RPCMethodNotFound) as caught:
            await client.nothing()
    assert not isinstance(caught.value, AttributeError)


async def test_a_streams_error_is_of_its_own_class(backend):
    async def stream():
        yield 1
        raise KeyError("key")

    async with client_of(offering(stream)) as client:
        with pytest.raises(KeyError) as caught:
            await collect(client.stream())
    assert isinstance(caught.value, trpc.RPCStreamingError)


def test_a_blocking_call_and_a_future_raise_the_errors_own_class():
    def fail():
        raise Problems([])

    with blocking_client_of(offering(fail)) as client:
        with pytest.raises(Problems):
            client.fail().remote()
        with pytest.raises(Problems):
            client.fail().remote_future().result()


async def test_an_error_survives_pickle_a_deep_copy_and_being_sent_as_a_value():
    error = await error_from(FileNotFoundError(errno.ENOENT, "gone", "a.txt"))
    error.add_note("a note")
    async with client_of(offering()) as client:
        echoed = await client.echo(error)
    for same in (pickle.loads(pickle.dumps(error)), copy.deepcopy(error), echoed):  # noqa: S301
        assert type(same) is type(error)
        assert (str(same), same.filename, same.args) == (str(error), "a.txt", error.args)
        assert (same.traceback, same.__notes__) == (error.traceback, error.__notes__)


async def test_an_error_can_be_reworded_as_a_local_one_can():
    error = await error_from(Missing("page"))
    assert str(type(error)("new words")) == "new words"
    error.args = ("other words",)
    assert (str(error), error.args) == ("other words", ("other words",))


def test_the_classes_that_errors_are_made_of_are_not_kept_for_ever():
    def mix():
        own = type("Own", (Exception,), {})
        assert isinstance(remote_error(trpc.RPCRemoteError, "", own()), own)
        return weakref.ref(own)

    first, *_ = (mix() for _ in range(300))
    gc.collect()
    assert first() is None


@asynccontextmanager
async def inner_client():
    def fail(kind):
        raise {"key": KeyError, "timeout": TimeoutError}[kind]("a secret")

    async with client_of(offering(fail)) as client:
        yield client


async def test_a_shared_batch_keeps_the_class_of_a_nested_calls_error_and_nothing_else():
    async with inner_client() as inner:
        with pytest.raises(KeyError) as caught:
            await inner.fail("key")
    error = await error_from(only_the_type(caught.value, "the batch failed"))
    assert isinstance(error, KeyError)
    assert "a secret" not in f"{error} {error.args} {error.traceback} {error.cause.traceback}"


async def test_another_handlers_timeout_error_does_not_pass_for_this_calls_deadline(caplog):
    async with inner_client() as inner:
        with pytest.raises(TimeoutError) as caught:
            await inner.fail("timeout")

    def late():
        while trpc.current_call().time_left > 0:
            time.sleep(0.01)
        raise caught.value

    async with client_of(offering(late)) as client:
        with pytest.raises(trpc.RPCTimeout):
            await client.late().remote_async(0.3)
    logged = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert [record.exc_info[1] for record in logged if record.exc_info] == [caught.value]


@pytest.mark.parametrize("method", ["task", "thread"])
async def test_the_remote_traceback_has_the_handlers_frames_and_none_of_ours(backend, method):
    error = await error_from(ValueError("bad"), method)
    assert "in thread\n    raise error" in error.traceback
    assert OUR_FOLDER not in error.traceback
    assert "trpc.RPCRemoteError: " in "".join(traceback.format_exception_only(error))


def our_frames(error):
    frames = traceback.extract_tb(error.__traceback__)
    return [frame.name for frame in frames if frame.filename.startswith(OUR_FOLDER)]


async def test_the_local_traceback_has_none_of_our_frames(backend):
    assert our_frames(await error_from(ValueError("bad"))) == []


def test_a_blocking_calls_traceback_has_none_of_our_frames():
    with blocking_client_of(offering()) as client, pytest.raises(ValueError) as caught:
        client.fail().remote()
    assert our_frames(caught.value) == []


def breaks_off():
    yield 1
    raise ValueError("bad")


async def test_a_streams_traceback_has_none_of_our_frames(backend):
    async with trpc.testing.joined({"breaks_off": breaks_off}) as client:
        with pytest.raises(ValueError) as caught:
            async for _ in client.breaks_off():
                pass
    assert our_frames(caught.value) == []


def test_a_blocking_streams_traceback_has_none_of_our_frames():
    with trpc.testing.joined({"breaks_off": breaks_off}) as client:
        with pytest.raises(ValueError) as caught:
            list(client.breaks_off())
    assert our_frames(caught.value) == []


def test_an_error_whose_class_is_not_admitted_is_caught_by_its_built_in_base():
    service = {"parse": lambda text: pydantic.TypeAdapter(int).validate_python(text)}
    with trpc.testing.joined(service) as client, pytest.raises(ValueError, match="valid integer"):
        client.parse("x").remote()
