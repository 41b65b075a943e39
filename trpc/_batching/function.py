"""A function of lists, run once on a given list of items. It knows nothing of callers."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from .._codec.copying import is_fresh_array
from .._runtime import interruptible
from .errors import release_frames

# One caller's arguments, by the names of the parameters.
Arguments = dict[str, Any]


class Outcomes(list[Any]):
    """For each item, a result or an exception."""

    #: If not, the results may share memory that the function will use again.
    are_private = False


class BatchFunction:
    """`run` and `run_async` raise only the function's own error, which any item may have caused."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name: str = getattr(function, "__name__", repr(function))
        self.signature = inspect.signature(function)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function))))

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        """Raises TypeError for a call that does not fit, which thus fails alone."""
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def run(self, items: Sequence[Arguments]) -> Outcomes:
        try:
            # No local holds the results: an exception among them refers back to this frame.
            return self._split([self._call(items)], len(items))
        except (Exception, SystemExit):
            raise
        except BaseException as error:  # a task would take a cancellation to be meant for itself
            raise RuntimeError(f"the batch of {self.name!r} raised {error!r}") from error

    @interruptible
    async def run_async(self, items: Sequence[Arguments]) -> Outcomes:
        return self._split([await self._call(items)], len(items))

    def _call(self, items: Sequence[Arguments]) -> Any:
        lists = OrderedDict((name, [item[name] for item in items]) for name in items[0])
        arguments = inspect.BoundArguments(self.signature, lists)
        return self.function(*arguments.args, **arguments.kwargs)

    def _split(self, box: list[Any], count: int) -> Outcomes:
        are_private = is_fresh_array(box)
        results = box.pop()
        if not _has_rows(results):
            message = (
                f"the batched function {self.name!r} must return a list, a tuple, an array or a "
                f"tensor with one result for each caller, not {type(results).__name__}"
            )
            return Outcomes(TypeError(message) for _ in range(count))
        if len(results) != count:
            message = (
                f"the batched function {self.name!r} returned a list of length {len(results)} "
                f"for a batch of {count}; it must return one result for each caller"
            )
            return Outcomes(ValueError(message) for _ in range(count))
        rows = Outcomes(results)
        rows.are_private = are_private
        for row in rows:
            if isinstance(row, BaseException):
                release_frames(row)
        return rows


def _has_rows(results: Any) -> bool:
    """Much else has a length and can be iterated, but by its fields or by its columns' names."""
    if isinstance(results, tuple):  # not a named one, such as the values and indices of torch.max
        return not (hasattr(results, "_fields") or hasattr(results, "n_fields"))
    is_array = hasattr(type(results), "__dlpack__") and len(getattr(results, "shape", ())) > 0
    return is_array or isinstance(results, list)
