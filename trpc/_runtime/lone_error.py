"""Lets a lone error leave a nursery as itself."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lone_error() -> Iterator[None]:
    try:
        yield
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        lone = group.exceptions[0]
    else:
        return
    context = lone.__context__
    try:
        raise lone
    finally:
        lone.__context__ = context
        del lone, context
