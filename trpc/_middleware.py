"""Middleware: async functions around each call and stream, on either side."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Literal

from ._runtime import interruptible


class Request:
    """A call, as middleware sees it. Change `args`, `kwargs` and `metadata` before `proceed`."""

    __slots__ = (
        "_address",
        "_item_hooks",
        "_method",
        "_side",
        "_streaming",
        "args",
        "kwargs",
        "metadata",
    )

    def __init__(
        self,
        side: Literal["client", "server"],
        method: str,
        args: list[Any],
        kwargs: dict[str, Any],
        metadata: dict[str, Any],
        streaming: bool,
        address: str,
    ) -> None:
        self.args = args
        self.kwargs = kwargs
        self.metadata = metadata
        self._address = address  # the server's, or the name of a pool or a group
        self._side = side
        self._method = method
        self._streaming = streaming
        self._item_hooks: list[Callable[[Any], Any]] = []

    @property
    def side(self) -> Literal["client", "server"]:
        return self._side

    @property
    def method(self) -> str:
        return self._method

    @property
    def streaming(self) -> bool:
        """If so, `proceed` returns None once the stream has ended."""
        return self._streaming

    def map_items(self, function: Callable[[Any], Any]) -> None:
        """Pass each item of the stream through `function`: after those of inner middleware."""
        self._item_hooks.insert(0, function)

    def _item_transform(self) -> Callable[[Any], Any] | None:
        """The hooks as they are now. A thread may still need them when the middleware has gone."""
        return partial(_apply_hooks, tuple(self._item_hooks)) if self._item_hooks else None

    def __repr__(self) -> str:
        return f"<trpc.Request {self._method!r} on the {self._side}>"


Middleware = Callable[[Request, Callable[[], Awaitable[Any]]], Awaitable[Any]]


@interruptible
def _apply_hooks(hooks: Sequence[Callable[[Any], Any]], item: Any) -> Any:
    for hook in hooks:
        item = hook(item)
    return item


@interruptible
async def run_chain(
    chain: Sequence[Middleware], request: Request, innermost: Callable[[], Awaitable[Any]]
) -> Any:
    if not chain:
        return await innermost()
    own_hooks = len(request._item_hooks)
    try:
        return await chain[0](request, partial(run_chain, chain[1:], request, innermost))
    finally:
        # Outer middleware may try again, and these would then be added twice.
        del request._item_hooks[: len(request._item_hooks) - own_hooks]
