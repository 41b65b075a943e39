"""What `dir`, `help` and `if` make of a client and its calls."""

import asyncio
import inspect
import pydoc

import anyio
import pytest

import trpc

from .probe import Probe, blocking_client_of, client_of


class Shop:
    def price(self, item: str, *, count: int = 1) -> float:
        """What the items cost."""

    @staticmethod
    def tax(amount: float) -> float: ...

    @classmethod
    def motto(cls, language): ...

    @trpc.batched()
    def weigh(self, items: list[str]) -> list[float]:
        """What an item weighs."""

    def _restock(self): ...


SHOP = ["motto", "price", "tax", "weigh"]


def remote_names(client):
    return [name for name in dir(client) if name not in dir(type(client))]


def test_dir_lists_what_the_server_offers_as_soon_as_a_blocking_client_is_made(address):
    with blocking_client_of(Shop(), address) as shop:
        assert callable(shop.misspelt)
        assert remote_names(shop) == SHOP


async def test_dir_lists_the_classs_methods_until_a_server_tells_its_own(backend, make_address):
    address = make_address("unix")
    async with trpc.connect(address, Shop) as shop, trpc.connect(address) as untyped:
        assert (remote_names(shop), remote_names(untyped)) == (SHOP, [])
        async with trpc.serve({"other": lambda: None}, address):
            await shop.other()
            assert remote_names(shop) == ["other"]


@pytest.mark.parametrize("block", [trpc.pool, trpc.group])
def test_dir_of_a_pool_or_a_group_lists_a_members_methods(block):
    with block("collections:Counter", 1) as counter:
        assert "most_common" in remote_names(counter)


def test_a_method_has_its_own_signature_and_docstring_where_the_class_is_known():
    with trpc.testing.joined(Shop()) as shop:
        assert [str(inspect.signature(getattr(shop, name))) for name in SHOP] == [
            "(language)",
            "(item: str, *, count: int = 1) -> float",
            "(amount: float) -> float",
            "(items: str) -> float",
        ]
        page = pydoc.render_doc(shop.price, renderer=pydoc.plaintext)
        assert "price(item: str, *, count: int = 1) -> float\n    What the items cost." in page
        assert inspect.getdoc(shop.weigh) == "What an item weighs."
        assert "unknown(*args, **kwargs)" in pydoc.plain(pydoc.render_doc(shop.unknown))
    with trpc.testing.joined({"get": lambda: None}) as functions:
        assert str(inspect.signature(functions.get)) == "(*args, **kwargs)"


async def test_a_call_has_no_truth_value(backend):
    async with client_of(Probe()) as client:
        call = client.echo(False)
        with pytest.raises(TypeError, match=r"await echo\(...\).*echo\(...\).remote\(\)"):
            bool(call)
        assert await call is False


async def test_what_takes_a_coroutine_does_not_ask_for_a_calls_truth(backend):
    async with client_of(Probe()) as client:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.echo, 1)
        if backend != "asyncio":
            return
        async with asyncio.TaskGroup() as group:
            task = group.create_task(client.echo(1))
            assert "Task" in repr(task)
        results = await asyncio.gather(
            task,
            client.echo(2),
            asyncio.wait_for(client.echo(3), 30),
            asyncio.shield(client.echo(4)),
            *asyncio.as_completed([client.echo(5)]),
            asyncio.wrap_future(asyncio.run_coroutine_threadsafe(client.echo(6), task.get_loop())),
        )
        assert results == [1, 2, 3, 4, 5, 6]
