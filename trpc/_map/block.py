"""`map`, and its block in both forms."""

import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

from .._blocking.portal import Portal
from .._client import Caller
from .._client.delegate import Delegate
from .._client.verbs import CallBuilder
from .._connection.stream import Stream, refuse_to_block
from .._errors import RPCCancelled
from .._limits import check_count
from .._runtime import Block, Nursery, current_runtime, portable_context, protected
from .calls import Calls, caller_of
from .reader import Reader
from .results import MapResults
from .window import Window

Item = TypeVar("Item")
Result = TypeVar("Result")


class MapBlock(Generic[Result]):
    """`async with` runs the calls on this loop. `with` runs them on the loop of the client whose
    method is mapped, so that no call has to cross threads, or else on a loop of its own.
    """

    _context: Context | None = None

    def __init__(self, function: Any, items: Any, window: Window, return_exceptions: bool) -> None:
        self._function = function
        self._items = items
        self._window = window
        self._return_exceptions = return_exceptions
        self._results = MapResults[Result](window, items)
        self._block = Block[None]("map", self._run)
        self._join: Callable[[], None] = lambda: None

    @protected
    async def __aenter__(self) -> MapResults[Result]:
        self._begin(is_async=isinstance(self._items, AsyncIterable))
        await self._block.__aenter__()
        return self._results

    @protected
    async def __aexit__(self, *exc_info: Any) -> None:
        await self._block.__aexit__(*exc_info)

    def __enter__(self) -> MapResults[Result]:
        items, caller = self._items, caller_of(self._function)
        if caller is not None:
            caller._check_not_forked()
            refuse_to_block(caller.runtime)
        # Of a source that can be read in both ways, only ours are known not to block a loop.
        is_ours = isinstance(items, MapResults | Stream | CallBuilder)
        is_only_async = isinstance(items, AsyncIterable) and not isinstance(items, Iterable)
        self._begin(is_async=is_ours or is_only_async)
        try:
            if caller is None:
                portal = Portal("map", self._block)
                self._join = portal.close
                portal.enter()
            else:
                self._enter_on_loop_of(caller)
        except BaseException:
            self.__exit__()
            raise
        return self._results

    def __exit__(self, *exc_info: object) -> None:
        self._stop()
        self._join()

    if not TYPE_CHECKING:  # which then reports the mistake itself

        def __iter__(self):
            raise TypeError("trpc.map is a block; write `with trpc.map(...) as results:`")

        def __aiter__(self):
            raise TypeError("trpc.map is a block; write `async with trpc.map(...) as results:`")

    def _begin(self, *, is_async: bool) -> None:
        if self._context is not None:
            raise RuntimeError("this block can be entered only once; make a new one")
        self._context = portable_context()
        self._are_items_async = is_async

    def _enter_on_loop_of(self, caller: Caller) -> None:
        async def hold() -> None:
            async with self._block:
                try:
                    await self._block.wait(current_runtime())
                finally:  # if the user has left the block, the window is closed already
                    self._window.close(RPCCancelled("the client was closed before the map ended"))

        def on_done(done: Delegate) -> None:
            if done.error is not None:
                self._window.close(done.error)

        delegate = Delegate(caller.destination, "trpc.map", hold, on_done)
        caller.runtime.post(delegate.start)
        self._join = delegate.block

    def _stop(self) -> None:
        self._window.close(RuntimeError("the map's block has been left; read its results inside"))

    async def _run(self, nursery: Nursery, block: Block[None]) -> None:
        window, runtime = self._window, nursery.runtime
        window.runtime = runtime
        calls = Calls(nursery, window, self._function, return_exceptions=self._return_exceptions)
        read = partial(Reader(runtime, window, calls).run, self._items, self._are_items_async)
        nursery.start(read, "items of a map", self._context)
        block.started(None, self._stop, lambda crash: self._stop())
        await window.closed.wait(runtime)


@overload
def map(
    function: Callable[[Item], Awaitable[Result]],
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    limit: int = 64,
    ordered: bool = True,
    return_exceptions: Literal[False] = False,
) -> MapBlock[Result]: ...
@overload
def map(
    function: Callable[[Item], Awaitable[Result]],
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    limit: int = 64,
    ordered: bool = True,
    return_exceptions: bool,
) -> MapBlock[Result | Exception]: ...
def map(
    function: Callable[[Item], Awaitable[Result]],
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    limit: int = 64,
    ordered: bool = True,
    return_exceptions: bool = False,
) -> MapBlock[Any]:
    """A block, for `async with` or `with`, that gives `await function(item)` for each item.

    `function` is a client's method, or any async function. No more than `limit` items are read
    ahead of the results that have been taken. Results come in the items' order, or without
    `ordered` as they end. With `return_exceptions`, a call's exception is given as its result.
    Leaving the block cancels the calls that are left, and waits for them.
    """
    check_count("limit", limit)
    if not callable(function) or inspect.isasyncgenfunction(function):
        raise TypeError(
            f"trpc.map takes an async function that returns, or a client's method, not {function!r}"
        )
    if isinstance(items, MapBlock):
        raise TypeError("enter the first map's block, and give the next map its results")
    if not (isinstance(items, Iterable | AsyncIterable) or hasattr(items, "__getitem__")):
        raise TypeError(f"trpc.map cannot iterate over items of type {type(items).__name__}")
    return MapBlock(function, items, Window(limit, ordered=ordered), return_exceptions)
