"""Ctrl-C and signal handlers, at the worst moments."""

import asyncio
import os
import signal
import subprocess
import threading

import anyio
import pytest

import trpc

from ..journal import Journal
from ..probe import Probe, client_of, offering, record
from .subject import Subject
from .watching import PATIENCE

_AFTER_THE_NEXT_SEND = """
    import signal, sys, anyio, trpc

    def interrupt_after_the_next_send():
        def hook(frame, event, function):
            is_ours = frame.f_globals["__name__"].startswith("trpc")
            if is_ours and event == "c_return" and function.__name__ == "send":
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(hook)

    address, backend = sys.argv[1:]
"""
_REPLYING_SERVER = """
    async def ping():
        interrupt_after_the_next_send()
        return "pong"

    async def main():
        global future
        async with trpc.serve({"ping": ping}, address):
            future = client.ping().remote_future()
            await anyio.sleep_forever()

    with trpc.RPCClient(address) as client:
        try:
            anyio.run(main, backend=backend)
        except KeyboardInterrupt:
            print("unwound", future.result())
"""
_SENDING_CLIENT = """
    async def main():
        async with trpc.connect(address) as client:
            await client.echo(1)
            try:
                interrupt_after_the_next_send()
                await client.wait_for("never")
            except (KeyboardInterrupt, anyio.get_cancelled_exc_class()):
                while trpc.connection(client).statistics().calls_in_flight:
                    await client.echo(1)
                print(await client.echo(1), trpc.connection(client).statistics().connections_made)

    anyio.run(main, backend=backend)
"""
_BUSY_HANDLER = """
    async def spin():
        signal.raise_signal(signal.SIGINT)
        print("not interrupted")

    async def main():
        global future
        async with trpc.serve({"spin": spin}, address):
            future = client.spin().remote_future()
            await anyio.sleep_forever()

    with trpc.RPCClient(address) as client:
        try:
            anyio.run(main, backend=backend)
        except KeyboardInterrupt:
            print(repr(future.exception().cause))
"""


_INTERRUPTED_GUEST = """
    async def source():
        yield 1
        signal.raise_signal(signal.SIGINT)
        await anyio.sleep_forever()

    async def main():
        with anyio.move_on_after(20):
            try:
                await client.gather(source())
            except RuntimeError:
                await anyio.sleep_forever()

    with trpc.RPCClient(address) as client:
        try:
            anyio.run(main, backend=backend)
        except KeyboardInterrupt:
            print(client.echo("interrupted").remote())
"""


_CALLS_THAT_NEVER_WAIT = """
    async def main():
        async with trpc.connect(address) as client:
            await client.echo(1)
            interrupt_after_the_next_send()
            try:
                for number in range(100):
                    await client.echo(1).remote_async(need_response=False)
            except (KeyboardInterrupt, anyio.get_cancelled_exc_class()):
                print(number <= 1)

    anyio.run(main, backend=backend)
"""


def output_of(processes, source, *arguments):
    program = processes.script(source, *arguments, stderr=subprocess.PIPE)
    output, errors = program.communicate(timeout=3 * PATIENCE)
    assert (program.returncode, errors) == (0, "")
    return output


def test_ctrl_c_as_a_server_replies_unwinds_its_block(backend, make_address, processes):
    source = _AFTER_THE_NEXT_SEND + _REPLYING_SERVER
    assert output_of(processes, source, make_address("unix"), backend) == "unwound pong\n"


def test_ctrl_c_as_a_client_sends_cancels_that_call_alone(backend, make_address, processes):
    with trpc.RPCServer(Subject()) as server:
        server.bind(make_address("unix"))
        server.start()
        source = _AFTER_THE_NEXT_SEND + _SENDING_CLIENT
        assert output_of(processes, source, server.address, backend) == "1 1\n"


def test_ctrl_c_in_an_upload_on_the_callers_loop_reaches_the_caller(
    backend, make_address, processes
):
    with trpc.RPCServer(Subject()) as server:
        server.bind(make_address("unix"))
        server.start()
        source = _AFTER_THE_NEXT_SEND + _INTERRUPTED_GUEST
        assert output_of(processes, source, server.address, backend) == "interrupted\n"


def test_ctrl_c_ends_a_loop_of_one_way_calls(backend, make_address, processes):
    with trpc.RPCServer(Subject()) as server:
        server.bind(make_address("unix"))
        server.start()
        source = _AFTER_THE_NEXT_SEND + _CALLS_THAT_NEVER_WAIT
        assert output_of(processes, source, server.address, backend) == "True\n"


def test_ctrl_c_interrupts_a_trio_handler_and_leaves_the_block(make_address, processes):
    source = _AFTER_THE_NEXT_SEND + _BUSY_HANDLER
    assert "KeyboardInterrupt" in output_of(processes, source, make_address("unix"), "trio")


