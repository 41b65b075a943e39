"""`@trpc.batched`: callers send one item each, and the function gets them as lists.

No task belongs to the queue, so nothing has to be started or stopped with the service. The caller
that has waited longest is the leader: it takes a batch from the queue, runs it in a child task of
its own, and then passes the lead on. That child is shielded from the leader's cancellation, since
other callers depend on it, and is cancelled once every caller in the batch has left.
"""

import functools
import inspect
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence, Set, Sized
from contextvars import copy_context
from types import MethodType, TracebackType
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, get_args, get_origin, overload

import anyio
import anyio.lowlevel

from ._client import Call
from ._limits import check_count, check_seconds
from ._runtime import Task, ThreadJob, current_runtime, protected, start_thread
from ._served import served
from ._server.call import ServerCall

P = ParamSpec("P")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
R = TypeVar("R")

# Calls a plain function on some thread, and gives its result.
Runner = Callable[[Callable[[], Any]], Awaitable[Any]]


class _Item:
    """One caller's arguments, and then its result."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.arrived = anyio.current_time()
        # Set when it has a result, or when it becomes the leader.
        self.woken = anyio.Event()
        self.batch: _Batch | None = None
        self.has_left = False
        self.result: Any = None
        self.traceback: TracebackType | None = None

    def leave(self) -> None:
        self.has_left = True
        if self.batch is not None:
            self.batch.cancel_if_abandoned()
            self.batch = None


class _Batch:
    def __init__(self, items: list[_Item]) -> None:
        self.items = items
        self.task: Task | None = None
        self.ended = anyio.Event()
        for item in items:
            item.batch = self

    def cancel_if_abandoned(self) -> None:
        if self.task is not None and all(item.has_left for item in self.items):
            self.task.cancel()


class _Queue:
    def __init__(self, leader: _Item) -> None:
        self.leader = leader
        self.waiting: OrderedDict[_Item, None] = OrderedDict()
        self.filled: anyio.Event | None = None


class Batched(Generic[P, R]):
    """What `@trpc.batched` makes of a function: an async function of one item."""

    def __init__(
        self, function: Callable[..., Any], max_size: int, max_wait: float, runner: Runner | None
    ) -> None:
        functools.update_wrapper(self, function)
        self.__signature__ = _single_item_signature(function)
        self._function = function
        self._name = getattr(function, "__name__", repr(function))
        self._is_async = any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function))))
        self._max_size = max_size
        self._max_wait = max_wait
        self._runner = runner
        self._needs_instance = next(iter(self.__signature__.parameters), "") == "self"
        # One for each instance and event loop, and only while somebody waits.
        self._queues: dict[tuple[object, int], _Queue] = {}

    @overload
    def __get__(self, instance: None, owner: type, /) -> Callable[P, Call[R]]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None, /) -> "Batched[P, R]": ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any:
        if instance is None or isinstance(self._function, MethodType):
            return self
        method = MethodType(self._function, instance)
        bound = Batched[P, R](method, self._max_size, self._max_wait, self._runner)
        bound._queues = self._queues
        return bound

    def with_runner(self, runner: Runner) -> "Batched[P, R]":
        """The same function with a queue of its own, whose batches go to `await runner(job)`.

        `runner` calls `job()` on a thread of its choice, and returns the result or raises the
        error. It is not used for an `async def`, whose batches run on the event loop.
        """
        return Batched(self._function, self._max_size, self._max_wait, runner)

    async def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._needs_instance:  # another decorator, on top of this one, passes `self` itself
            method: Batched[..., R] = self.__get__(args[0])
            return await method(*args[1:], **kwargs)
        arguments = self.__signature__.bind(*args, **kwargs)
        arguments.apply_defaults()
        item = _Item(arguments.arguments)
        await self._wait_for_result(item)
        if isinstance(item.result, BaseException):
            # A batch's callers share one exception, which must not collect all of their frames.
            raise item.result.with_traceback(item.traceback)
        result: R = item.result
        return result

    @protected
    async def _wait_for_result(self, item: _Item) -> None:
        key = (self._function, threading.get_ident())
        queue = self._queues.get(key) or self._queues.setdefault(key, _Queue(item))
        queue.waiting[item] = None
        if queue.filled is not None and len(queue.waiting) >= self._max_size:
            queue.filled.set()
        try:
            if queue.leader is not item:
                await item.woken.wait()
            if queue.leader is item:
                await self._lead(queue, item)
        finally:
            item.leave()
            queue.waiting.pop(item, None)
            if queue.leader is item and queue.waiting:
                queue.leader = next(iter(queue.waiting))
                queue.leader.woken.set()
            elif queue.leader is item:
                del self._queues[key]

    async def _lead(self, queue: _Queue, leader: _Item) -> None:
        if self._max_wait and len(queue.waiting) < self._max_size:
            queue.filled = anyio.Event()
            with anyio.CancelScope(deadline=leader.arrived + self._max_wait):
                await queue.filled.wait()
        await anyio.lowlevel.checkpoint()  # calls that arrived with this one get to join
        size = min(len(queue.waiting), self._max_size)
        batch = _Batch([queue.waiting.popitem(last=False)[0] for _ in range(size)])
        runner = self._runner or _runner_of_this_call()
        context = copy_context()
        context.run(served.set, None)  # a batch must not take on the deadline of one of its callers
        async with current_runtime().open_nursery() as nursery:
            run = functools.partial(self._run, batch, runner)
            batch.task = nursery.start(run, f"batch of {self._name!r}", context)
            try:
                await batch.ended.wait()
            finally:
                leader.leave()
                if not batch.ended.is_set():
                    await nursery.runtime.shielded(batch.ended.wait)

    async def _run(self, batch: _Batch, runner: Runner, task: Task) -> None:
        results: list[Any] = [RuntimeError(f"the batch of {self._name!r} was interrupted")]
        results *= len(batch.items)
        try:
            if self._is_async:
                call = self._start(batch)
                results = self._check(batch, await call) if batch.items else []
            else:
                results = await runner(lambda: self._check(batch, self._start(batch)))
        except (Exception, SystemExit) as error:
            results = [error] * len(batch.items)
        finally:
            batch.task = None
            for item, result in zip(batch.items, results, strict=False):
                item.result = result
                if isinstance(result, BaseException):
                    item.traceback = result.__traceback__
                item.woken.set()
            batch.ended.set()

    def _start(self, batch: _Batch) -> Any:
        # Here and no sooner, since a batch may have waited long for its thread.
        batch.items = items = [item for item in batch.items if not item.has_left]
        if not items:
            return []
        lists = {name: [item.arguments[name] for item in items] for name in items[0].arguments}
        arguments = inspect.BoundArguments(self.__signature__, OrderedDict(lists))
        return self._function(*arguments.args, **arguments.kwargs)

    def _check(self, batch: _Batch, results: Any) -> list[Any]:
        # Not `Sequence`: an array or a tensor with a row for each caller will do.
        if not isinstance(results, Sized) or isinstance(results, str | bytes | Mapping | Set):
            raise TypeError(
                f"the batched function {self._name!r} must return a list with one result for each "
                f"caller, not {type(results).__name__}"
            )
        if len(results) != len(batch.items):
            raise ValueError(
                f"the batched function {self._name!r} returned a list of length {len(results)} "
                f"for a batch of {len(batch.items)}; it must return one result for each caller"
            )
        return list(results)  # type: ignore[call-overload, no-any-return]


def _runner_of_this_call() -> Runner:
    """The server's own threads, which hold a service's `one_thread` and its modes of torch."""
    call = served.get()
    if isinstance(call, ServerCall) and call.task is not None:
        return call.run_batch
    return _run_locally


async def _run_locally(job: Callable[[], Any]) -> Any:
    runtime, thread = current_runtime(), ThreadJob(job)
    start_thread("batch", thread.run_and_finish)
    # The next batch must not start beside this one, even if all of its callers have left.
    await thread.see_through(runtime)
    return thread.result()


def _single_item_signature(function: Callable[..., Any]) -> inspect.Signature:
    def item_of(annotation: Any) -> Any:
        if isinstance(annotation, str) and annotation.startswith("list[") and annotation[-1] == "]":
            return annotation[5:-1]
        is_list = get_origin(annotation) in (list, Sequence) and get_args(annotation)
        return get_args(annotation)[0] if is_list else annotation

    signature = inspect.signature(function)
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


def batched(*, max_size: int = 32, max_wait: float = 0) -> _Decorator:
    """Let concurrent callers share one run of a function whose parameters are lists.

    One batch runs at a time, and the next is what arrived meanwhile, up to `max_size`. An item
    waits at most `max_wait` seconds for a fuller batch. An exception in the place of a result fails
    that caller alone.
    """
    check_count("max_size", max_size)
    check_seconds("max_wait", max_wait)

    def decorate(function: Callable[..., Any], /) -> Any:
        _check_batchable(function)
        return Batched(function, max_size, max_wait, None)

    return decorate
