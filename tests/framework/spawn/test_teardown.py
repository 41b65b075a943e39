"""A child's teardown has `grace`, and a block that is left cleanly raises its failure."""

import atexit
import os
import signal
import sys
import threading
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import anyio
import pytest

import trpc
from trpc._members.launcher import LocalLauncher, Recipe
from trpc._spawn import make_plan

from ..faults.subject import Subject


@asynccontextmanager
async def ending(how):
    yield Subject()
    if how == "raises":
        raise OSError("the disk is full")
    if how == "hangs":
        await anyio.sleep_forever()
    if how == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "dies in an exit handler":
        atexit.register(os._exit, 3)
    if how == "leaves a thread":
        threading.Thread(target=threading.Event().wait).start()


@asynccontextmanager
async def saving_slowly(checkpoint):
    yield Subject()
    await anyio.sleep(1)
    Path(checkpoint).write_text("saved")


@asynccontextmanager
async def failing_twice():
    fault = MemoryError("out of memory")
    yield {"fail": lambda: trpc.current_call().server.fail(fault)}
    raise fault


@pytest.fixture
def no_leeway(monkeypatch):
    monkeypatch.setattr("trpc._spawn.reports._LEEWAY", 0)


def test_a_teardown_may_outlast_every_timeout_but_grace(tmp_path, no_leeway):
    checkpoint = tmp_path / "checkpoint"
    with trpc.spawn(saving_slowly, args=[str(checkpoint)], thread_timeout=0, close_timeout=0.1):
        pass
    assert checkpoint.read_text() == "saved"


async def test_a_teardown_that_raises_is_raised_with_its_traceback(backend):
    with pytest.raises(trpc.RPCRemoteError, match="the saver failed in its teardown") as caught:
        async with trpc.spawn(ending, args=["raises"], name="the saver"):
            pass
    assert repr(caught.value.cause) == "OSError('the disk is full')"
    assert "in ending" in caught.value.traceback


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("raises", trpc.RPCRemoteError, "the disk is full"),
        ("hangs", trpc.RPCTimeout, "killed: its teardown outlasted grace=2 s"),
        ("leaves a thread", trpc.RPCTimeout, "killed: a thread or an exit handler outlasted"),
        ("dies", trpc.RPCConnectionLost, "SIGKILL during its teardown"),
        ("dies in an exit handler", trpc.RPCConnectionLost, "code 3 during its teardown"),
    ],
)
def test_a_blocking_block_raises_each_bad_end_of_a_teardown(how, kind, words, no_leeway):
    with pytest.raises(kind, match=words), trpc.spawn(ending, args=[how], grace=2):
        pass


def test_a_child_whose_server_cannot_close_is_killed_and_that_is_raised(no_leeway):
    child = trpc.spawn(Subject, grace=0.1, thread_timeout=0, close_timeout=0.1)
    with pytest.raises(trpc.RPCTimeout, match="its server did not close"), child:
        os.kill(child.pid, signal.SIGSTOP)


async def test_the_failed_teardown_of_a_child_that_was_stopped_earlier_is_raised_too():
    child = trpc.spawn(ending, args=["raises"])
    with pytest.raises(trpc.RPCRemoteError, match="the disk is full"):
        async with child:
            status = await child.stop()
    assert status == 1


def test_the_error_that_failed_the_server_is_not_raised_a_second_time():
    with trpc.spawn(failing_twice) as client:
        with pytest.raises(trpc.RPCConnectionLost, match="out of memory"):
            client.fail().remote()


@pytest.mark.parametrize("how", ["raises", "hangs"])
async def test_nothing_more_is_raised_with_no_grace_or_after_an_error_or_a_cancellation(how):
    async with trpc.spawn(ending, args=[how], grace=0):
        pass
    with pytest.raises(KeyError) as caught:
        async with trpc.spawn(ending, args=[how], grace=3600):
            raise KeyError
    assert caught.value.__context__ is None
    with anyio.CancelScope() as scope:
        async with trpc.spawn(ending, args=[how], grace=3600):
            scope.cancel()
            await anyio.sleep_forever()
    assert scope.cancelled_caught


@pytest.mark.parametrize(("how", "kind"), [("raises", trpc.RPCRemoteError), ("well", type(None))])
async def test_a_launcher_hands_over_the_outcome_of_a_stop(how, kind):
    launcher = LocalLauncher(Recipe(make_plan(ending, args=[how]), None, None, False))
    async with launcher.start("member 0", 0, 1) as child:
        pass
    assert isinstance(child.stop_error, kind)


def test_an_exit_with_code_0_leaves_the_teardown_its_grace(tmp_path):
    with pytest.raises(SystemExit), trpc.spawn(saving_slowly, args=[str(tmp_path / "checkpoint")]):
        sys.exit(0)
    assert (tmp_path / "checkpoint").read_text() == "saved"


def test_a_teardown_that_an_error_cuts_short_is_logged(caplog):
    with pytest.raises(SystemExit), trpc.spawn(ending, args=["hangs"]):
        sys.exit(1)
    assert "killed before its teardown had ended" in caplog.text


def test_stopping_the_child_saves_even_after_an_error(tmp_path):
    spawned = trpc.spawn(saving_slowly, args=[str(tmp_path / "checkpoint")])
    with pytest.raises(ZeroDivisionError), spawned:
        try:
            raise ZeroDivisionError
        finally:
            spawned.stop().remote()
    assert (tmp_path / "checkpoint").read_text() == "saved"


@contextmanager
def noting_threads(path):
    entered_on = threading.get_ident()
    yield {"is_on_that_thread": lambda: threading.get_ident() == entered_on}
    Path(path).write_text(str(threading.get_ident() == entered_on))


@pytest.mark.parametrize("one_thread", [False, True])
def test_a_plain_context_manager_is_entered_and_left_on_the_factorys_thread(one_thread, tmp_path):
    with trpc.spawn(noting_threads, args=[str(tmp_path / "left")], one_thread=one_thread) as child:
        assert child.is_on_that_thread().remote() == one_thread
    assert (tmp_path / "left").read_text() == "True"


class Enterable:
    def __enter__(self):
        raise AssertionError

    def __exit__(self, *exc_info):
        raise AssertionError

    def ping(self):
        return "pong"


def test_a_service_that_has_enter_and_exit_is_not_entered():
    with trpc.spawn(Enterable) as child:
        assert child.ping().remote() == "pong"
