"""The decorator, and the async function of one item that it makes."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Coroutine, Sequence
from types import MethodType
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, get_args, get_origin, overload

from anyio.lowlevel import current_token

from .._client import Call
from .._limits import check_count, check_seconds
from .._methods import BATCHED, BatchOptions
from .._runtime import Runtime, current_runtime, protected
from .._served import served
from .._server.call import ServerCall
from .function import Arguments, BatchFunction
from .owners import Runner
from .queue import Queue
from .turn_queue import TurnQueue

P = ParamSpec("P")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
R = TypeVar("R")

_making_a_lock = threading.RLock()


class Batched(Generic[P, R]):
    """What `@trpc.batched` makes of a function: an async function of one item."""

    def __init__(
        self, function: Callable[..., Any], options: BatchOptions, runner: Runner | None
    ) -> None:
        functools.update_wrapper(self, function)
        # In the instance's dict, so that a decorator on top takes it over with functools.wraps.
        setattr(self, BATCHED, options)
        if isinstance(function, MethodType):
            self.__self__ = function.__self__
        self._function = BatchFunction(function)
        self.__signature__ = _single_item_signature(self._function.signature)
        self._options = options
        self._runner = runner
        self._needs_instance = next(iter(self.__signature__.parameters), "") == "self"
        # One for each instance and event loop, and only while it has a batch.
        self._queues: dict[tuple[object, ...], Queue] = {}
        # One for each instance, which keeps the batches of two event loops from running at once.
        self._locks = weakref.WeakValueDictionary[object, Any]()

    @overload
    def __get__(self, instance: None, owner: type, /) -> Callable[P, Call[R]]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None, /) -> "Batched[P, R]": ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any:
        function = self._function.function
        if instance is None or isinstance(function, MethodType):
            return self
        bound: Batched[P, R] = Batched(MethodType(function, instance), self._options, self._runner)
        bound._queues, bound._locks = self._queues, self._locks
        return bound

    def with_runner(self, runner: Runner) -> "Batched[P, R]":
        """The same function with a queue of its own, whose batches go to `await runner(job)`.

        `runner` calls `job()` on a thread of its choice, and returns the result or raises the
        error. It is not used for an `async def`, whose batches run on the event loop.
        """
        return Batched(self._function.function, self._options, runner)

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._needs_instance:  # another decorator, on top of this one, passes `self` itself
            method: Batched[..., R] = self.__get__(args[0])
            return await method(*args[1:], **kwargs)
        result: R = await self._join_a_batch(self._function.bind(args, kwargs))
        return result

    @protected
    async def _join_a_batch(self, arguments: Arguments) -> Any:
        function, runtime = self._function.function, _this_runtime()
        call = served.get()
        is_ours = isinstance(call, ServerCall) and call.handler.batching is self._options
        turn = call.turn if isinstance(call, ServerCall) and is_ours else None
        key = function, current_token(), turn
        if (queue := self._queues.get(key)) is None:
            with _making_a_lock:
                lock = self._locks.setdefault(function, threading.RLock())
            forget = functools.partial(self._queues.pop, key)
            parts = self._function, self._options, self._runner, lock, forget
            queue = self._queues[key] = Queue(*parts) if turn is None else TurnQueue(turn, *parts)
        return await queue.call(arguments, runtime)


def _this_runtime() -> Runtime:
    call = served.get()
    if isinstance(call, ServerCall) and call.dispatcher.runtime.runs_in_this_thread():
        return call.dispatcher.runtime
    return current_runtime()


def _single_item_signature(signature: inspect.Signature) -> inspect.Signature:
    def item_of(annotation: Any) -> Any:
        if isinstance(annotation, str) and annotation.startswith("list[") and annotation[-1] == "]":
            return annotation[5:-1]
        is_list = get_origin(annotation) in (list, Sequence) and get_args(annotation)
        return get_args(annotation)[0] if is_list else annotation

    parameters = signature.parameters.values()
    return signature.replace(
        parameters=[each.replace(annotation=item_of(each.annotation)) for each in parameters],
        return_annotation=item_of(signature.return_annotation),
    )


def _check_batchable(function: Callable[..., Any]) -> None:
    name = getattr(function, "__name__", function)
    inner = inspect.unwrap(function)
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise TypeError(f"{name!r} is a stream, which cannot be batched; return a list")
    parameters = inspect.signature(function).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    if kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}:
        raise TypeError(f"{name!r} cannot be batched with *args or **kwargs; name each parameter")
    if not parameters.keys() - {"self"}:
        raise TypeError(f"{name!r} cannot be batched: it needs a parameter to take the list")


_Results = Sequence[R | Exception] | Coroutine[Any, Any, Sequence[R | Exception]]


class _Decorator(Protocol):
    """For type checkers, which cannot map over parameters: functions first, and then methods."""

    @overload
    def __call__(self, function: Callable[[list[A]], _Results[R]], /) -> Batched[[A], R]: ...
    @overload
    def __call__(
        self, function: Callable[[list[A], list[B]], _Results[R]], /
    ) -> Batched[[A, B], R]: ...
    @overload
    def __call__(
        self, function: Callable[[list[A], list[B], list[C]], _Results[R]], /
    ) -> Batched[[A, B, C], R]: ...
    @overload
    def __call__(self, function: Callable[[Any, list[A]], _Results[R]], /) -> Batched[[A], R]: ...
    @overload
    def __call__(
        self, function: Callable[[Any, list[A], list[B]], _Results[R]], /
    ) -> Batched[[A, B], R]: ...
    @overload
    def __call__(
        self, function: Callable[[Any, list[A], list[B], list[C]], _Results[R]], /
    ) -> Batched[[A, B, C], R]: ...
    @overload
    def __call__(self, function: Callable[..., Any], /) -> Batched[..., Any]: ...


def batched(*, max_size: int = 32, max_wait: float = 0, idempotent: bool = False) -> _Decorator:
    """Let concurrent callers share one run of a function whose parameters are lists.

    One batch runs at a time, and the next is what arrived meanwhile, up to `max_size`. An item
    waits at most `max_wait` seconds for a fuller batch. An exception in the place of a result fails
    that caller alone.

    With `idempotent`, an item may safely run again. A batch that raises is then split and run
    again, so that a bad item fails alone, and a pool repeats a call whose member died.
    """
    check_count("max_size", max_size)
    check_seconds("max_wait", max_wait)

    options = BatchOptions(max_size, float(max_wait), bool(idempotent))

    def decorate(function: Callable[..., Any], /) -> Any:
        _check_batchable(function)
        return Batched(function, options, None)

    return decorate
