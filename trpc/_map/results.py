"""What a map's block gives."""

from typing import Any, Generic, NoReturn, Self, TypeVar

from .._connection.stream import refuse_to_block
from .._runtime import current_runtime, protected, runtime_for_task
from .window import Outcome, Window

T_co = TypeVar("T_co", covariant=True)


class MapResults(Generic[T_co]):
    """The results of `trpc.map`. Read them with `async for`, or in a thread with `for`.

    A call's error is raised in the place of its result, and reading may go on after it.
    """

    def __init__(self, window: Window, items: Any) -> None:
        self._window = window
        self._items = items

    def __len__(self) -> int:
        """That of the items, for a progress bar. It raises TypeError if they have none."""
        return len(self._items)

    def __bool__(self) -> bool:
        return True  # or Python would ask `__len__`

    def __aiter__(self) -> Self:
        return self

    @protected
    async def __anext__(self) -> T_co:
        window = self._window
        runtime = runtime_for_task(window.runtime) if window.runtime else current_runtime()
        if runtime.notice_cancellation is not None:
            await runtime.notice_cancellation()
        while True:
            was_done = window.is_done  # first: the loop may add the last outcome and finish
            if (outcome := window.take()) is not None:
                return self._unwrap(outcome)
            if was_done:
                await runtime.checkpoint()
                self._raise_error_or(StopAsyncIteration)
            await window.changed.wait_for(window.is_readable, runtime)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        window = self._window
        if window.runtime is not None:
            refuse_to_block(window.runtime)
        try:
            while True:
                was_done = window.is_done
                if (outcome := window.take()) is not None or was_done:
                    break
                window.changed.block_until(window.is_readable)
        except BaseException as error:  # Ctrl-C, which may have lost a result
            window.close(RuntimeError(f"the map was closed by {error!r}"))
            raise
        if outcome is None:
            self._raise_error_or(StopIteration)
        return self._unwrap(outcome)

    def _unwrap(self, outcome: Outcome) -> T_co:
        if outcome.error is None:
            return outcome.value  # type: ignore[no-any-return]
        try:
            raise outcome.error
        finally:
            outcome.error = None  # its traceback refers back to the outcome

    def _raise_error_or(self, clean_end: type[Exception]) -> NoReturn:
        if self._window.closed.error is not None:
            raise self._window.closed.error
        self._window.result()
        raise clean_end
