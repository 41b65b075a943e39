"""Where the fuzzer starts: a valid input for every type of value, message and record."""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import importlib.util
import pathlib
import uuid
import zoneinfo
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import attrs
import cbor2
import msgspec
import numpy as np
import pydantic

import trpc
from trpc._codec import Encoder, tags
from trpc._limits import LARGE
from trpc._protocol import messages as kinds

from .data_seeds import data_values
from .trees import BODY, MAP, TAG, ZEROS, tree_of
from .wires import LIMITS


@trpc.register(name="fuzz.Point")
@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    y: int = 0


@trpc.register(name="fuzz.Colour")
class Colour(enum.Flag):
    RED = 1
    BLUE = 2


@trpc.register(name="fuzz.Model")
class Model(pydantic.BaseModel):
    ids: list[list[int]]
    colour: Colour = Colour.RED


@trpc.register(name="fuzz.Struct")
class Struct(msgspec.Struct):
    ids: list[int]


@trpc.register(name="fuzz.Attrs")
@attrs.define
class Attrs:
    count: int = attrs.field(default=0, validator=attrs.validators.ge(0))


@trpc.register(name="fuzz.Output")
@dataclasses.dataclass
class Output(collections.OrderedDict):
    logits: object = None


@trpc.register(name="fuzz.Access")
class Access(enum.IntFlag):
    READ = 1


@trpc.register(name="fuzz.Pair")
class Pair(NamedTuple):
    left: int
    right: int = 0


@trpc.register(name="fuzz.Constrained")
class Constrained(pydantic.BaseModel, extra="allow"):
    count: Annotated[int | decimal.Decimal, pydantic.Field(gt=0)]
    ratio: Annotated[fractions.Fraction, pydantic.Field(le=1)]
    price: Annotated[decimal.Decimal, pydantic.Field(max_digits=4, multiple_of=5)]
    code: Annotated[str, pydantic.Field(pattern="^(a+)+$")]
    pairs: Sequence[Pair]
    more: pydantic.JsonValue = None
    _total: int = 0

    def model_post_init(self, context):
        self._total = len(self.pairs)


@trpc.register(name="fuzz.Hooked")
class Hooked(msgspec.Struct, dict=True):
    size: Annotated[float, msgspec.Meta(ge=0, multiple_of=0.5)]
    note: set[int] | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self):
        self.twice = 2 * self.size


@trpc.register(name="fuzz.Each")
@attrs.frozen
class Each:
    items: tuple = attrs.field(validator=attrs.validators.deep_iterable(attrs.validators.ge(0)))


def _records_of_each_kind():
    yield Constrained(count=1, ratio="1/2", price=5, code="a", pairs=[Pair(1)], extra=[1])
    yield from (Hooked(1), [Hooked(1, {2})] * 16, [Pair(1)] * 16, Each((1, 2)), Access(9))
    # Parts that would be costly elsewhere, for the fuzzer to move about.
    yield [range(2**21), np.empty((2**21, 0)), decimal.Decimal("1e4000000"), 2**4000]
    yield {(-1, -2), (-2, -1), 2**61 - 1, 0, np.int64(1), range(3)}


def _everyday_values():
    yield from _records_of_each_kind()
    state = collections.OrderedDict(a=1)
    state._metadata = {"": {"version": 1}}
    output = Output(1)
    output.update(logits=output.logits, more=2)
    yield from (state, output, collections.Counter("aab"), collections.deque([1], 2))
    yield from (collections.defaultdict(list, a=[1]), range(1, 9, 2), slice(1, None, -1))
    yield from (fractions.Fraction(1, 3), pathlib.Path("a/b"), pathlib.PureWindowsPath("C:a"))
    yield from (Model(ids=[[1]]), Struct([1]), Attrs(1))
    yield from (np.dtype("f4"), np.dtype([("a", "u1", 2)]), np.float32, np.linalg.slogdet([[1]]))
    for item in (1, 1000, -1, 0.5, "a", [1000], (1000, "a"), {"a": 1000}, Point(1000), Colour.RED):
        yield [item] * 16
    yield [{"a": 1000}, {"b": 1000}] * 32
    yield {str(n): np.ones((1, 1 + n % 2), "f2") for n in range(16)}


