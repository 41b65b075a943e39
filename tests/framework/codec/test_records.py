"""A record arrives with the state that it was sent with, or its call fails."""

import base64
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import functools
import gc
import itertools
import pathlib
import threading
import uuid
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import annotated_types
import attrs
import msgspec
import numpy as np
import pydantic
import pytest
from typing_extensions import TypedDict

import trpc

from .trips import admitting, arrive, decode, encode, exactly, forged, model_of, trip

pytestmark = pytest.mark.usefixtures("own_registry")
T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"


class Pair(NamedTuple):
    left: int
    right: int = 0


class Options(TypedDict):
    size: pydantic.PositiveInt


class Inner(pydantic.BaseModel):
    size: int

    @pydantic.model_validator(mode="after")
    def double(self):
        self.size *= 2
        return self


# An annotation, what a constructor may be given for it, and a state that it rules out.
PYDANTIC_FIELDS = [
    (int, "1", "1"),
    (int, 1, decimal.Decimal("1e4000000")),
    (float, 1, decimal.Decimal(1)),
    (bool, "yes", 1),
    (bytes, "a", "a"),
    (int | None, None, "a"),
    (pydantic.PositiveInt, 1, 0),
    (pydantic.FiniteFloat, 1.5, float("inf")),
    (pydantic.constr(pattern="^[A-Z]$", to_lower=True), "A", "1"),
    (pydantic.constr(strip_whitespace=True, max_length=1), " a ", "ab"),
    (pydantic.condecimal(max_digits=3), "1.5", decimal.Decimal("1e4000000")),
    (pydantic.conlist(int, min_length=1), (1,), []),
    (Annotated[int | float, pydantic.Field(gt=0)], 1, -1),
    (Annotated[fractions.Fraction, pydantic.Field(gt=0)], "1/3", "1e4000000"),
    (Annotated[Sequence[int], pydantic.Field(max_length=2)], (1, 2), (1, 2, 3)),
    (Annotated[int, annotated_types.Predicate(bool)], 1, 0),
    (Sequence[int], range(3), range(2**26)),
    (Literal["a", 1], 1, True),
    (Colour, "red", "red"),
    (dt.date, "2020-01-01", dt.datetime(2020, 1, 1)),
    (pydantic.AwareDatetime, "2020-01-01T00:00Z", dt.datetime(2020, 1, 1)),
    (pydantic.UUID4, uuid.UUID(int=1, version=4), uuid.UUID(int=1)),
    (pathlib.Path, "a", "a"),
    (pydantic.HttpUrl, "https://example.org", "https://example.org"),
    (pydantic.SecretStr, "secret", "secret"),
    (pydantic.Json[list[int]], "[1]", "[1]"),
    (pydantic.JsonValue, {"a": [1, None]}, {"a": [b""]}),
    (set[int], [1], {"a"}),
    (tuple[int, str], [1, "a"], (1, 1)),
    (tuple[int, ...], [1, 2], (1, "a")),
    (Mapping[str, list[int]], {"a": [1]}, {"a": [1, "a"]}),
    (collections.deque[int], [1], collections.deque(["a"])),
    (collections.OrderedDict[str, int], {"a": 1}, collections.OrderedDict(a="a")),
    (collections.defaultdict[str, list[int]], {"a": [1]}, {"a": [1]}),
    (collections.Counter[str], {"a": 1}, collections.Counter([1])),
    (Pair, (1,), Pair("a")),
    (Options, {"size": 1}, {"size": 0}),
    (Inner, {"size": 1}, {"size": 1}),
    (list[Inner | None], [{"size": 1}], [1]),
]


@pytest.mark.parametrize(
    ("annotation", "given", "wrong"), PYDANTIC_FIELDS, ids=lambda x: f"{x}"[:30]
)
def test_a_pydantic_field_is_checked_and_not_converted(annotation, given, wrong):
    cls = model_of(annotation)
    sent = cls(x=given)
    classes = (cls, pydantic.HttpUrl, pydantic.SecretStr)
    assert exactly(arrive(sent, *classes).x) == exactly(sent.x)
    with pytest.raises(trpc.RPCEncodeError, match="validation error for Model\nx\n"):
        arrive(cls.model_construct(x=wrong), *classes)


