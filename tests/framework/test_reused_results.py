"""A result is read before its thread runs anything else, so a handler may reuse its memory."""

import dataclasses
import importlib
import threading
from collections import OrderedDict, namedtuple

import anyio
import attrs
import msgspec
import numpy
import pydantic
import pytest

import trpc
from trpc._codec.copying import NoCheapCopy, copy_buffers, copy_cheaply, copy_result, is_fresh_array
from trpc.testing import joined

from .faults.watching import PATIENCE, Outcomes
from .journal import Journal

SIZES = pytest.mark.parametrize("size", [10, 1 << 18], ids=["small", "large"])


class StaticOutput:
    """One buffer for every run, as with CUDA graphs."""

    def __init__(self, size):
        self._out = numpy.zeros((4, size))

    def one(self, number):
        self._out[:] = number
        return {"row": self._out[0]}

    @trpc.batched(max_size=4)
    def rows(self, numbers):
        self._out[: len(numbers)] = numpy.array(numbers)[:, None]
        return self._out[: len(numbers)]

    @trpc.batched(max_size=4)
    async def dicts(self, numbers):
        self._out[: len(numbers)] = numpy.array(numbers)[:, None]
        return [{"row": row} for row in self._out[: len(numbers)]]

    async def one_after_another(self, method, count):
        return [await getattr(self, method)(number) for number in range(count)]

    def items(self, number):
        for _ in range(8):
            yield self.one(number)


def numbers_in(result):
    return set(numpy.unique(result["row"] if isinstance(result, dict) else result))


async def lingering(request, proceed):
    result = await proceed()
    for _ in range(20):
        await anyio.lowlevel.checkpoint()
    return result


async def assert_each_gets_its_own(client, methods):
    wrong = []

    async def call(method, number):
        if method == "items":
            results = [item async for item in client.items(number)]
        else:
            results = [await client[method](number)]
        wrong.extend((method, number) for each in results if numbers_in(each) != {number})

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as tasks:
            for number, method in enumerate(methods * 8):
                tasks.start_soon(call, method, number)
    assert not wrong


@SIZES
@pytest.mark.parametrize("middleware", [[], [lingering]], ids=["alone", "with middleware"])
@pytest.mark.parametrize("methods", [["one", "rows", "rows"], ["dicts"]], ids=["plain", "async"])
async def test_each_caller_gets_its_own_values_from_a_buffer_that_is_reused(
    backend, size, middleware, methods
):
    options = {"num_workers": 1, "middleware": middleware}
    async with trpc.serve(StaticOutput(size), "inproc://reused", **options) as server:
        async with trpc.connect(server.address) as client:
            await assert_each_gets_its_own(client, methods)


@SIZES
async def test_under_one_thread_a_generators_items_are_read_in_time_too(size):
    async with trpc.spawn(StaticOutput, args=[size], one_thread=True) as child:
        await assert_each_gets_its_own(child, ["one", "rows", "items"])


@pytest.mark.parametrize("method", ["rows", "dicts"])
async def test_a_handler_can_keep_its_row_while_later_batches_run(method):
    async with joined(StaticOutput(10)) as client:
        results = await client.one_after_another(method, 3)
    assert [numbers_in(result) for result in results] == [{0}, {1}, {2}]


async def test_a_batch_may_reuse_a_list_for_peers_and_local_callers_get_the_very_object():
    shared = []

    @trpc.batched(max_size=1)
    def refill(numbers):
        shared[:] = numbers
        return [shared]

    async with trpc.serve({"refill": refill}, "inproc://lists", middleware=[lingering]) as server:
        async with trpc.connect(server.address) as client, anyio.create_task_group() as tasks:
            calls = Outcomes(tasks)
            for number in range(8):
                calls.start(client.refill(number))
        assert await refill(8) is shared
    assert sorted(calls) == [[number] for number in range(8)]


@SIZES
async def test_what_middleware_changes_in_a_result_is_sent(size):
    async def stamp(request, proceed):
        result = await proceed()
        result["stamp"] = True
        return result

    async with trpc.serve(StaticOutput(size), "inproc://stamped", middleware=[stamp]) as server:
        async with trpc.connect(server.address) as client:
            assert (await client.one(1)).keys() == {"row", "stamp"}


async def test_middleware_that_lingers_over_a_small_result_holds_no_thread():
    journal = Journal()

    async def wait_for_the_next(request, proceed):
        result = await proceed()
        journal.note("returned")
        await journal.wait("returned", 2)
        return result

    options = {"num_workers": 1, "middleware": [wait_for_the_next]}
    async with trpc.serve(StaticOutput(10), "inproc://lingering", **options) as server:
        async with trpc.connect(server.address) as client, anyio.create_task_group() as tasks:
            calls = Outcomes(tasks)
            for number in (1, 2):
                calls.start(client.one(number))
    assert sorted(min(numbers_in(result)) for result in calls) == [1, 2]


