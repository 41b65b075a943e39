"""What launchers and their probes need of the command: `serve`'s options, and `health`."""

import os
import signal
import socket
import sys
import threading

import anyio
import pytest

import trpc

from .faults.watching import PATIENCE
from .test_cli import TRPC, run  # noqa: F401 (a fixture)

HEALTHY = (0, "healthy\n", "")


class Model:
    def __init__(self, **keywords):
        self._keywords = keywords
        self._thread = threading.get_ident()
        self._released = threading.Event()
        self._begun = threading.Semaphore(0)

    def keywords(self):
        return self._keywords

    def is_on_its_own_thread(self):
        return threading.get_ident() == self._thread

    def block(self):
        self._begun.release()
        self._released.wait(PATIENCE)


model = Model()


def annotated(lr: float = 0.1, steps: int | None = None, fast: "bool" = False):
    return model


@pytest.fixture
def command(run):  # noqa: F811
    return run


@pytest.fixture
def serve(processes):
    def start(*words, **env):
        process = processes.start(*TRPC, "serve", f"{__name__}:Model", *words, env=os.environ | env)
        process.address = process.stdout.readline().strip()
        return process

    return start


@pytest.fixture
def health(command):
    return lambda *words: anyio.to_thread.run_sync(command, "health", *words)


def test_a_factory_gets_its_arguments_and_shares_one_thread_with_the_methods(serve):
    arguments = ["--arg", "sizes=[1, 2]", "--arg=path=/models/a=b", "--arg", "fast=true"]
    server = serve("--bind=tcp://127.0.0.1:0", "--one-thread", *arguments)
    with trpc.RPCClient(server.address) as client:
        assert client.keywords().remote() == {"sizes": [1, 2], "path": "/models/a=b", "fast": True}
        assert client.is_on_its_own_thread().remote()


@pytest.mark.parametrize(
    "env", [{"LOCAL_RANK": "3", "SLURM_LOCALID": "0"}, {"LOCAL_RANK": "", "SLURM_LOCALID": "3"}]
)
def test_a_rank_adds_its_number_on_its_host_to_the_port(serve, env):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = serve(f"--bind=tcp://127.0.0.1:{port - 3}", "--rank-ports", **env)
    assert server.address == f"tcp://127.0.0.1:{port}"


@pytest.mark.parametrize(
    ("words", "rank", "message"),
    [
        ("Model --bind=tcp://127.0.0.1:5555 --rank-ports", "", "neither is set"),
        ("Model --bind=tcp://127.0.0.1:5555 --rank-ports", "-1", "from 0 to 59980, not '-1'"),
        ("Model --bind=tcp://127.0.0.1:65535 --rank-ports", "1", "from 0 to 0, not '1'"),
        ("Model --bind=tcp://127.0.0.1:0 --rank-ports", "1", "needs a first port"),
        ("Model --bind=tcp://127.0.0.1:0 --arg 3", "", "takes NAME=JSON, not '3'"),
        ("Model --bind=tcp://127.0.0.1:0 --arg a=[1,", "", "is not JSON"),
        ("Model --bind=tcp://127.0.0.1:0 --arg a=.01", "", "write 0.01, or"),
        ("Model --bind=tcp://127.0.0.1:0 --arg a=False", "", "write false, or"),
        ("Model --bind=tcp://127.0.0.1:0 --arg a=1,2", "", "write [1, 2], or"),
        ("annotated --bind=tcp://127.0.0.1:0 --arg lr=low", "", "takes float, not the text"),
        ("annotated --bind=tcp://127.0.0.1:0 --arg steps=1k", "", "takes int, not the text"),
        ("annotated --bind=tcp://127.0.0.1:0 --arg fast=no", "", "true or false"),
        ("Model --bind=tcp://127.0.0.1:0 --arg a=1 --arg a=2", "", "given twice"),
        ("model --bind=tcp://127.0.0.1:0 --arg a=1", "", "for a class or a factory"),
        ("Model --bind=tcp://127.0.0.1:0 --one-thread --num-workers=4", "", "one or the other"),
    ],
)
def test_options_that_cannot_work_are_refused(command, monkeypatch, words, rank, message):
    monkeypatch.setenv("LOCAL_RANK", rank)
    monkeypatch.delenv("SLURM_LOCALID", raising=False)
    status, _, error = command("serve", *f"{__name__}:{words}".split())
    assert status == 1
    assert message in error


async def test_health_fails_once_a_server_drains_and_once_it_has_gone(health, remote_address):
    service = Model()
    async with (
        trpc.serve(service, remote_address) as server,
        trpc.connect(server.address) as client,
    ):
        assert await health(server.address) == HEALTHY
        await client.block().remote_async(need_response=False)
        await anyio.to_thread.run_sync(service._begun.acquire)
        server.shutdown_nowait(PATIENCE)
        status, _, error = await health(server.address)
        service._released.set()
    assert (status, "shut down" in error) == (1, True)
    status, _, error = await health(server.address, "--timeout=inf")
    assert (status, f"no server has answered at {server.address}" in error) == (1, True)


async def test_health_fails_only_while_cancelled_calls_hold_every_thread(health, make_address):
    service = Model()
    serving = trpc.serve(service, make_address("unix"), num_workers=2)
    async with serving as server, trpc.connect(server.address) as client:
        outcomes = []
        for _ in range(2):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(client.block().remote_async)
                await anyio.to_thread.run_sync(service._begun.acquire)
                assert await health(server.address) == HEALTHY
                tasks.cancel_scope.cancel()
            await trpc.connection(client).describe()  # by now the server has the cancellation
            outcomes.append(await health(server.address))
        held = f"trpc: every thread of {server.address} is held by a call that was cancelled\n"
        assert outcomes == [HEALTHY, (1, "", held)]
        service._released.set()
        await client.keywords()
        assert await health(server.address) == HEALTHY


async def test_health_needs_the_key_but_no_room_and_no_credentials(health, tmp_path):
    async def demand_a_token(request, proceed):
        if "token" not in request.metadata:
            raise PermissionError("no token")
        return await proceed()

    (key_file := tmp_path / "key").write_text("secret")
    service, options = Model(), {"num_workers": 1, "max_calls": 1, "middleware": [demand_a_token]}
    async with (
        trpc.serve(service, "tcp://127.0.0.1:0", key="secret", **options) as server,
        trpc.connect(server.address, key="secret") as client,
    ):
        await client.block().remote_async(need_response=False, metadata={"token": "yes"})
        await anyio.to_thread.run_sync(service._begun.acquire)
        with pytest.raises(trpc.RPCOverloaded):
            await client.keywords()
        assert await health(server.address, f"--key-file={key_file}") == HEALTHY
        assert "the keys differ" in (await health(server.address))[2]
        service._released.set()


@pytest.mark.skipif(sys.platform != "linux", reason="it waits with waitid")
def test_health_gives_up_on_a_server_that_is_frozen(command, serve, make_address):
    server = serve(f"--bind={make_address('unix')}")
    server.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, server.pid, os.WSTOPPED | os.WNOWAIT)
    error = f"trpc: the server at {server.address} did not answer within 0.1 s\n"
    assert command("health", server.address, "--timeout=0.1") == (1, "", error)