@pytest.mark.parametrize(
    ("config", "annotation", "given", "wrong"),
    [
        ({"use_enum_values": True}, Colour, Colour.RED, "blue"),
        ({"str_max_length": 1}, list[str], ["a"], ["ab"]),
        ({"allow_inf_nan": False}, float, 1.0, float("nan")),
    ],
)
def test_a_models_config_counts_in_its_checks(config, annotation, given, wrong):
    cls = model_of(annotation, **config)
    assert arrive(cls(x=given)) == cls(x=given)
    with pytest.raises(trpc.RPCEncodeError, match="validation error"):
        forged(cls, {"x": wrong})


@pytest.mark.parametrize(
    ("annotation", "given"),
    [
        (pydantic.Base64Bytes, base64.b64encode(b"abcdefgh")),
        (Annotated[int, pydantic.AfterValidator(lambda dollars: 100 * dollars)], 5),
        (Annotated[int, pydantic.Field(lt=10), pydantic.AfterValidator(str)], 5),
        (Annotated[list[str], pydantic.BeforeValidator(lambda text: text.split(","))], "a,b"),
        (list[Annotated[int, pydantic.PlainValidator(hex)]], [1]),
        (Annotated[Inner, pydantic.AfterValidator(lambda inner: inner.size)], {"size": 1}),
        (pydantic.Json[Any], '"123"'),
    ],
)
def test_a_field_with_a_validator_function_arrives_as_that_left_it(annotation, given):
    sent = model_of(annotation)(x=given)
    assert arrive(sent) == sent


@pytest.mark.parametrize(
    "cls",
    [
        model_of(int, None),
        model_of(list[str], pydantic.Field([], min_length=1)),
        model_of(int, pydantic.Field(default_factory=lambda: None)),
        pydantic.dataclasses.dataclass(dataclasses.make_dataclass("Data", [("x", int, None)])),
        msgspec.defstruct("Struct", [("x", int, None)]),
    ],
)
def test_a_default_need_not_pass_the_check_but_only_the_receivers_own(cls):
    assert arrive(cls()) == cls()
    with pytest.raises(trpc.RPCEncodeError, match="expected"):
        forged(cls, {"x": "anything", "__unset__": ["x"]})


def test_a_missing_field_gets_the_default_that_the_constructor_would_give():
    assert forged(model_of(int, "1", validate_default=True), {}).x == 1
    cls = model_of(list[int], [])
    first, second = forged(cls, {}), forged(cls, {})
    assert (first.x, first.model_fields_set, first.x is second.x) == ([], set(), False)


@dataclasses.dataclass
class Plain:
    size: int


@pytest.mark.parametrize(
    ("annotation", "right", "wrong"),
    [
        (int, 1, True),
        (float, 1, "1"),
        (Annotated[int, msgspec.Meta(gt=0, multiple_of=2, title="even")], 2, 3),
        (Annotated[str, msgspec.Meta(pattern="^a", max_length=2)], "ab", "ba"),
        (Annotated[dt.time, msgspec.Meta(tz=False)], dt.time(), dt.time(tzinfo=dt.UTC)),
        (Annotated[list[int], msgspec.Meta(min_length=1)], [1], []),
        (Sequence[int], (1,), range(2**26)),
        (dict[str, tuple[int, ...]] | None, {"a": (1,)}, {"a": [1]}),
        (int | msgspec.UnsetType, msgspec.UNSET, None),
        (int, 1, msgspec.UNSET),
        (Literal["a"], "a", "b"),
        (Colour, Colour.RED, "red"),
        (Pair, Pair(1), Pair("a")),
        (Plain, Plain(1), Plain("a")),
        (Options, {"size": 1}, {}),
    ],
)
def test_a_structs_field_is_checked_and_not_converted(annotation, right, wrong):
    cls = msgspec.defstruct("Struct", [("x", annotation, 0.25)])
    assert exactly(arrive(cls(right)).x) == exactly(right)
    with pytest.raises(trpc.RPCEncodeError, match=r"at `\$\.x`"):
        arrive(cls(wrong))


