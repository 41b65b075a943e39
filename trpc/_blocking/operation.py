"""Our own async methods, such as `resize` and `stop`, which take `.remote()` as a call does."""

import dis
import functools
import sys
import weakref
from collections.abc import Callable, Coroutine, Generator
from types import FrameType, MethodType
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec, Protocol, TypeVar

import anyio

from .._client.verbs import how_to_send
from .._connection.failures import timed_out
from .._connection.stream import refuse_to_block, warn_never_sent
from .._connection.tracebacks import drop_our_frames
from .._errors import RPCError
from .._limits import check_seconds
from .._runtime import Block, Job, Nursery, Runtime, Task, portable_context
from .portal import Portal

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Operation(Coroutine[Any, Any, T_co]):
    """What `resize`, `describe`, `stop` and their like return.

    Nothing happens until it is awaited, on any event loop, or its `remote()` is called.
    """

    _coroutine: Coroutine[Any, Any, T_co] | None = None

    def __init__(
        self, name: str, body: Callable[[], Coroutine[Any, Any, T_co]], runtime: Runtime | None
    ) -> None:
        self._name = self.__qualname__ = name  # asyncio shows the second in a task's repr
        self._body = body
        self._runtime = runtime
        warn = functools.partial(warn_never_sent, name, how_to_send(name))
        self._guard: object = weakref.ref(self, warn)

    def __repr__(self) -> str:
        advice = f", not sent; {how_to_send(self._name)}" if self._guard else ""
        return f"<trpc call of {self._name!r}{advice}>"

    def remote(self, timeout: float | None = None) -> T_co:
        """Wait for the result in this thread. A timeout or Ctrl-C cancels the operation."""
        self._guard = None
        if timeout is not None:
            check_seconds("timeout", timeout)
        if self._runtime is not None:
            refuse_to_block(self._runtime)
        outcome: Job[T_co] = Job()
        context = portable_context()

        async def perform(task: Task) -> None:
            try:
                with anyio.move_on_after(timeout) as scope:
                    outcome.value = await self
                if scope.cancelled_caught:
                    raise timed_out(self._name, timeout or 0)
            except Exception as error:
                outcome.error = error
            finally:
                outcome.finish()

        async def run(nursery: Nursery, block: Block[None]) -> None:
            nursery.start(perform, self._name, context)
            await outcome.wait(nursery.runtime)
            block.started(None, lambda: None, lambda crash: None)

        # On a loop of its own, since the block's loop may have ended, as it has for a late `wait`.
        portal = Portal(self._name, Block(self._name, run))
        try:
            portal.enter()
        finally:
            portal.close(hurry=True)
        try:
            return outcome.result()
        except RPCError as error:
            drop_our_frames(error)
            raise

    def __await__(self) -> Generator[Any, None, T_co]:
        return self._begin().__await__()

    def send(self, value: Any, /) -> Any:
        return self._begin().send(value)

    def throw(self, *error: Any) -> Any:
        return self._begin().throw(*error)

    def close(self) -> None:
        self._begin().close()

    def _begin(self) -> Coroutine[Any, Any, T_co]:
        if self._coroutine is None:
            self._guard = None
            self._coroutine = self._body()
        return self._coroutine

    def _not_the_result(self) -> str:
        return f"the call of {self._name!r} is not its result; {how_to_send(self._name)}"

    if not TYPE_CHECKING:  # which then reports these mistakes itself

        def __getattr__(self, name):
            if name.startswith("cr_"):  # event loops look at these to see where a task stands
                return getattr(self._begin(), name)
            raise AttributeError(name if name.startswith("_") else self._not_the_result())

        def _refuse(self, *args) -> NoReturn:
            raise TypeError(self._not_the_result())

        __bool__ = __getitem__ = __index__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse

        def __eq__(self, other):
            return self._refuse() if isinstance(other, int | dict) else NotImplemented

        __hash__ = object.__hash__


class _HasRuntime(Protocol):
    def _get_runtime(self) -> Runtime | None:
        """The loop that does the work, once there is one."""


Owner = TypeVar("Owner", bound=_HasRuntime)


class _OperationMethod:
    """An object, so that `inspect.iscoroutinefunction` can find the async function's code on it.

    Web frameworks and schedulers ask that, to know whether they must await what a callback returns.
    """

    def __init__(self, function: Any) -> None:
        functools.update_wrapper(self, function)
        self.__func__ = function
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            setattr(self, name, getattr(function, name))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, owner: _HasRuntime, /, *args: Any, **kwargs: Any) -> Operation[Any]:
        name, runtime = self.__func__.__name__, owner._get_runtime()
        is_on_the_loop = runtime is not None and runtime.runs_in_this_thread()
        if not is_on_the_loop and _discards_the_result(sys._getframe().f_back):
            raise TypeError(f"{name}() does nothing by itself; {how_to_send(name)}")
        return Operation(name, functools.partial(self.__func__, owner, *args, **kwargs), runtime)


def _discards_the_result(frame: FrameType | None) -> bool:
    """Whether the call that `frame` is making is a whole statement, as `child.stop()` is.

    A finalizer could only warn of that, and the script would go on as if the child had stopped.
    """
    if frame is None:
        return False
    following = (dis.opname[code] for code in frame.f_code.co_code[frame.f_lasti + 2 :: 2])
    return next((name for name in following if name != "CACHE"), None) == "POP_TOP"


def operation(
    method: Callable[Concatenate[Owner, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Owner, P], Operation[T]]:
    """Let threads use an async method too. It must work when it is awaited on any event loop."""
    return _OperationMethod(method)