# It runs `work` again and again, with a signal at each step of trpc's code in turn.
_AT_EVERY_STEP = """
    import itertools, signal, sys, threading, trpc, warnings

    warnings.filterwarnings("ignore", "the call of|coroutine")  # built, and then interrupted

    def at_every_step(work, number):
        for step in itertools.count():
            def hook(frame, event, argument):
                nonlocal left
                if event in ("call", "c_return") and "_codec" not in frame.f_code.co_filename:
                    left -= 1
                    if left == -1:
                        sys.setprofile(None)
                        signal.raise_signal(number)

            left = step
            work(lambda: sys.setprofile(hook))
            sys.setprofile(None)
            if left >= 0:
                return print(step > 20)
"""
_HANDLER_USES_THE_CLIENT = """
    def on_sigterm(number, frame):
        if sys.argv[2] == "close":
            client.close()
        else:
            assert client.note(0, bytearray(1 << 20)).remote_future().result() is None
            assert client.echo("goodbye").remote() == "goodbye"

    def work(arm):
        global client
        with trpc.RPCClient(sys.argv[1]) as client:
            client.echo(1).remote()
            arm()
            try:
                assert client.echo(2).remote() == 2
                with client.count(bytes(0)).remote_streaming() as stream:
                    assert next(stream)[0] == 0
                    client.note("large", bytearray(1 << 20)).remote_future()
            except trpc.RPCCancelled:
                assert sys.argv[2] == "close"
            sys.setprofile(None)

    signal.signal(signal.SIGTERM, on_sigterm)
    at_every_step(work, signal.SIGTERM)
"""
_ENTERING_SPAWN = """
    import gc, os
    from tests.framework.faults.subject import Subject

    def work(arm):
        block = trpc.spawn(Subject)
        try:
            arm()
            with block:
                sys.setprofile(None)
        except KeyboardInterrupt:
            pass
        for thread in threading.enumerate():
            if thread is not threading.current_thread() and thread.is_alive():
                thread.join()
        try:
            raise AssertionError(f"a child is left: {os.waitpid(-1, os.WNOHANG)}")
        except ChildProcessError:
            pass

    gc.disable()  # Python discards a Ctrl-C that lands in the finalizer of an earlier thread
    at_every_step(work, signal.SIGINT)
"""


@pytest.mark.parametrize("use", ["call", "close"])
def test_a_signal_handler_may_use_a_client_wherever_its_thread_was(use, make_address, processes):
    with trpc.RPCServer(Subject(), max_stream_items=4) as server:
        server.bind(make_address("unix"))
        server.start()
        source = _AT_EVERY_STEP + _HANDLER_USES_THE_CLIENT
        assert output_of(processes, source, server.address, use) == "True\n"


def test_ctrl_c_at_any_step_of_entering_spawn_leaves_no_child_or_thread(processes):
    assert output_of(processes, _AT_EVERY_STEP + _ENTERING_SPAWN) == "True\n"


@pytest.mark.parametrize("backend", ["trio", "asyncio", "uvloop"])
@pytest.mark.parametrize("how", ["shutdown_nowait", "fail"])
async def test_a_signal_handler_stops_a_server_whose_loop_is_idle(backend, how, make_address):
    async with trpc.serve({}, make_address("unix")) as server:
        arguments = [OSError()] * (how == "fail")
        before = signal.signal(signal.SIGUSR1, lambda *_: getattr(server, how)(*arguments))
        sender = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1))
        sender.start()
        with anyio.move_on_after(PATIENCE) as waiting:
            await server.wait_closed()
        signal.signal(signal.SIGUSR1, before)
        sender.join()
    assert not waiting.cancel_called


@pytest.mark.parametrize("backend", ["asyncio"])
async def test_a_block_that_is_cancelled_again_and_again_still_joins_its_handlers(backend):
    journal = Journal()

    async def slow_to_clean_up():
        try:
            journal.note("began")
            await anyio.sleep_forever()
        finally:
            await journal.wait("release")
            journal.note("cleaned")

    async def hold_the_blocks():
        async with client_of(offering(slow_to_clean_up)) as client:
            await record([], client.slow_to_clean_up())

    holder = asyncio.create_task(hold_the_blocks())
    await journal.wait("began")
    for _ in range(20):
        holder.cancel()
        await asyncio.sleep(0)
    assert not holder.done()
    journal.note("release")
    with pytest.raises(asyncio.CancelledError):
        await holder
    assert journal.entries == ["began", "release", "cleaned"]


async def test_a_keyboard_interrupt_that_a_thread_raises_fails_its_call_alone(backend):
    def interrupt():
        raise KeyboardInterrupt

    async with client_of(trpc.endpoints(Probe()) | {"interrupt": interrupt}) as client:
        with pytest.raises(trpc.RPCRemoteError, match="KeyboardInterrupt"):
            await client.interrupt()
        assert await client.echo(1) == 1