async def in_turn(request, proceed):
    await proceed()
    return await proceed()


async def side_by_side(request, proceed):
    async with anyio.create_task_group() as tasks:
        attempts = Outcomes(tasks)
        for _ in range(2):
            attempts.start(proceed())
    return attempts[0]


async def after_a_timeout(request, proceed):
    with anyio.move_on_after(0.0001):
        await proceed()
    return await proceed()


@pytest.mark.parametrize("middleware", [in_turn, side_by_side, after_a_timeout])
async def test_attempts_at_a_large_result_do_not_wait_for_each_others_thread(backend, middleware):
    options = {"num_workers": 1, "middleware": [middleware]}
    async with trpc.serve(StaticOutput(1 << 18), "inproc://attempts", **options) as server:
        async with trpc.connect(server.address) as client:
            await assert_each_gets_its_own(client, ["one"])


@dataclasses.dataclass(frozen=True)
class Frozen:
    row: object


@attrs.frozen
class Slotted:
    row: object


class Struct(msgspec.Struct, frozen=True):
    row: object


class Model(pydantic.BaseModel):
    row: object


class Wrapper:
    def __init__(self, row):
        self.row = row


trpc.register(Wrapper, "reused.Wrapper", lambda wrapper: wrapper.row, Wrapper)
Named = namedtuple("Named", "row")


@pytest.mark.parametrize("copy", [copy_result, copy_buffers])
@pytest.mark.parametrize("kind", [Frozen, Slotted, Struct, Model, Wrapper, Named])
def test_a_copy_reaches_the_arrays_in_every_kind_of_record(copy, kind):
    row = numpy.zeros(3)
    original = OrderedDict(key=[(kind(row=row),)])
    twin = copy(original)
    row[:] = 1
    assert (type(twin), type(twin["key"][0][0])) == (OrderedDict, kind)
    assert twin["key"][0][0].row.tolist() == [0, 0, 0]
    assert original["key"][0][0].row is row


def test_a_copy_keeps_what_is_tied_and_passes_on_what_cannot_be_sent():
    weights, lock, cycle = numpy.zeros(1000), threading.Lock(), []
    cycle.append(cycle)
    first, second, same_lock, _ = copy_result([weights, weights[:], lock, cycle])
    assert numpy.shares_memory(first, second)
    assert not numpy.shares_memory(first, weights)
    assert same_lock is lock
    with pytest.raises(NoCheapCopy):
        copy_cheaply([lock])


@pytest.mark.worker
def test_a_copy_of_a_tensor_keeps_its_kind_and_its_place_in_a_graph():
    import torch

    leaf = torch.zeros(3, requires_grad=True)
    originals = [leaf, torch.nn.Parameter(torch.zeros(3)), leaf * 2, torch.zeros(3)]
    twins = copy_result(originals)
    with torch.no_grad():
        for tensor in originals:
            tensor += 1
    for tensor, twin in zip(originals, twins, strict=True):
        assert not twin.any()
        assert (type(twin), twin.requires_grad) == (type(tensor), tensor.requires_grad)
        assert twin.is_leaf == tensor.is_leaf
    assert copy_result(torch.ones(2, 2).max(0)).values.tolist() == [1, 1]


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=pytest.mark.worker)])
def test_only_an_array_that_nothing_else_reaches_goes_uncopied(library):
    zeros = importlib.import_module(library).zeros
    kept, viewed = zeros(4), [zeros(4)]
    view = viewed[0][:2]
    boxes = [[zeros(4)], [kept], [kept[:]], viewed]
    assert [*map(is_fresh_array, boxes)] == [True, False, False, False]
    del view
    assert is_fresh_array(viewed)
    if library == "torch":
        import torch

        shared = zeros(4)
        boxes = [[shared.detach()], [torch.from_numpy(numpy.zeros(4))], [torch.eye(2).to_sparse()]]
        exported = viewed[0].numpy()
        assert not any(map(is_fresh_array, [*boxes, viewed]))
        del exported


@trpc.register(name="reused.Doubled")
@dataclasses.dataclass
class Doubled:
    count: int
    rows: numpy.ndarray

    def __post_init__(self):
        self.count *= 2

    def __reduce__(self):
        return Doubled, (self.count, self.rows)


@pytest.mark.parametrize("way", ["middleware", "batch"])
async def test_the_copy_of_a_result_runs_no_hook_and_keeps_its_arrays_tied(way):
    def make(_):
        array = numpy.zeros(3)
        return Doubled(1, array), array.view()

    async def pass_on(request, proceed):
        return await proceed()

    method = make if way == "middleware" else trpc.batched()(lambda each: [make(each)])
    async with joined({"make": method}, middleware=[pass_on]) as client:
        record, view = await client.make(None)
    assert record.count == 2
    assert numpy.shares_memory(record.rows, view)
