"""A block that has ended keeps nothing alive."""

import gc
import tracemalloc
import weakref
from functools import partial

import pytest

import trpc

from ..faults.factories import Configured

BLOCKS = {
    "spawn": partial(trpc.spawn, Configured),
    "pool": partial(trpc.pool, Configured, 1),
    "group": partial(trpc.group, Configured, 1),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_block_that_has_ended_is_freed(kind):
    with (block := BLOCKS[kind]()) as client:
        client.echo(1).remote_future().result()
    references = weakref.ref(block), weakref.ref(client._caller)
    del block, client
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_block_that_has_ended_holds_no_arguments_even_while_it_is_kept(kind):
    size = 8 << 20
    gc.disable()  # a cycle would hold them until some later collection
    tracemalloc.start()
    try:
        with (block := BLOCKS[kind](args=[bytes(size)])) as client:
            client.echo(1).remote()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < size / 2, block


def test_a_closed_client_and_server_are_freed_although_their_middleware_refers_to_them(
    make_address,
):
    class Owner:
        async def __call__(self, request, proceed):
            return await proceed()

    owner = Owner()
    with trpc.RPCServer({"echo": lambda value: value}, middleware=[owner]) as owner.server:
        owner.server.bind(make_address("unix"))
        owner.server.start()
        with trpc.RPCClient(owner.server.address, middleware=[owner]) as owner.client:
            owner.client.echo(1).remote()
    reference = weakref.ref(owner)
    del owner
    gc.collect()
    assert reference() is None