def test_a_structs_hook_does_not_run_and_its_class_gains_no_subclass():
    class Wait(msgspec.Struct, frozen=True, cache_hash=True):
        subclasses: ClassVar = []
        milliseconds: float

        def __init_subclass__(cls):
            cls.subclasses.append(cls)

        def __post_init__(self):
            msgspec.structs.force_setattr(self, "milliseconds", 1000 * self.milliseconds)

    assert {arrive(Wait(1)), arrive(Wait(2))} == {Wait(1), Wait(2)}
    gc.collect()
    assert Wait.subclasses == Wait.__subclasses__() == []


def test_a_descriptor_does_not_convert_its_field_again():
    class Doubled:
        def __get__(self, instance, owner):
            return 0 if instance is None else vars(instance)["size"]

        def __set__(self, instance, size):
            vars(instance)["size"] = 2 * size

    cls = dataclasses.make_dataclass("Sized", [("size", int, Doubled())])
    assert arrive(cls(1)).size == 2
    with pytest.raises(trpc.RPCEncodeError, match="would change its value"):
        forged(cls, {"size": 1})


@pytest.mark.parametrize("base", [int, str, collections.defaultdict])
def test_a_record_whose_base_holds_a_value_of_its_own_is_refused(base):
    with pytest.raises(TypeError, match="holds a value that is no field"):
        trpc.register(dataclasses.make_dataclass("Both", ["label"], bases=(base,)))


@dataclasses.dataclass
class Schedule(Generic[T]):
    steps: int
    warmup = 0
    is_admin: ClassVar[bool] = False

    def __post_init__(self):
        self.warmup = self.steps // 10
        self._history = [self.steps]

    def run(self): ...

    @property
    def length(self): ...

    @functools.cached_property
    def lock(self):
        return threading.Lock()


@attrs.define
class Slotted:
    steps: int

    @functools.cached_property
    def lock(self):
        return threading.Lock()


def test_other_attributes_travel_and_cached_properties_do_not():
    sent = Schedule[int](100)
    assert sent.lock
    assert vars(arrive(sent)) == {"steps": 100, "warmup": 10, "_history": [100]}
    slotted = Slotted(1)
    assert slotted.lock is not arrive(slotted).lock


def test_an_attribute_in_a_slot_travels():
    base = type("Base", (), {"__slots__": ("note", "empty")})
    sent = dataclasses.make_dataclass("Noted", ["size"], bases=(base,), slots=True)(1)
    sent.note = "kept"
    assert (arrive(sent).note, hasattr(arrive(sent), "empty")) == ("kept", False)


@pytest.mark.parametrize("count", [1, 20])
def test_an_attribute_that_cannot_be_sent_fails_the_call_by_name(count):
    records = [Plain(n) for n in range(count)]
    records[-1].guard = threading.Lock()
    with pytest.raises(trpc.RPCEncodeError, match=rf"value\[{count - 1}\]\['\.guard'\]"):
        encode(records, admitting(Plain))


@pytest.mark.parametrize(
    "name", ["run", "length", "lock", "is_admin", "steps", "__class__", "__deepcopy__"]
)
def test_a_peers_attribute_hides_nothing_of_the_class(name):
    with pytest.raises(trpc.RPCEncodeError, match=f"'{name}' would hide"):
        forged(Schedule, {"steps": 1, f".{name}": 1})


class Indexed(pydantic.BaseModel, extra="forbid"):
    names: list[str]
    _hits: int = 0
    _index: dict = pydantic.PrivateAttr(default_factory=dict)
    _lock: Any = None

    def model_post_init(self, context):
        self._index = {name: n for n, name in enumerate(self.names)}

    @pydantic.model_validator(mode="after")
    def make_lock(self):
        self._lock = "a lock"
        return self


def test_private_attributes_start_as_in_a_new_model():
    sent = Indexed(names=["a"])
    sent._hits, sent._lock = 5, threading.Lock()
    assert arrive(sent) == Indexed(names=["a"])
    for name in ("_hits", "model_dump", "is_admin"):
        with pytest.raises(trpc.RPCEncodeError, match=name):
            forged(Indexed, {"names": [], f".{name}": 1})


