"""The stand-in for a value whose type its receiver does not know."""

import dataclasses
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NoReturn


@dataclasses.dataclass(frozen=True, slots=True)
class Unregistered:
    """A value of a type that this process has not registered. It can be sent on as it is."""

    name: str
    value: Any
    # The fields that its sender had at their defaults, which the next receiver may need to know.
    _at_default: str = dataclasses.field(default="", kw_only=True, repr=False, compare=False)

    def __hash__(self) -> int:
        # It may stand in for a dict's key, while its value is a dict of fields.
        return hash((self.name, _digest(self.value)))

    if not TYPE_CHECKING:  # a type checker should go on refusing all of these

        def __getattr__(self, attribute: str) -> NoReturn:
            if attribute in self.__slots__:  # as when `copy` looks at one that is still empty
                raise AttributeError(attribute)
            raise AttributeError(self._explain(f"has no attribute {attribute!r}"))

        def _refuse(self, *_: object) -> NoReturn:
            raise TypeError(self._explain("is no container or number"))

        __getitem__ = __setitem__ = __len__ = __int__ = __float__ = _refuse
        __add__ = __sub__ = __mul__ = __truediv__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

        def __bool__(self) -> bool:
            return True

    def _explain(self, problem: str) -> str:
        return (
            f"a {self.name} arrived as trpc.Unregistered, which {problem}: the side that received "
            f"it must trpc.register {self.name}, or name it in its service's annotations"
        )


def _digest(value: Any) -> int:
    if isinstance(value, dict):
        return hash(sum(hash((key, _digest(item))) for key, item in value.items()))
    if isinstance(value, list | tuple):
        return hash(tuple(map(_digest, value)))
    if isinstance(value, set):
        return hash(frozenset(value))
    return hash(value) if isinstance(value, Hashable) else 0
