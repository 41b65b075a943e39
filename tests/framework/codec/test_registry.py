import collections
import copy
import dataclasses
import enum
import fractions
import pathlib
import sys
from typing import NamedTuple

import cbor2
import pytest

import trpc
from trpc._codec import registry, tags

from .trips import decode, encode, exactly, trip

pytestmark = pytest.mark.usefixtures("own_registry")


def forget(*classes):
    for cls in classes:
        del registry.by_name[registry.by_type.pop(cls).name]


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Frozen:
    parts: tuple
    note: str = "default"


@dataclasses.dataclass
class Doubling:
    number: int
    derived: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.number *= 2
        self.derived = -self.number


class Point(NamedTuple):
    x: int
    y: object = 0


class Colour(enum.Enum):
    RED = object()


class Level(enum.IntEnum):
    HIGH = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Refusal(OSError):
    def __init__(self, *, who):
        super().__init__(13, f"{who} may not")
        self.who = who


@pytest.mark.parametrize(
    "value",
    [
        Frozen(parts=(1, b"")),
        Doubling(1),
        Point(1, (2,)),
        Colour.RED,
        Level.HIGH,
        Access.READ | Access.WRITE,
        Access(0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_register_admits_dataclasses_named_tuples_and_enums(value):
    with pytest.raises(trpc.RPCEncodeError, match=r"trpc\.register"):
        encode(value)
    assert trpc.register(type(value)) is type(value)
    assert exactly(trip([value])) == exactly([value])


def test_a_registered_exception_arrives_with_its_attributes():
    trpc.register(Refusal)
    arrived = trip(Refusal(who="root"))
    assert (type(arrived), arrived.who, arrived.errno) == (Refusal, "root", 13)
    assert str(arrived) == str(Refusal(who="root"))


@pytest.mark.parametrize(
    "error",
    [
        KeyError("key"),
        FileNotFoundError(2, "gone", "a.txt", None, "b.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        SyntaxError("bad", ("file", 1, 2, "text")),
        ImportError("no", name="module"),
        StopIteration(3),
        ExceptionGroup("group", [ValueError(1)]),
        trpc.RPCTimeout("late"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_built_in_exception_arrives_as_itself(error):
    arrived = trip(error)
    assert (repr(arrived), str(arrived)) == (repr(error), str(error))


def test_encode_and_decode_admit_anything_else():
    trpc.register(
        fractions.Fraction,
        name="ratio",
        encode=lambda fraction: fraction.as_integer_ratio(),
        decode=lambda parts: fractions.Fraction(*parts),
    )
    assert exactly(trip({fractions.Fraction(1, 3): 1})) == exactly({fractions.Fraction(1, 3): 1})


def test_an_encode_that_raises_or_returns_its_own_value_is_an_encode_error():
    trpc.register(Frozen, encode=lambda _: 1 / 0, decode=Frozen)
    trpc.register(Point, encode=lambda point: point, decode=Point)
    with pytest.raises(trpc.RPCEncodeError, match="ZeroDivisionError") as caught:
        encode(Frozen(parts=()))
    assert type(caught.value.cause) is ZeroDivisionError
    with pytest.raises(trpc.RPCEncodeError, match="max_nesting"):
        encode(Point(1))


def test_a_registration_that_cannot_work_is_refused():
    with pytest.raises(TypeError, match="encode= and decode="):
        trpc.register(fractions.Fraction)
    with pytest.raises(TypeError, match="both encode= and decode="):
        trpc.register(fractions.Fraction, encode=str)
    with pytest.raises(TypeError, match="takes a class"):
        trpc.register(Point(1))


def test_a_collision_of_names_is_refused_and_registering_twice_is_none():
    trpc.register(Point)
    trpc.register(Point)
    with pytest.raises(ValueError, match="'Point' is taken"):
        trpc.register(NamedTuple("Point", [("z", int)]))
    with pytest.raises(ValueError, match="already registered as 'Point'"):
        trpc.register(Point, name="another")
    assert type(trip(Point(1))) is Point


def test_an_unregistered_type_arrives_inert_and_can_be_sent_on():
    classes = (Frozen, Point, Level)
    for cls in classes:
        trpc.register(cls)
    value = [Frozen(parts=(Point(1),)), {Point(1): 1, Point(2): 2}, {Level.HIGH}]
    payload = encode(value)
    forget(*classes)
    inert = decode(payload)
    point = trpc.Unregistered("Point", {"x": 1, "y": 0})
    assert inert[0] == trpc.Unregistered("Frozen", {"parts": (point,), "note": "default"})
    sent_on = encode(inert)
    for cls in classes:
        trpc.register(cls)
    assert exactly(decode(sent_on)) == exactly(value)


def test_a_registered_exception_that_is_sent_on_by_a_stranger_keeps_its_name_and_message():
    trpc.register(Refusal)
    payload = encode(Refusal(who="root"))
    forget(Refusal)
    assert str(trip(decode(payload))) == "Refusal: [Errno 13] root may not"


def test_a_peers_name_for_a_type_imports_and_calls_nothing():
    for name in ("this.s", "print", "exit"):
        registered = cbor2.CBORTag(tags.REGISTERED, [name, []])
        assert decode(cbor2.dumps(registered)) == trpc.Unregistered(name, [])
        error = cbor2.CBORTag(tags.EXCEPTION, ["built-in", name, "text", [], {}])
        assert str(decode(cbor2.dumps(error))) == f"{name}: text"
    assert "this" not in sys.modules


def test_a_field_that_only_one_side_has_takes_its_default_or_is_ignored():
    trpc.register(Frozen)
    newer = trpc.Unregistered("Frozen", {"parts": (), "added": 1})
    assert trip(newer) == Frozen(parts=())
    with pytest.raises(trpc.RPCEncodeError, match="'parts' is missing"):
        trip(trpc.Unregistered("Frozen", {}))


@pytest.mark.parametrize(
    "use",
    [lambda u: u.parts, lambda u: u["parts"], list, len, int, lambda u: u + 1, lambda u: u < 1],
)
def test_using_an_unregistered_as_the_real_thing_says_who_must_register_what(use):
    with pytest.raises(
        (AttributeError, TypeError), match=r"received it must trpc\.register Frozen"
    ):
        use(trpc.Unregistered("Frozen", {"parts": ()}))


def test_an_unregistered_is_still_true_and_can_be_copied_and_probed():
    stranger = trpc.Unregistered("Frozen", {"parts": ()})
    assert stranger
    assert copy.deepcopy(stranger) == stranger
    assert not hasattr(stranger, "parts")


def test_a_programs_registration_of_an_everyday_type_wins():
    trpc.register(range, name="span", encode=lambda r: [r.start, r.stop], decode=tuple)
    trpc.register(pathlib.Path, subclasses=True, encode=str, decode=str.upper)
    assert trip([range(1, 3), pathlib.Path("a")]) == [(1, 3), "A"]
    assert trip([range(1, 3)] * 20) == [(1, 3)] * 20


def test_registering_a_base_alone_works_or_points_to_subclasses():
    with pytest.raises(TypeError, match="subclasses=True"):
        trpc.register(pathlib.Path)
    trpc.register(pathlib.Path, encode=str, decode=pathlib.Path)
    assert trip(pathlib.Path("a")) == pathlib.Path("a")
    trpc.register(Doubling)
    with pytest.raises(trpc.RPCEncodeError, match=r"Doubling with subclasses=True"):
        encode(type("Sub", (Doubling,), {})(1))
    with pytest.raises(TypeError, match="needs encode= and decode="):
        trpc.register(Doubling, subclasses=True)


def test_in_a_family_the_nearest_registration_wins():
    class Animal: ...

    class Bird(Animal): ...

    class Owl(Bird): ...

    class Cat(Animal): ...

    class Kitten(Cat): ...

    for cls, subclasses in [(Animal, True), (Bird, True), (Cat, False)]:
        label = {"encode": lambda _, cls=cls: cls.__name__, "decode": str}
        trpc.register(subclasses=subclasses, **label)(cls)
    assert trip([Animal(), Owl(), Cat(), Kitten()]) == ["Animal", "Bird", "Cat", "Animal"]


@pytest.mark.parametrize(
    "items",
    [
        {"a": 1, (2,): 3},
        collections.OrderedDict(b=1, a=2),
        collections.UserDict(a=1),
        [1, 2],
        collections.UserList([1]),
        collections.deque([1]),
        {1},
        (1, 2),
        frozenset({1}),
    ],
    ids=lambda items: type(items).__name__,
)
def test_a_registered_type_that_is_also_a_container_keeps_its_items(items):
    base = type(items)
    cls = dataclasses.make_dataclass("Both", ["label"], bases=(base,), init=False, eq=False)
    value = cls(items)
    value.label = "a label"
    arrived = trip(trpc.register(cls) and value)
    assert (type(arrived), arrived.label, arrived) == (cls, "a label", items)


def test_a_field_that_is_a_descriptor_is_set_through_it():
    class Shouted:
        def __get__(self, instance, owner):
            return "" if instance is None else instance._text

        def __set__(self, instance, text):
            instance._text = text.upper()

    cls = trpc.register(dataclasses.make_dataclass("Sign", [("text", str, Shouted())]))
    assert trip(cls("stop")).text == "STOP"
