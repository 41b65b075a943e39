"""Checks of a value against a declared type, which convert nothing.

The libraries' own validation cannot serve. It makes an int of `Decimal("1e4000000")` and a list of
a range, and it runs hooks. These checks look at each part of a value a bounded number of times.
A record within a record was checked when it was built, so only its class is looked at.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .defaults import is_same

# What each recursive type has said of each value, by their ids.
Memo = dict[tuple[int, int], str | None]


class Check(NamedTuple):
    # A value of exactly one of these types passes without `test`.
    types: frozenset[type]
    # Gives what is wrong with a value, or None.
    test: Callable[[Any, Memo], str | None]


ANYTHING = Check(frozenset(), lambda value, memo: None)


def _expected(wanted: str, value: Any) -> str:
    return f"expected {wanted}, not {type(value).__name__}"


def instance_of(*classes: Any, but_not: Any = ()) -> Check:
    name = getattr(classes[0], "__name__", None) or str(classes[0])

    def test(value: Any, memo: Memo) -> str | None:
        fits = isinstance(value, classes) and not isinstance(value, but_not)
        return None if fits else _expected(name, value)

    return Check(frozenset(cls for cls in classes if isinstance(cls, type)), test)


NONE = instance_of(type(None))
INT = instance_of(int, but_not=bool)
FLOAT = instance_of(float, int, but_not=bool)


def one_of(values: Iterable[Any]) -> Check:
    allowed = [*values]
    texts = {value for value in allowed if type(value) is str}

    def test(value: Any, memo: Memo) -> str | None:
        if type(value) is str:
            fits = value in texts
        else:
            fits = any(is_same(value, other) for other in allowed)
        return None if fits else f"expected one of {allowed!r:.200}"

    return Check(frozenset(), test)


def constrained(check: Check, constraint: Callable[[Any], str | None]) -> Check:
    """The constraint sees only values of the right type."""
    types, first = check

    def test(value: Any, memo: Memo) -> str | None:
        return (type(value) not in types and first(value, memo)) or constraint(value)

    return Check(frozenset(), test)


def sized(check: Check, least: int | None, most: int | None) -> Check:
    def constraint(value: Any) -> str | None:
        if least is not None and len(value) < least:
            return f"expected at least {_items(least, value)}"
        if most is not None and len(value) > most:
            return f"expected at most {_items(most, value)}"
        return None

    return check if least is None and most is None else constrained(check, constraint)


def _items(count: int, value: Any) -> str:
    return f"{count} {'character' if isinstance(value, str) else 'item'}{'s' * (count != 1)}"


def all_of(checks: Sequence[Check]) -> Check:
    def test(value: Any, memo: Memo) -> str | None:
        return next(filter(None, (check.test(value, memo) for check in checks)), None)

    return Check(frozenset.intersection(*(check.types for check in checks)), test)


def any_of(checks: Sequence[Check]) -> Check:
    def test(value: Any, memo: Memo) -> str | None:
        problems = []
        for check in checks:
            if (problem := check.test(value, memo)) is None:
                return None
            problems.append(problem)
        return "; or ".join(problems)[:300]

    types = frozenset[type]().union(*(check.types for check in checks))
    return ANYTHING if ANYTHING in checks else Check(types, test)


def _test_each(check: Check, items: Collection[Any], memo: Memo) -> str | None:
    types, test = check
    if check is ANYTHING or not items:
        return None
    if types:
        kinds = [*map(type, items)]
        if kinds[0] in types and kinds.count(kinds[0]) == len(kinds):
            return None
    for item in items:
        if type(item) not in types and (problem := test(item, memo)) is not None:
            return problem
    return None


def collection(kind: Any, item: Check, *, also: Any = ()) -> Check:
    def test(value: Any, memo: Memo) -> str | None:
        # Text is a sequence of itself without end, and a range has items that nobody sent.
        if type(value) is not kind and (
            not isinstance(value, (kind, also)) or isinstance(value, str | bytes | range)
        ):
            return _expected(kind.__name__, value) + "; send it a list" * (kind is list)
        return _test_each(item, value, memo)

    return Check(frozenset(), test)


def mapping(key: Check, item: Check) -> Check:
    def test(value: Any, memo: Memo) -> str | None:
        if type(value) is not dict and not isinstance(value, Mapping):
            return _expected("dict", value)
        return _test_each(key, value.keys(), memo) or _test_each(item, value.values(), memo)

    return Check(frozenset(), test)


def positional(kind: Any, items: Sequence[Check], repeated: int | None = None) -> Check:
    """A tuple. The item at the index `repeated` may come any number of times."""

    def test(value: Any, memo: Memo) -> str | None:
        if not isinstance(value, kind):
            return _expected(kind.__name__, value)
        checks, more = items, len(value) - len(items)
        if repeated is not None and more >= -1:
            checks = [*items[:repeated], *[items[repeated]] * (more + 1), *items[repeated + 1 :]]
        if len(checks) != len(value):
            return f"expected {len(items)} items, not {len(value)}"
        for check, item in zip(checks, value, strict=True):
            if (problem := check.test(item, memo)) is not None:
                return problem
        return None

    return (
        collection(kind, items[0])
        if len(items) == 1 and repeated == 0
        else Check(frozenset(), test)
    )


def typed_dict(
    fields: Mapping[str, Check], required: Collection[str], other: Check | None
) -> Check:
    """`other` is for the keys that it does not declare. With None, there may be none."""

    def test(value: Any, memo: Memo) -> str | None:
        if not isinstance(value, dict):
            return _expected("dict", value)
        for key in required:
            if key not in value:
                return f"the key {key!r} is missing"
        for key, item in value.items():
            if (check := fields.get(key, other)) is None:
                return "it has a key that its TypedDict does not declare"
            if (problem := check.test(item, memo)) is not None:
                return problem
        return None

    return Check(frozenset(), test)


def with_attributes(cls: type, fields: Mapping[str, Check]) -> Check:
    def test(value: Any, memo: Memo) -> str | None:
        if not isinstance(value, cls):
            return _expected(cls.__name__, value)
        problems = (check.test(getattr(value, name), memo) for name, check in fields.items())
        return next(filter(None, problems), None)

    return Check(frozenset(), test)


class Recursive:
    """The checks of named types, which may refer to themselves."""

    def __init__(self) -> None:
        self._made: dict[Any, Check] = {}
        self._begun: set[Any] = set()

    def check_for(self, name: Any, make: Callable[[], Check]) -> Check:
        if name not in self._begun:
            self._begun.add(name)
            self._made[name] = make()
        if name in self._made:
            return self._made[name]

        def test(value: Any, memo: Memo) -> str | None:
            # Each branch of a union would look at the same parts again, at every level.
            check = self._made[name]
            if (key := (id(check), id(value))) not in memo:
                memo[key] = check.test(value, memo)
            return memo[key]

        return Check(frozenset(), test)