def test_the_hook_that_sets_private_attributes_changes_no_field():
    class Hooked(pydantic.BaseModel, arbitrary_types_allowed=True):
        values: list[int] | np.ndarray
        in_place: bool
        _hits: int = 0

        def model_post_init(self, context):
            if self.in_place:
                self.values *= 2
            else:
                self.values = self.values * 2

    assert arrive(Hooked(values=[1], in_place=False)).values == [1, 1]
    for values in ([1], np.ones(1)):
        with pytest.raises(trpc.RPCEncodeError, match="in place"):
            arrive(Hooked(values=values, in_place=True))


def test_a_models_extra_fields_are_checked_and_cannot_pass_for_anything_else():
    class Open(pydantic.BaseModel, extra="allow"):
        __pydantic_extra__: dict[str, int]

    assert arrive(Open(a=1)).model_dump(exclude_unset=True) == {"a": 1}
    with pytest.raises(trpc.RPCEncodeError, match="expected int"):
        forged(Open, {"a": "1"})
    with pytest.raises(trpc.RPCEncodeError, match="cannot be called"):
        arrive(Open(**{".a": 1}))


def _model(name, fields):
    return pydantic.create_model(name, **{f[0]: (f[1], *f[2:]) if f[2:] else f[1] for f in fields})


def _attrs_class(name, fields):
    return attrs.make_class(
        name, {f[0]: attrs.field(default=(*f, attrs.NOTHING)[2]) for f in fields}
    )


KINDS = {
    "dataclass": dataclasses.make_dataclass,
    "NamedTuple": lambda name, fields: collections.namedtuple(
        name, [f[0] for f in fields], defaults=[f[2] for f in fields if f[2:]]
    ),
    "attrs": _attrs_class,
    "msgspec": msgspec.defstruct,
    "pydantic": _model,
    "pydantic dataclass": lambda *spec: pydantic.dataclasses.dataclass(
        dataclasses.make_dataclass(*spec)
    ),
}


def between(value, sender, receiver, *, as_argument):
    payload = encode(value, admitting(sender, only_parameters=not as_argument))
    return decode(payload, admitting(receiver, only_parameters=as_argument))


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_an_unknown_field_is_refused_in_an_argument_unless_it_is_at_its_default(make, count):
    old = make("Delete", [("path", str)])
    new = make("Delete", [("path", str), ("dry_run", bool, False), ("wait", float, 1.5)])
    usual = [new(path="a", wait=float("1.5")) for _ in range(count)]
    unusual = [*usual[1:], new(path="a", dry_run=True)]
    assert between(usual, new, old, as_argument=True) == [old(path="a")] * count
    assert between(unusual, new, old, as_argument=False) == [old(path="a")] * count
    assert between([old(path="a")] * count, old, new, as_argument=True) == usual
    with pytest.raises(trpc.RPCEncodeError, match="no field 'dry_run'"):
        between(unusual, new, old, as_argument=True)


def test_a_factorys_default_is_recognised_without_side_effects():
    ids = itertools.count()
    nested = dataclasses.make_dataclass("Nested", [("size", int, 1)])

    def with_factory(factory):
        field = dataclasses.field(default_factory=factory)
        return dataclasses.make_dataclass("Job", [("more", list | nested, field)])

    old = dataclasses.make_dataclass("Job", [])
    for factory, other in [(list, [1]), (lambda: ["a"], []), (nested, nested(2))]:
        new = with_factory(factory)
        assert between(new(), new, old, as_argument=True) == old()
        with pytest.raises(trpc.RPCEncodeError, match="no field 'more'"):
            between(new(other), new, old, as_argument=True)
    assert [arrive(with_factory(lambda: next(ids))()).more for _ in range(2)] == [0, 1]


def test_a_proxy_passes_on_which_fields_were_at_their_defaults():
    old = dataclasses.make_dataclass("Job", [])
    new = dataclasses.make_dataclass("Job", [("retries", int, 0)])
    at_proxy = decode(encode(new(), admitting(new)))
    assert between(at_proxy, int, old, as_argument=True) == old()


