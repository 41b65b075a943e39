"""Remote errors that are also instances of their cause's class, so `except ValueError` works."""

import functools
import types
from contextlib import suppress
from typing import Any, Self, cast

from .._errors import RPCError, RPCRemoteError, RPCStreamingError

# To catch one of ours would say something about this call that is true only of another. A group
# would lose the remote error to `except*`, and the last two would pass for the end of a loop.
_NEVER_MIXED = (RPCError, BaseExceptionGroup, StopIteration, StopAsyncIteration)
_MOST_CLASSES = 256


class MixedError(RPCRemoteError):
    """The first base of each mixed class, which keeps the cause's class from running its hooks.

    A mixed class has the name of its plain class, so logs and metrics do not tell them apart.
    """

    _plain_class: type[RPCRemoteError] = RPCRemoteError
    _native_base: Any = Exception
    #: The slots of the cause's class, and the fields that it has in C, such as `errno`.
    _field_names: tuple[str, ...] = ()
    # These hide any property or slot of the same name in the cause's class.
    cause = traceback = None

    __eq__ = object.__eq__
    __hash__ = object.__hash__
    __repr__ = BaseException.__repr__
    __str__ = BaseException.__str__
    __setattr__ = BaseException.__setattr__
    __setstate__ = BaseException.__setstate__

    def __init_subclass__(cls) -> None:
        """The hook of the cause's class may want arguments, or put this class in a table."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return cls._native_base.__new__(cls)  # type: ignore[no-any-return]

    def __init__(
        self, message: str = "", cause: BaseException | None = None, traceback: str | None = None
    ) -> None:
        if cause is not None:
            self._copy_state(_innermost(cause))
        super().__init__(message, cause, traceback)

    def _copy_state(self, cause: BaseException) -> None:
        for name, value in vars(cause).items():
            if not (name.startswith("__") or hasattr(MixedError, name)):
                vars(self)[name] = value
        self._cause_args = cause.args
        for name in self._field_names:
            with suppress(AttributeError):  # it is unset, or cannot be written
                setattr(self, name, object.__getattribute__(cause, name))

    @property
    def args(self) -> tuple[Any, ...]:
        """The cause's, such as the key of a KeyError. `str()` still gives the message."""
        return vars(self).get("_cause_args", (str(self),))  # type: ignore[no-any-return]

    @args.setter
    def args(self, args: tuple[Any, ...]) -> None:
        vars(BaseException)["args"].__set__(self, args)
        self._cause_args = tuple(args)

    def __bool__(self) -> bool:
        return True  # concurrent.futures takes an error of length 0 for no error

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self.__reduce__()

    def __reduce__(self) -> tuple[Any, ...]:
        return remote_error, (self._plain_class, str(self), self.cause), vars(self)

    def unmixed(self) -> RPCError:
        """As it crosses the wire. The cause has the rest of its state."""
        return _with_trace_of(self, self._plain_class(str(self), self.cause))


def remote_error(
    kind: type[RPCError], message: str, cause: BaseException | None, traceback: str | None = None
) -> RPCError:
    """A `kind` of error. If that reports a handler's exception, it is of its class too."""
    if kind in (RPCRemoteError, RPCStreamingError) and cause is not None:
        raised = _innermost(cause)
        if isinstance(raised, Exception) and not isinstance(raised, _NEVER_MIXED):
            with suppress(Exception):  # the class's own `__getattr__` can raise anything
                return _mixed_class(kind, cast(type, type(raised)))(message, cause, traceback)
    return kind(message, cause, traceback)


def mixed_again(error: BaseException) -> BaseException:
    """The reverse of `unmixed`. Any other error is returned as it is."""
    if type(error) not in (RPCRemoteError, RPCStreamingError):
        return error
    mixed = remote_error(type(error), str(error), vars(error).get("cause"))  # type: ignore[arg-type]
    return _with_trace_of(error, mixed) if isinstance(mixed, MixedError) else error


def _with_trace_of(source: BaseException, error: RPCError) -> RPCError:
    vars(error).update({k: v for k, v in vars(source).items() if k in ("traceback", "__notes__")})
    return error


def _innermost(error: BaseException) -> BaseException:
    """What the first handler raised, if others have only passed its error on."""
    while isinstance(error, MixedError) and error.cause is not None:
        error = error.cause
    return error


@functools.lru_cache(_MOST_CLASSES)
def _mixed_class(kind: type[RPCError], cause_class: type[Exception]) -> type[RPCError]:
    """With the nearest base of `cause_class` that allows it."""
    for base in cause_class.__mro__:
        if issubclass(base, Exception) and base is not Exception:
            with suppress(Exception):  # it is final, or its metaclass refuses, with any error
                return _derive(kind, base)
    return kind


def _derive(kind: type[RPCError], base: type[Exception]) -> type[RPCError]:
    names = {"__module__": kind.__module__, "_plain_class": kind}
    mixed: Any = types.new_class(
        kind.__name__, (MixedError, kind, base), exec_body=lambda body: body.update(names)
    )
    # Python lets only the class that decides an instance's layout make one.
    native = mixed
    while not isinstance(vars(native).get("__new__"), types.BuiltinFunctionType):
        native = native.__base__
    mixed._native_base = native
    mixed._field_names = tuple(
        name
        for ancestor in base.__mro__
        if ancestor not in BaseException.__mro__
        for name, member in vars(ancestor).items()
        if isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType)
        and not name.startswith("__")
    )
    mixed()  # a class that is written in C or Rust may refuse only now
    return mixed  # type: ignore[no-any-return]