def _values():
    yield from _everyday_values()
    yield from data_values()
    yield from (None, [True, -1, 2**70, -(2**70), 0.5, "text", "\udc80", b"raw"], bytearray(b"ab"))
    yield from ({"a": [1]}, {(1, 2): {3}, frozenset({4}): ()}, 1 + 2j, uuid.UUID(int=7))
    yield from (decimal.Decimal("1.5e3"), dt.date(2020, 2, 29), dt.timedelta(1, 2, 3))
    yield dt.time(1, 2, 3, 4, dt.timezone(dt.timedelta(hours=1), "east"))
    yield dt.datetime(2020, 1, 2, tzinfo=zoneinfo.ZoneInfo("UTC"))
    yield from (Point(1), {Point(2): Colour.RED}, trpc.Unregistered("stranger", {"a": 1}))
    yield from (np.arange(6, dtype="<i2").reshape(2, 3), np.float32(1), np.empty((0, 2)))
    yield from (
        np.array(["ab"]),
        np.array([1], "M8[s]"),
        np.zeros(2, [("a", "u1", 2), ("b", "f4")]),
    )
    yield np.empty(3, "V0")
    if importlib.util.find_spec("torch"):
        import torch

        yield from (torch.ones(2, 2, dtype=torch.bfloat16), torch.ones(0), torch.tensor(True))
        yield torch.nn.Parameter(torch.ones(2))
        yield from (torch.int8, torch.Size([1, 2]), torch.device("cuda:1"), torch.ones(2).topk(1))


def _errors():
    yield from (KeyError("k"), OSError(2, "gone", "path"), trpc.RPCTimeout("late"))
    yield from (ExceptionGroup("many", [ValueError(1)]), SyntaxError("bad", ("f", 1, 2, "text")))
    yield UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid")


def _encoded(value):
    payload = Encoder(LIMITS).encode(value, "a seed")
    body, data = (payload, b"") if type(payload) is bytes else (payload.body, payload.data())
    return [BODY, tree_of(cbor2.loads(body))], data


def _frame(*messages, tail=b"", attached=b""):
    return ["frame", [BODY, list(messages)], tail, attached]


def _large(message):
    """Both ways for a large payload to arrive. Its last zero is its body."""
    return [
        _frame([kinds.BULK, 0, LARGE + 1, False], [kinds.CHUNK, 1], [kinds.ABANDON], tail=b"\0"),
        _frame([kinds.BULK, LARGE, 1, False], [kinds.CHUNK, LARGE - 8], tail=[ZEROS, LARGE - 8]),
        _frame([kinds.CHUNK, -8]),
        bytes(8),
        _frame([kinds.CHUNK, 1], message, tail=b"\0"),
        _frame([kinds.BULK, LARGE, 1, True], message, attached=[ZEROS, LARGE + 1]),
    ]