def test_a_flag_travels_by_its_members_names():
    ours = enum.Flag("Access", {"READ": 1, "WRITE": 2, "DELETE": 4, "EDIT": 3, "MASK": 48})
    theirs = enum.Flag("Access", {"WRITE": 1, "ADMIN": 2, "READ": 4, "EDIT": 7, "MASK": 24})
    arrived = between([ours.EDIT, ours(0), ours.MASK], ours, theirs, as_argument=True)
    assert arrived == [theirs.READ | theirs.WRITE, theirs(0), theirs.MASK]
    with pytest.raises(trpc.RPCEncodeError, match="DELETE"):
        between(ours.DELETE, ours, theirs, as_argument=False)


def test_bits_with_no_name_arrive_only_where_they_have_none():
    ours, same = (enum.IntFlag("Mode", {"READ": 1}) for _ in range(2))
    assert between(ours(9), ours, same, as_argument=True) == 9
    assert 9 not in same._value2member_map_
    for other in (enum.IntFlag("Mode", {"READ": 1, "ADMIN": 8}), enum.Flag("Mode", "READ")):
        with pytest.raises(trpc.RPCEncodeError):
            between(ours(9), ours, other, as_argument=True)


def test_an_exception_keeps_the_attributes_in_its_slots():
    @trpc.register
    @attrs.define
    class Failed(Exception):
        code: int

    assert trip(Failed(3)).code == 3


class Tokenized(pydantic.BaseModel):
    text: str = pydantic.Field(alias="Text")
    prefix: str = ""
    rate: float = 1
    _tokens: list = pydantic.PrivateAttr(default_factory=list)

    def tokenize(self):
        self.text = self.prefix + self.text.lower()
        self._tokens = self.text.split()
        return self


class TokenizedInInit(Tokenized):
    def __init__(self, **fields):
        super().__init__(**fields)
        self.tokenize()


class TokenizedInWrap(Tokenized):
    @pydantic.model_validator(mode="wrap")
    @classmethod
    def wrap(cls, fields, handler):
        return handler(fields).tokenize()


class TokenizedInPostInit(Tokenized):
    def model_post_init(self, context):
        self.tokenize()


@pytest.mark.parametrize("cls", [TokenizedInInit, TokenizedInWrap, TokenizedInPostInit])
def test_private_attributes_are_derived_again_or_the_call_fails_by_name(cls):
    assert arrive(cls(Text="A b"))._tokens == ["a", "b"]
    with pytest.raises(trpc.RPCEncodeError, match=r"_tokens.*'text' a second.*cached_property"):
        arrive(cls(Text="a b", prefix="query: "))


def test_an_attribute_that_cannot_be_sent_is_named_with_its_cure():
    @dataclasses.dataclass
    class Guarded:
        def __post_init__(self):
            self._lock = threading.Lock()

    with pytest.raises(trpc.RPCEncodeError, match=r"attribute '_lock' of .*cached_property"):
        arrive(Guarded())
    with pytest.raises(trpc.RPCEncodeError) as caught:
        encode({".git": threading.Lock()})
    assert "attribute" not in str(caught.value)


def test_the_error_for_a_class_that_is_not_admitted_says_how_to_tell_spawn():
    with pytest.raises(trpc.RPCEncodeError, match=r"`service=`, or a return annotation"):
        encode(Indexed(names=[]))


@pytest.mark.parametrize(
    ("define", "field"),
    [
        (dataclasses.dataclass, dataclasses.field),
        (dataclasses.dataclass(slots=True), dataclasses.field),
        (attrs.define, functools.partial(attrs.field, validator=attrs.validators.gt(0))),
    ],
)
def test_a_field_that_is_not_set_yet_arrives_unset(define, field):
    @define
    class Lazy:
        given: int
        later: int = field(init=False, repr=False)

    sent = Lazy(1)
    assert (arrive(sent).given, hasattr(arrive(sent), "later")) == (1, False)
    sent.later = 2
    assert arrive(sent).later == 2
    with pytest.raises(trpc.RPCEncodeError, match="'given' is missing"):
        forged(Lazy, {"__unset__": ["given", "later"]})
