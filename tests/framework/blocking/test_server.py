import asyncio
import os
import subprocess
import sys
import threading

import pytest
import trio

import trpc

from ..faults.namespaces import two_hosts
from ..journal import Journal
from ..probe import Probe, blocking_client_of


def start(server, address):
    server.bind(address)
    server.start()
    return trpc.RPCClient(server.address)


@pytest.mark.parametrize("loop", ["asyncio", "trio", "uvloop"])
def test_a_server_runs_on_the_back_end_that_it_is_given(loop):
    async def library():
        return (
            "trio" if trio.lowlevel.in_trio_task() else type(asyncio.get_running_loop()).__module__
        )

    service = {"library": library, "divmod": divmod}
    with blocking_client_of(service, server={"backend": loop, "async_run_task": True}) as client:
        assert client.library().remote().startswith(loop)
        assert client.divmod(7, 2).remote() == (3, 1)


def test_the_steps_of_a_servers_life_must_come_in_order(make_address):
    with trpc.RPCServer(Probe()) as server:
        with pytest.raises(RuntimeError, match="call bind"):
            server.start()
        server.bind(address := make_address("ipc"))
        with pytest.raises(RuntimeError, match="already bound"):
            server.bind(make_address("ipc"))
    assert not os.path.exists(address.removeprefix("ipc://"))
    server.shutdown()
    with pytest.raises(RuntimeError, match="has been shut down"):
        server.start()


@pytest.mark.parametrize("port", ["0", "*"])
def test_the_address_has_the_real_port_once_bound(port):
    with trpc.RPCServer(Probe()) as server:
        server.bind(f"tcp://127.0.0.1:{port}")
        address = server.address
        assert int(address.removeprefix("tcp://127.0.0.1:")) > 0
        server.start()
        with trpc.RPCClient(address) as client:
            assert client.get_server_attr("address") == address


def test_unique_ipc_addresses_differ_and_work():
    address = trpc.get_unique_ipc_addr()
    assert address.startswith("ipc://")
    assert address != trpc.get_unique_ipc_addr()
    with blocking_client_of(Probe(), address) as client:
        assert client.echo(1).remote() == 1
    assert not os.path.exists(address.removeprefix("ipc://"))


def test_functions_and_instances_are_registered_before_and_after_the_start(make_address):
    with trpc.RPCServer(None) as server:
        server.register_function(abs)
        with start(server, make_address("unix")) as client:
            server.register_function(lambda: "late", name="late")
            server.register_instance(instance=Probe())
            assert client.abs(-1).remote() == 1
            assert client.late().remote() == "late"
            assert client.echo(2).remote() == 2


def test_with_no_address_it_binds_port_5555_on_loopback_alone():
    program = "import trpc\nwith trpc.RPCServer(None) as s: s.bind(); print(s.address)"
    with two_hosts() as (host, _):
        printed = subprocess.check_output(host.command(sys.executable, "-c", program), text=True)
    assert printed == "tcp://127.0.0.1:5555\n"


def test_a_subclass_may_serve_itself_without_offering_the_servers_controls(make_address):
    class Own(trpc.RPCServer):
        def __init__(self):
            super().__init__(self)
            self._server = self._lock = self._settings = "the subclass's"

        def hello(self):
            return self._server

    with Own() as server, start(server, make_address("unix")) as client:
        assert client.hello().remote() == "the subclass's"
        for name in ("bind", "start", "register_function", "register_instance", "address"):
            with pytest.raises(trpc.RPCMethodNotFound):
                client[name]().remote()


@pytest.mark.parametrize("method", ["stop", "stop_in_task"])
def test_a_handler_that_shuts_its_server_down_gets_its_answer_out(address, method):
    def stop():
        server.shutdown()
        return "stopped"

    async def stop_in_task():
        return stop()

    with trpc.RPCServer({"stop": stop, "stop_in_task": stop_in_task}, timeout=30) as server:
        with start(server, address) as client:
            assert client[method]().remote() == "stopped"
            with pytest.raises(trpc.RPCCancelled):
                client[method]().remote()


def test_a_handler_that_has_another_thread_shut_down_gets_its_answer_out(address):
    journal = Journal()

    def stop():
        journal.note("asked")
        journal.block("ended")  # the shutdown has cancelled the other call
        return "stopped"

    with trpc.RPCServer(probe := Probe(), timeout=30) as server:
        probe.journal = journal
        server.register_function(stop)
        with start(server, address) as client:
            other, stopping = client.hang().remote_future(), client.stop().remote_future()
            journal.block("asked")
            server.shutdown()
            assert stopping.result() == "stopped"
            assert type(other.exception()) is trpc.RPCCancelled


def test_many_threads_may_shut_down_at_once_and_each_waits_for_the_end(make_address):
    ended = []

    def shut_down():
        server.shutdown()
        ended.append(probe.journal.count("ended"))

    with trpc.RPCServer(probe := Probe()) as server, start(server, make_address("ipc")) as client:
        client.hang().remote(need_response=False)
        probe.journal.block("began")
        threads = [threading.Thread(target=shut_down) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert ended == [1] * 8


def test_a_client_may_shut_the_server_down(address):
    with trpc.RPCServer(probe := Probe()) as server, start(server, address) as client:
        running = client.hang().remote_future()
        probe.journal.block("began")
        client.shutdown_server()
        assert type(running.exception()) is trpc.RPCCancelled
        client.shutdown_server()


def test_both_take_the_options_of_serve_and_connect():
    options = {"allow_remote_shutdown": False, "max_message_size": 1000}
    with blocking_client_of(Probe(), server=options, max_nesting=2) as client:
        with pytest.raises(trpc.RPCRemoteError, match="allow_remote_shutdown"):
            client.shutdown_server()
        with pytest.raises(trpc.RPCEncodeError, match="max_message_size=1000"):
            client.echo(bytes(2000)).remote()
        with pytest.raises(trpc.RPCEncodeError, match="max_nesting=2"):
            client.echo([[[[]]]]).remote()