def _conversations():
    greeting = [kinds.PROTOCOL, kinds.VERSION, [MAP, "max_in_flight", 4, "max_nesting", 9]]
    hello = _frame([kinds.HELLO, *greeting])
    welcome = _frame([kinds.WELCOME, *greeting, [MAP, "method", ["batched", 2, 0.5, True]], 4, 9])
    one, (array, data) = [BODY, 1], _encoded(np.arange(3))
    failure = ["raised", "it raised", "a traceback", _encoded(KeyError("k"))[0]]

    def call(id, mode, *streams, within=-1):
        arguments = [BODY, [[[TAG, tags.STREAM, n] for n in streams], [MAP], [MAP, "a", 1]]]
        rest = ["method", mode, 1.5, len(streams), 0, 0, within]
        return _frame([kinds.CALL, id, arguments, 0, *rest])

    def items(id):
        return _frame([kinds.ITEM, id, array, len(data)], [kinds.ITEMS, id, [one, one]], tail=data)

    def says(kind, *fields):
        return _frame([kind, *fields])

    def opened(id):
        return says(kinds.OPENED, id, [MAP, "method", ["session", 1, 0.0, False]])

    ack, leave = says(kinds.ACK, LARGE, 0, 0), says(kinds.LEAVE, 0, True)
    for steps in (
        [call(0, 0), call(1, 2), ["result", 0, False], ["end", 1, None], says(kinds.ACK, 0, 1, 0)],
        [call(0, 1), ["item", 0, True], says(kinds.CREDIT, 0, 1, 9), ack, says(kinds.CANCEL, 0)],
        [call(0, 0), ["result", 0, True], ack, says(kinds.CANCEL, 0), ["goodbye", 0, None]],
        [call(0, 1, 0, 1), ["grant", 1, None], items(1), says(kinds.END, 1), ["close", 2, None]],
        [says(kinds.PING), call(0, 0), ["error", 0, None], says(kinds.GOODBYE, *failure)],
        [says(kinds.JOIN, "group"), says(kinds.WATCH), call(0, 0), ["result", 0, False]],
        [call(0, 3), ["open", 0, False], call(1, 0, within=0), leave, ["end", 0, None]],
        [call(0, 3), ["open", 0, False], call(1, 3, within=0), says(kinds.CANCEL, 0), leave],
        [call(0, 3), ["open", 0, True], ["item", 0, False], leave, ["end", 0, None]],
        _large([kinds.ITEM, 9, None, 0]),
        [_frame([kinds.ITEM, 9, array, -len(data)], attached=data)],
    ):
        yield "server", [hello, *steps]
    for steps in (
        [["call", 0, False], says(kinds.RESULT, 0, one, 0), says(kinds.ACK, 0, 1, 0)],
        [["call", 1, False], items(0), ["grant", 0, None], says(kinds.END, 0)],
        [["call", 0, True], ack, ["cancel", 0, None], ["call", 2, False], says(kinds.END, 1)],
        [["call", 6, False], ["item", 1, True], says(kinds.CANCEL, 1), ["end", 2, None]],
        [["call", 3, False], says(kinds.CREDIT, 1, 1, 9), says(kinds.ERROR, 0, *failure)],
        [
            ["call", 1, False],
            ["cancel", 0, None],
            says(kinds.END, 0),
            says(kinds.GOODBYE, *failure),
        ],
        [says(kinds.JOINED, "yes"), says(kinds.HELD, 1, ["method"])],
        [["enter", 0, False], opened(0), ["call within", 0, True], ["leave", 0, True], ack],
        [["enter", 0, False], opened(0), ["enter", 0, False], opened(1), says(kinds.END, 0)],
        [["enter", 0, False], ["cancel", 0, None], opened(0), says(kinds.ERROR, 0, *failure)],
        [["enter", 0, False], says(kinds.OPENED, 0, None), items(0), says(kinds.END, 0)],
        _large([kinds.RESULT, 9, None, 0]),
    ):
        yield "client", [welcome, *steps]


def _records():
    frame, offer, attach, give_back, retire, forget, attach_briefly, offer_common = range(8)

    def write(*parts, descriptors=0):
        return ["write", list(parts), 0, descriptors]

    yield [
        write([frame, 2], b"ab", b"\0\0"),
        write(b"\0\0\0\0\0\3", b"a"),
        write(b"b"),
        write(b"c"),
    ]
    yield [write([offer_common, 5], [attach, 5], [frame, 1], b"a", descriptors=1)]
    yield [write([offer, 5], [attach, 5], [frame, 1], b"a", [forget, 5], descriptors=1)]
    yield [
        write([offer, 5], [attach_briefly, 5], [frame, 1], b"a", descriptors=1),
        write([frame, 0]),
    ]
    yield [["lend"], write([give_back, 0]), ["lend"], write([retire, 0])]
    yield [write([frame, 39_000], [ZEROS, 39_000], [frame, 0])]


def seeds():
    """(target, steps) for each."""
    values = [*_values(), *_errors()]
    return [
        *(("values", [["value", *_encoded(value)]]) for value in values),
        *(("values", [["cause", _encoded(error)[0]]]) for error in _errors()),
        *_conversations(),
        *(("records", steps) for steps in _records()),
    ]


def dictionary():
    """In libFuzzer's format."""
    ours = range(tags.TUPLE, max(n for n in vars(tags).values() if type(n) is int) + 1)
    cbor2s_own = [0, 1, 2, 3, 4, 5, 25, 28, 29, 30, 35, 36, 37, 256, 258, 260, 55799]
    words = [cbor2.dumps(cbor2.CBORTag(number, None))[:-1] for number in (*ours, *cbor2s_own)]
    words += [b"\x9f", b"\xbf", b"\x5f", b"\xff", b"\x1b" + b"\xff" * 8, b"\x9a\xff\xff\xff\xff"]
    text = "O V0 U0 S0 T <f8 >c16 M8[ns] (2,3) ?, ../ sNaN Infinity complex32 float8_e4m3fn bits8"
    text += " built-in registered other __notes__ __cause__ args SystemExit KeyboardInterrupt"
    text += " .x .__class__ ._total add_note offset end_offset"
    text += " __items__ __unset__ _metadata WindowsPath EigResult linalg_svd strided mkldnn meta"
    words += text.encode().split()
    return "".join('"{}"\n'.format("".join(f"\\x{byte:02x}" for byte in word)) for word in words)
