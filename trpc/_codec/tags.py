"""The CBOR tags of the wire format, and the ways in which a value can fail."""

import reprlib
from typing import TypeVar

T = TypeVar("T")

POSITIVE_BIGNUM = 2
NEGATIVE_BIGNUM = 3

TUPLE = 57600
SET = 57601
FROZENSET = 57602
# A dict with a key that is not text travels as a list, so that its keys can be checked first.
DICT = 57603
BYTES = 57604
BYTEARRAY = 57605
SURROGATE_STR = 57606
COMPLEX = 57607
DECIMAL = 57608
UUID = 57609
DATE = 57610
TIME = 57611
DATETIME = 57612
TIMEDELTA = 57613
TIMEZONE = 57614
ZONEINFO = 57615
ARRAY = 57616
ARRAY_SCALAR = 57617
TENSOR = 57618
REGISTERED = 57619
EXCEPTION = 57620
STREAM = 57621
NUMBERS = 57622
TEXTS = 57623
ROWS = 57624
TABLE = 57625
RECORDS = 57626
ORDERED_DICT = 57627
COUNTER = 57628
DEQUE = 57629
DEFAULT_DICT = 57630
RANGE = 57631
SLICE = 57632
FRACTION = 57633
PATH = 57634
NUMPY_DTYPE = 57635
NUMPY_RESULT = 57636
TORCH_CONSTANT = 57637
TORCH_SIZE = 57638
TORCH_DEVICE = 57639
TORCH_RESULT = 57640
GROUPS = 57641
# An array or a tensor that has stood earlier in the value.
TIED = 57642
# A list or a dict of small numpy arrays, which share one buffer.
ARRAYS = 57643
BUFFER = 57650
FRAME = 57651
SERIES = 57652
INDEX = 57653
PANDAS_ARRAY = 57654
PANDAS_SCALAR = 57655
ARROW = 57656
IMAGE = 57657
IMAGE_INFO = 57658
MODEL_INPUTS = 57659
TOKEN_ENCODING = 57660

# Each buffer starts at a multiple of this, within a message's data.
ALIGNMENT = 64


class Unsendable(Exception):
    """A value cannot be sent. `path` gathers where it sits, from the inside out."""

    def __init__(self, problem: str, cure: str, *, located: bool = True) -> None:
        super().__init__(problem)
        self.cure = cure
        self.located = located
        self.path: list[str] = []


class Unbuildable(Exception):
    """A well-formed value cannot be built in this process. Its call fails, and its peer stays."""


def expect(kind: type[T], content: object) -> T:
    """Check a part of what has arrived. A range in a list's place could build a vast value."""
    if type(content) is not kind:
        raise ValueError(f"a tag holds {type(content).__name__} in place of {kind.__name__}")
    return content


def step(key: object) -> str:
    """One step of a path into a value."""
    # Python refuses to print a vast int.
    return "[...]" if type(key) is int and key.bit_length() > 128 else f"[{reprlib.repr(key)}]"


def place(steps: list[str], *, in_arguments: bool) -> str:
    """Where steps lead, from the outside in, as " at args[0]['key']". Empty for the root."""
    root = "value"
    if in_arguments and steps:
        root = {"[0]": "args", "[1]": "kwargs"}.get(steps[0], "metadata")
        steps = steps[1:]
    return f" at {root}{''.join(steps[:8])}{'...' * (len(steps) > 8)}" if steps else ""


def type_name(cls: type) -> str:
    prefix = "" if cls.__module__ in ("builtins", "__main__") else f"{cls.__module__}."
    return prefix + cls.__qualname__
