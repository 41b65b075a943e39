"""Taking an address, and giving it back."""

import errno
import os
import socket
import stat
from pathlib import Path

import pytest

import trpc

from ..faults.subject import Subject


@pytest.fixture(params=["unix", "ipc"])
def file_address(request, make_address):
    return make_address(request.param)


def path_of(address):
    return Path(address.partition("://")[2])


async def refusal(address):
    with pytest.raises(OSError) as caught:
        async with trpc.serve(Subject(), address):
            pass
    assert address in str(caught.value)
    return caught.value


async def answers(address):
    async with trpc.connect(address) as client:
        return await client.pid()


async def test_a_second_server_is_refused_a_live_address(remote_address, processes):
    first = processes.server(Subject, remote_address)
    assert (await refusal(first.address)).errno == errno.EADDRINUSE
    with pytest.raises(OSError, match="in use"), trpc.RPCServer(Subject()) as blocking:
        blocking.bind(first.address)
    assert await answers(first.address) == first.pid

    first.kill()
    first.wait()
    assert remote_address.startswith(("tcp", "tls")) or path_of(remote_address).is_socket()
    async with trpc.serve(Subject(), first.address):  # a dead server's is used again
        assert await answers(first.address) == os.getpid()


async def test_a_second_server_is_refused_a_live_name_in_this_process(make_address):
    for address in (make_address("inproc"), f"unix://@trpc-test-{os.getpid()}"):
        async with trpc.serve(Subject(), address):
            assert (await refusal(address)).errno == errno.EADDRINUSE
            assert await answers(address)


@pytest.mark.parametrize("kind", ["file", "folder", "pipe", "link", "datagram socket"])
async def test_a_path_that_is_the_users_is_refused_and_not_deleted(file_address, kind):
    path = path_of(file_address)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams:
        {
            "file": lambda: path.write_text("a thesis"),
            "folder": path.mkdir,
            "pipe": lambda: os.mkfifo(path),
            "link": lambda: path.symlink_to("elsewhere"),
            "datagram socket": lambda: datagrams.bind(str(path)),
        }[kind]()
        before = path.lstat()
        await refusal(file_address)
        assert path.lstat() == before


async def test_a_missing_folder_is_named(file_address):
    assert (await refusal(f"{file_address}/socket")).errno == errno.ENOENT


async def test_a_socket_file_is_its_owners_alone_and_goes_with_its_server(file_address):
    usual = os.umask(0)
    try:
        async with trpc.serve(Subject(), file_address):
            assert stat.S_IMODE(path_of(file_address).stat().st_mode) == 0o600
    finally:
        os.umask(usual)
    assert not path_of(file_address).exists()


async def test_a_closing_server_leaves_the_file_of_its_successor(file_address):
    async with trpc.serve({}, file_address) as first:
        path_of(file_address).unlink()
        async with trpc.serve(Subject(), file_address):
            await first.shutdown()
            assert await answers(file_address)


def test_a_server_that_was_bound_and_never_started_gives_its_address_back(address):
    for _ in range(2):
        with trpc.RPCServer(Subject()) as server:
            server.bind(address)
            address = server.address
    assert not path_of(address).exists()


@pytest.mark.parametrize(
    ("address", "hint"),
    [
        ("127.0.0.1:5555", "tcp://HOST:PORT"),
        ("http://127.0.0.1:5555", "tcp://HOST:PORT"),
        ("tcp://127.0.0.1", "a host and a port"),
        ("tcp://127.0.0.1:65536", "a host and a port"),
        ("unix://", "unix://PATH"),
        ("ipc://@name", "only unix://"),
        (f"unix:///{'x' * 200}", "shorter"),
    ],
)
def test_a_malformed_address_is_refused_with_the_cure(address, hint):
    for block in (lambda: trpc.serve({}, address), lambda: trpc.connect(address)):
        with pytest.raises(ValueError, match=hint):
            block()
